//! `tests/viewers/page.test.js` drives the page itself.

use std::collections::BTreeMap;

use serde_json::Value;

use super::*;
use crate::profile::functions;
use crate::profile::test_recording::RecordingBuilder;

/// Two threads that have a new random stack at nearly every tick.
fn tangle() -> [Input; 1] {
    let (mut builder, mut random) = (RecordingBuilder::new(), fastrand::Rng::with_seed(1));
    for name in ["app", "worker"] {
        let thread = builder.thread(name);
        for _ in 0..2000 {
            let names = Vec::from_iter(
                (0..random.usize(1..5)).map(|_| format!("f{}", random.u8(..4) * random.u8(..4))),
            );
            builder.run(thread, &format!("main|{}", names.join("|")), 1);
        }
    }
    [builder.input()]
}

/// Each function's self and total periods, summed as the page does.
fn times(layer: &Value) -> BTreeMap<String, (u64, u64)> {
    let number = |value: &Value| value.as_u64().unwrap() as usize;
    let mut times = BTreeMap::<_, (u64, u64)>::new();
    for (place, end) in layer["runs"]["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .enumerate()
    {
        let (mut node, mut names) = (number(end), indexmap::IndexSet::new());
        while node != 0 {
            let frame = &layer["frames"][number(&layer["nodeFrames"][node - 1])];
            names.extend(
                (frame[0] == 0).then(|| layer["texts"][number(&frame[1])].as_str().unwrap()),
            );
            node -= number(&layer["nodeParents"][node - 1]);
        }
        let periods = layer["runs"]["lengths"][place].as_u64().unwrap();
        times.entry(names[0].to_owned()).or_default().0 += periods;
        (names.into_iter()).for_each(|name| times.entry(name.to_owned()).or_default().1 += periods);
    }
    times
}

#[test]
fn merging_keeps_the_times_of_functions_and_says_what_it_did() {
    let inputs = tangle();
    let profile = Profile::build(&inputs, &FORMAT.view(&View::default()));
    let truth = BTreeMap::from_iter(
        functions(&profile)
            .into_iter()
            .map(|it| (it.name, (it.self_periods, it.total_periods))),
    );
    let layer = |nodes, runs| {
        let layer = Layer::new(
            &[&profile],
            Job::new(&profile).as_ref(),
            Limits { nodes, runs },
        );
        serde_json::to_value(layer.unwrap()).unwrap()
    };
    let length = |value: &Value| value.as_array().unwrap().len();
    let whole = layer(usize::MAX, 4000);
    assert_eq!((times(&whole), length(&whole["notes"])), (truth.clone(), 0));

    let fewer_runs = layer(usize::MAX, 1000);
    assert_eq!(times(&fewer_runs), truth);
    assert!(length(&fewer_runs["runs"]["nodes"]) < length(&whole["runs"]["nodes"]));
    assert!(
        fewer_runs["notes"][0]
            .as_str()
            .unwrap()
            .contains("merged within 40 ms")
    );

    let fewer_nodes = layer(200, 4000);
    assert!(3 * length(&fewer_nodes["nodeFrames"]) < length(&whole["nodeFrames"]));
    let note = fewer_nodes["notes"][1].as_str().unwrap();
    let seconds: f64 = note.rsplit(' ').nth(3).unwrap().parse().unwrap();
    for (name, (own, total)) in times(&fewer_nodes) {
        assert_eq!(own, truth[&name].0);
        assert!(
            (truth[&name].1 - total) as f64 <= seconds * 100.0 + 0.5,
            "{name}: {note}"
        );
    }
}

#[test]
fn no_name_is_in_the_markup_but_the_escaped_title() {
    let mut builder = RecordingBuilder::new();
    builder.recording.header.command = "</title><img>".to_owned();
    let thread = builder.thread("<img>");
    builder.run(thread, "</script><img>", 1);
    let page = builder.text("html", &View::default());
    assert!(page.contains("<title>&lt;/title&gt;&lt;img&gt;") && !page.contains("<img"));
    assert!(!page.contains("\nimport ") && !page.contains("} from './"));
}
