use super::*;

fn runs(texts: &[&str]) -> Vec<Input> {
    let read =
        |text: &&str| crate::import::read("in", text.replace(", ", "\n").as_bytes()).unwrap();
    texts.iter().map(read).collect()
}

/// Each function whose count changed, with that change.
fn changes(before: &str, after: &str) -> String {
    let sides = [runs(&[before]), runs(&[after])];
    let comparison = Comparison::new([&sides[0], &sides[1]], &View::default(), Terms::default());
    let changes = comparison.changes();
    let sum: f64 = changes.iter().map(|it| it.sides.growth()).sum();
    assert!((sum - comparison.verdict().sides.growth()).abs() < 1e-6);
    let changed = changes.iter().filter(|it| it.sides.growth() != 0.0);
    Vec::from_iter(changed.map(|it| format!("{} {:+.0}", it.function, it.sides.growth() * 100.0)))
        .join(", ")
}

fn verdict(before: &[u32], after: &[u32], percent: f64) -> Verdict {
    let side =
        |counts: &[u32]| Vec::from_iter(counts.iter().flat_map(|it| runs(&[&format!("f {it}")])));
    let terms = Terms {
        by: Some(Measure::Time),
        limit: Some(Limit::Percent(percent)),
    };
    Comparison::new([&side(before), &side(after)], &View::default(), terms).verdict()
}

#[test]
fn the_innermost_own_function_that_explains_a_change_is_named() {
    let helpers =
        |count| Vec::from_iter((0..10).map(|it| format!("main;render;h{it} {count}"))).join(", ");
    for (before, after, expected) in [
        (
            "main;serve;query;usleep;clock_nanosleep 50",
            "main;serve;query;usleep;clock_nanosleep 90",
            "query +40",
        ),
        (
            "main;serve;a 10, main;serve;b 10",
            "main;serve;a 40, main;serve;b 50",
            "b +40, a +30",
        ),
        (
            "main;a 50, main;b 10",
            "main;a 10, main;b 50",
            "b +40, a -40",
        ),
        (
            "main;walk;walk;walk 10",
            "main;walk;walk;walk;walk 30",
            "walk +20",
        ),
        ("main;a 10", "main;a 10, main;new;malloc 30", "new +30"),
        // It does more of everything.
        (&helpers(10), &helpers(20), "render +100"),
        // A shared helper got slower, and then one of its callers used it more.
        (
            "main;a;hash 20, main;b;hash 20",
            "main;a;hash 40, main;b;hash 40",
            "hash +40",
        ),
        (
            "main;a;hash 20, main;b;hash 20",
            "main;a;hash 20, main;b;hash 60",
            "b +40",
        ),
        (
            "main.main;main.load;encoding/json.Unmarshal 9",
            "main.main;main.load;encoding/json.Unmarshal 19",
            "main.load +10",
        ),
        ("main;usleep 5", "main;usleep 15", "main +10"),
    ] {
        assert_eq!(changes(before, after), expected);
    }
}

#[test]
fn two_builds_match_up() {
    let before = "app (41);run::{closure#0} 10, app (41);run::{closure#1} 30, app (41);app+0x10 9, app (41);f.part.0 5";
    let after = "app (77);run::{closure#1} 10, app (77);run::{closure#2} 30, app (77);app+0x20 9, app (77);f 5";
    assert_eq!(changes(before, after), "");
    // Within one build they stay apart.
    let (before, after) = (
        "f::{closure#0} 10, f::{closure#1} 10",
        "f::{closure#0} 10, f::{closure#1} 30",
    );
    assert_eq!(changes(before, after), "f::{closure#1} +20");
    assert_eq!(
        changes(
            "app+0x10 5, app+0x20 5, app+0x30 1",
            "app+0x10 5, app+0x20 9"
        ),
        "app+0x20 +4, app+0x30 -1"
    );
}

#[test]
fn the_margin_is_that_of_the_tables() {
    // Equal spreads of 10 s in five runs give eight degrees of freedom, for which t is 1.860.
    let spread = [9000, 9000, 10_000, 11_000, 11_000];
    let noise = verdict(&spread, &spread, 5.0).sides.noise();
    assert_eq!(noise.test, Test::Welch);
    assert!(
        (noise.margin - 1.860 * 10.0 * 0.4f64.sqrt()).abs() < 0.01,
        "{noise:?}"
    );
    // With four it is 2.132.
    let noise = verdict(&spread, &[10_000], 5.0).sides.noise();
    assert_eq!(noise.test, Test::Student);
    assert!(
        (noise.margin - 2.132 * 10.0 * 1.2f64.sqrt()).abs() < 0.01,
        "{noise:?}"
    );
    let noise = verdict(&[200], &[200], 5.0).sides.noise();
    assert_eq!(noise.test, Test::SamplingError);
    assert!((noise.margin - 1.645 * 0.2).abs() < 0.001, "{noise:?}");
}

#[test]
fn growth_fails_only_above_both_the_limit_and_the_noise() {
    let fails =
        |before: &[u32], after: &[u32], percent| verdict(before, after, percent).has_failed();
    assert!(fails(&[10_000], &[11_001], 10.0));
    assert!(!fails(&[10_000], &[11_000], 10.0));
    assert!(!fails(&[11_000], &[5000], 10.0));
    assert!(!fails(&[10], &[14], 10.0));
    assert!(!fails(&[900, 1100, 1500], &[1000, 1400, 1600], 5.0));
    assert!(fails(&[900, 1100, 1500], &[2000, 2400, 2600], 5.0));
}

#[test]
fn five_runs_that_spread_by_8_percent_tell_a_fifth_from_nothing() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut five = |mean: f64| {
        // A sum of twelve uniform numbers is nearly normal, with a variance of 1.
        let mut normal = || (0..12).map(|_| random.f64()).sum::<f64>() - 6.0;
        [(); 5].map(|()| (mean + 800.0 * normal()) as u32)
    };
    let mut failures = |after| {
        let has_failed = |_: &u32| verdict(&five(10_000.0), &five(after), 5.0).has_failed();
        (0..400).filter(has_failed).count()
    };
    let (same, slower) = (failures(10_000.0), failures(12_000.0));
    assert!(same <= 28 && slower >= 380, "{same} {slower}");
}
