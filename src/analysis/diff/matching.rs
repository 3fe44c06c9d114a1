//! Makes the names of two builds or two runs match.
//!
//! A name's pattern has `*` for each part that a compiler or the system numbers. The names of one
//! pattern stay apart while both sides have the same ones, and otherwise they all become the pattern.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::profile::Profile;

const ADDRESS: &str = "0x*";

/// Each with its replacement.
const NUMBERED: [(&str, &str); 14] = [
    (r"\b0x[0-9a-f]+\b", ADDRESS),
    // Closures and impl blocks in Rust, and lambdas in C++.
    (r"#\d+\}", "#*}"),
    (r"\$_\d+\b", "$$_*"),
    // Closures in Go, and copies that an optimiser has made.
    (r"\.(func|gowrap|deferwrap)\d+(\.\d+)*\b", ".$1*"),
    (
        r"(\.(constprop|isra|part|cold|llvm|lto_priv|_omp_fn)\.\d+)+",
        "",
    ),
    // Java's lambdas, anonymous classes and proxies.
    (r"\$(Proxy)?\d+\b", "$$$1*"),
    // Rust's symbol hashes, and Cargo's, which a process's name may cut short.
    (r"::h[0-9a-f]{16}\b", ""),
    (r"-[0-9a-f]{16}\b|-[a-f]*\d[0-9a-f]{3,14}$", "-*"),
    // Temporary folders and files, as mktemp, Python, Rust, GCC, Go and pytest name them.
    (r"(/tmp|/var/tmp|/dev/shm)/[^/\s:)\]]+", "$1/*"),
    (
        r"\b(tmp\.?)[A-Za-z0-9_]{6,10}\b|\b(cc)[A-Za-z0-9]{6}(\.[a-z]+)\b",
        "$1$2*$3",
    ),
    (r"\b(go-build|pytest-)\d+", "$1*"),
    // Pids, inodes and ports.
    (r"\(\d+\)|\b(child) \d+\b", "$1(*)"),
    (r":\[\d+\]", ":[*]"),
    (r"(\d\.\d+|\]):\d{5}\b", "$1:*"),
];

static PATTERNS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let compile = |(pattern, replacement)| Some((Regex::new(&ascii(pattern)).ok()?, replacement));
    NUMBERED.into_iter().filter_map(compile).collect()
});

/// A Unicode word boundary is many times slower.
fn ascii(pattern: &str) -> String {
    pattern.replace(r"\b", r"(?-u:\b)")
}

/// `None` if no part of it is numbered.
fn pattern_of(name: &str) -> Option<String> {
    let mut pattern = Cow::from(name);
    for (regex, replacement) in PATTERNS.iter() {
        if let Cow::Owned(changed) = regex.replace_all(&pattern, *replacement) {
            pattern = changed.into();
        }
    }
    (pattern != name).then(|| pattern.into_owned())
}

#[derive(Default)]
struct Names<'p> {
    sides: [FxHashSet<&'p str>; 2],
    /// Of the files that they are addresses in, where that is known.
    builds: FxHashSet<(&'p [u8], u64)>,
}

impl Names<'_> {
    fn differ(&self, pattern: &str) -> bool {
        let [before, after] = &self.sides;
        match pattern.contains(ADDRESS) {
            // Two runs of one build never sample all the same addresses.
            true if !self.builds.is_empty() => self.builds.len() > 1,
            true => 2 * before.intersection(after).count() < before.len().min(after.len()),
            false => before != after && !before.is_empty() && !after.is_empty(),
        }
    }
}

pub fn match_names(sides: &mut [Profile; 2]) {
    let mut by_pattern = FxHashMap::<String, Names>::default();
    for (side, profile) in sides.iter().enumerate() {
        let mut names = FxHashSet::default();
        for frame in &profile.stacks.frames {
            let module = profile.module(frame).filter(|it| it.size != 0);
            let build = module.map(|it| (&it.build_id[..], it.size));
            names.extend([frame.label, frame.function].map(|it| (profile.stacks.text(it), build)));
        }
        let groups = profile.groups.iter().flat_map(|it| &it.frames);
        let waits = profile.activities.iter().map(|it| &it.description);
        names.extend(groups.chain(waits).map(|it| (it.as_str(), None)));
        for (name, build) in names {
            if let Some(pattern) = pattern_of(name) {
                let names = by_pattern.entry(pattern).or_default();
                names.sides[side].insert(name);
                names.builds.extend(build);
            }
        }
    }
    let mut new_names = FxHashMap::default();
    for (pattern, names) in by_pattern {
        // A suffix that is dropped leaves a name that the other side may have as it is.
        let is_plain = !pattern.contains('*') && names.sides[0] != names.sides[1];
        if is_plain || names.differ(&pattern) {
            let all = names.sides.into_iter().flatten();
            new_names.extend(all.map(|name| (name.to_owned(), pattern.clone())));
        }
    }
    for profile in sides {
        profile.rename(|name| new_names.get(name).cloned());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbered_parts_become_stars() {
        assert_eq!(PATTERNS.len(), NUMBERED.len());
        for (name, pattern) in [
            ("app+0x1a40", "app+0x*"),
            ("shop::load::{closure#2}", "shop::load::{closure#*}"),
            ("main::$_3::operator()", "main::$_*::operator()"),
            ("main.serve.func2.1", "main.serve.func*"),
            ("parse.constprop.0.isra.1", "parse"),
            ("Shop.lambda$load$3", "Shop.lambda$load$*"),
            (
                "Shop$$Lambda$14/0x0000000800c03000.run",
                "Shop$$Lambda$*/0x*.run",
            ),
            ("shop-3fa9c1d07b", "shop-*"),
            (
                "[file lock /tmp/tmp.Xa81/db held by app]",
                "[file lock /tmp/*/db held by app]",
            ),
            ("work (tmpk2_8xq1z.py)", "work (tmp*.py)"),
            ("as -o a.o ccQx81Zp.s", "as -o a.o cc*.s"),
            ("app (4711)", "app (*)"),
            ("read pipe:[4711]", "read pipe:[*]"),
            (
                "recv socket 127.0.0.1:41234 served by db",
                "recv socket 127.0.0.1:* served by db",
            ),
        ] {
            assert_eq!(pattern_of(name).as_deref(), Some(pattern));
        }
        for name in [
            "sha256",
            "utf8_to_utf16",
            "worker-1",
            "socket 10.0.0.1:5432",
            "tmp_path",
            "zlib-decode",
        ] {
            assert_eq!(pattern_of(name), None);
        }
    }
}
