//! Reads folded stacks and answers questions about them.

/// Folded stacks, outermost frame first.
#[derive(Debug, PartialEq)]
pub struct Stacks(pub Vec<(Vec<String>, u64)>);

impl Stacks {
    pub fn parse(text: &str) -> Self {
        let stack = |line: &str| {
            let (frames, count) = line.rsplit_once(' ').unwrap();
            let plain = |frame: &str| frame.trim_end_matches("_[i]").to_owned();
            (
                frames.split(';').map(plain).collect(),
                count.parse().unwrap(),
            )
        };
        Self(text.lines().map(stack).collect())
    }

    pub fn weight(&self, test: impl Fn(&[String]) -> bool) -> u64 {
        self.0
            .iter()
            .filter(|(frames, _)| test(frames))
            .map(|(_, count)| count)
            .sum()
    }

    /// The periods of the stacks that hold all these frames, in this order.
    pub fn count(&self, names: &[&str]) -> u64 {
        self.weight(|frames| {
            let mut rest = frames.iter();
            names.iter().all(|name| rest.any(|frame| frame == name))
        })
    }

    pub fn total(&self) -> u64 {
        self.count(&[])
    }

    pub fn broken(&self) -> u64 {
        self.weight(|frames| {
            frames
                .iter()
                .any(|it| it.starts_with("[unwind error") || it == "[truncated]")
        })
    }

    /// How many `inner_N` were seen. Each must have been called by the `outer_N` with its number.
    #[track_caller]
    pub fn generations(&self) -> usize {
        let mut seen = std::collections::BTreeSet::new();
        for (frames, _) in &self.0 {
            let number = |start| {
                frames
                    .iter()
                    .find_map(|it| it.split_once(start)?.1.get(..3)?.parse::<u32>().ok())
            };
            if let Some(inner) = number("inner_") {
                assert_eq!(number("outer_"), Some(inner), "{frames:?}");
                seen.insert(inner);
            }
        }
        seen.len()
    }

    /// The unmarked stacks whose frames of the chain are not its beginning, in order.
    pub fn out_of_order(&self, chain: &[&str]) -> Vec<&(Vec<String>, u64)> {
        let is_wrong = |frames: &[String]| {
            let own = Vec::from_iter(
                frames
                    .iter()
                    .map(String::as_str)
                    .filter(|it| chain.contains(it)),
            );
            !chain.starts_with(&own) && !frames.iter().any(|it| it.starts_with("[unwind error"))
        };
        self.0.iter().filter(|it| is_wrong(&it.0)).collect()
    }

    /// The largest difference from the `share NAME FRACTION` lines that a workload printed.
    pub fn share_error(&self, printed: &str) -> f64 {
        let shares = printed
            .lines()
            .filter_map(|line| line.strip_prefix("share ")?.split_once(' '));
        let shares: Vec<(&str, f64)> = shares
            .map(|(name, share)| (name, share.parse().unwrap()))
            .collect();
        let total: u64 = shares.iter().map(|(name, _)| self.count(&[name])).sum();
        assert!(total > 0, "{printed} {self:?}");
        let error = |(name, share): &(&str, f64)| {
            (self.count(&["main", name]) as f64 / total as f64 - share).abs()
        };
        shares.iter().map(error).fold(0.0, f64::max)
    }
}
