//! Names kernel addresses from `/proc/kallsyms`.

use std::collections::BTreeSet;
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::demangle::readable;
use super::{Answer, Answers, bare};
use crate::model::record::Header;

/// The list has no sizes. Code this far beyond a symbol is not part of it.
const LARGEST_FUNCTION: u64 = 256 << 10;
/// How far the wall clock may have been stepped since the recording.
const CLOCK_TOLERANCE: Duration = Duration::from_secs(10);

/// Nothing unless the recording is of the running kernel, whose addresses change with each boot.
pub fn answers(header: &Header, addresses: &BTreeSet<u64>) -> Answers {
    let list = is_this_boot(header).then(|| std::fs::read("/proc/kallsyms").ok());
    look_up(&list.flatten().unwrap_or_default(), addresses)
}

/// The wall clock is ahead of the monotonic one by the time of the boot.
fn is_this_boot(header: &Header) -> bool {
    let now = |clock| clock_gettime(clock).map_or(Duration::ZERO, Duration::from);
    let boot = now(ClockId::CLOCK_REALTIME).saturating_sub(now(ClockId::CLOCK_MONOTONIC));
    let recorded_boot = header
        .start_unix_ns
        .saturating_sub(header.start_monotonic_ns);
    header.arch == std::env::consts::ARCH
        && boot.abs_diff(Duration::from_nanos(recorded_boot)) < CLOCK_TOLERANCE
}

fn look_up(list: &[u8], addresses: &BTreeSet<u64>) -> Answers {
    let mut symbols: Vec<_> = list
        .split(|&byte| byte == b'\n')
        .filter_map(parse)
        .collect();
    // Of aliases, the last one is taken: the one with the fewest underscores.
    let underscores = |name: &str| name.len() - name.trim_start_matches('_').len();
    symbols.sort_by_key(|&(start, _, name)| (start, std::cmp::Reverse(underscores(name))));
    let answer = |&address: &u64| {
        let before = symbols.partition_point(|&(start, ..)| start <= address);
        let &(start, is_code, name) = symbols.get(before.checked_sub(1)?)?;
        let named = || {
            (
                address,
                Answer::Named(vec![bare(readable(name.as_bytes()))]),
            )
        };
        (is_code && address - start < LARGEST_FUNCTION).then(named)
    };
    addresses.iter().filter_map(answer).collect()
}

/// `ADDRESS TYPE NAME [MODULE]`. A user who may not see addresses gets 0 for each.
fn parse(line: &[u8]) -> Option<(u64, bool, &str)> {
    let mut words = str::from_utf8(line).ok()?.split_ascii_whitespace();
    let start = u64::from_str_radix(words.next()?, 16).ok()?;
    let is_code = matches!(words.next()?, "t" | "T" | "w" | "W");
    (start != 0).then_some((start, is_code, words.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::for_all_damage;

    const LIST: &[u8] = b"ffff0100 T __do_read\nffff0100 T do_read\nffff0300 D table\n\
        ffff0200 t copy.isra.0\t[ext4]\nffff0400 t last\n00000000 T hidden\n";

    #[test]
    fn only_code_near_a_visible_symbol_is_named() {
        let addresses = [0x10, 0xffff_0110, 0xffff_0200, 0xffff_0301, u64::MAX];
        let named = |name: &str| Answer::Named(vec![bare(name.into())]);
        let expected = [
            (0xffff_0110, named("do_read")),
            (0xffff_0200, named("copy")),
        ];
        assert_eq!(
            look_up(LIST, &addresses.into()),
            Answers::from_iter(expected)
        );
        for_all_damage(LIST, |list| {
            assert!(look_up(list, &addresses.into()).len() <= addresses.len());
        });
    }

    #[test]
    fn another_boot_or_architecture_is_told_apart() {
        let now = |clock| Duration::from(clock_gettime(clock).unwrap()).as_nanos() as u64;
        let header = Header {
            arch: std::env::consts::ARCH.into(),
            start_unix_ns: now(ClockId::CLOCK_REALTIME),
            start_monotonic_ns: now(ClockId::CLOCK_MONOTONIC),
            ..Header::default()
        };
        let (mut earlier, mut foreign) = (header.clone(), header.clone());
        earlier.start_unix_ns -= 3_600_000_000_000;
        foreign.arch = "riscv64".into();
        let verdicts = [&header, &earlier, &foreign].map(is_this_boot);
        assert_eq!(verdicts, [true, false, false]);
    }
}
