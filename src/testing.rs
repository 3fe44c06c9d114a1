//! Shared by unit tests.

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{Config, RngSeed, TestRunner};

/// Runs a quick property test with a fixed seed.
pub fn for_all<S: Strategy>(strategy: S, check: impl Fn(S::Value)) {
    let config = Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    let result = TestRunner::new(config).run(&strategy, |value| {
        check(value);
        Ok(())
    });
    assert!(result.is_ok(), "{result:?}");
}

/// Checks copies of `sound` that have a few bytes overwritten, and are sometimes cut short.
pub fn for_all_damage(sound: &[u8], check: impl Fn(&[u8])) {
    let changes = prop::collection::vec(any::<(Index, u8)>(), 0..4);
    for_all((changes, any::<Option<Index>>()), |(changes, cut)| {
        let mut bytes = sound.to_vec();
        for (place, byte) in changes {
            bytes[place.index(sound.len())] = byte;
        }
        bytes.truncate(cut.map_or(sound.len(), |cut| cut.index(sound.len())));
        check(&bytes);
    });
}
