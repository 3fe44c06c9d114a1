use std::io::{Read, Write};
use std::sync::Arc;

use proptest::prelude::*;

use super::{Reader, Writer, chunk};
use crate::model::record::*;
use crate::model::recording::Recording;
use crate::testing::{for_all, for_all_damage};

fn thread(id: u32, end: Option<u32>) -> Record {
    Record::Thread(Thread {
        id,
        process: 1,
        name: "a\x1bb".into(),
        end,
        ..Thread::default()
    })
}

fn sample(thread: u32, tick: u32, node: u32) -> Record {
    Record::Sample(Sample {
        thread,
        tick,
        node,
        end: 0,
        activity: 1,
    })
}

fn node(id: u32, parent: u32) -> Record {
    Record::Node(Node {
        id,
        parent,
        module: 0,
        address: id.into(),
    })
}

#[test]
fn a_reader_that_begins_at_a_restatement_holds_nothing_from_before() {
    let file = Arc::new(tempfile::tempfile().unwrap());
    let mut writer = Writer::new(file.clone());
    (1..=1000).for_each(|id| writer.write(node(id, 0)));
    writer.flush().unwrap();
    let start = writer.position();
    writer.write(node(1001, 0));
    writer.write(Record::End(true));
    writer.flush().unwrap();
    let reader = Reader::open_at(file, "it", start).unwrap();
    assert_eq!(reader.warning(), None);
    assert_eq!(reader.into_recording().nodes.len(), 2);
}

/// Each list becomes a chunk, after one with the definitions.
fn capture(chunks: &[&[Record]]) -> Vec<u8> {
    let file = Arc::new(tempfile::tempfile().unwrap());
    let mut writer = Writer::new(file.clone());
    let activity = Activity {
        id: 1,
        ..Activity::default()
    };
    let first = [Record::Activity(activity), thread(1, None), node(1, 0)];
    for records in [&first[..]].iter().chain(chunks) {
        records
            .iter()
            .for_each(|record| writer.write(record.clone()));
        writer.flush().unwrap();
    }
    let mut bytes = Vec::new();
    (&*file).read_to_end(&mut bytes).unwrap();
    bytes
}

fn read(bytes: &[u8]) -> anyhow::Result<(Option<String>, Recording)> {
    let mut file = tempfile::tempfile()?;
    file.write_all(bytes)?;
    let reader = Reader::open(Arc::new(file), "it")?;
    Ok((reader.warning(), reader.into_recording()))
}

fn spans(recording: &Recording) -> Vec<(u32, u32, u32)> {
    let spans = recording.spans.iter();
    spans
        .map(|span| (span.start, span.periods, span.node))
        .collect()
}

fn assert_promises(recording: &Recording) {
    let mut covered = vec![0; recording.threads.len()];
    for span in &recording.spans {
        assert!(span.periods > 0 && span.start >= covered[span.thread as usize]);
        covered[span.thread as usize] = span.start + span.periods;
        assert!(span.start + span.periods <= recording.ticks);
        assert!((1..recording.activities.len()).contains(&(span.activity as usize)));
        assert!((span.node as usize) < recording.nodes.len());
        assert!(!recording.thread_names[span.thread_name as usize].contains(char::is_control));
    }
    assert!(
        recording
            .nodes
            .iter()
            .skip(1)
            .all(|node| node.parent < node.id)
    );
    let mut threads = recording.threads.iter();
    assert!(threads.all(|thread| (thread.process as usize) < recording.processes.len()));
}

#[test]
fn a_sample_holds_until_the_next_a_pause_or_the_end() {
    let records = [
        node(2, 1),
        sample(1, 0, 1),
        sample(1, 3, 1),
        sample(1, 3, 2),
        Record::Pause(5),
        sample(1, 9, 1),
        thread(1, Some(12)),
        Record::Progress(20),
        Record::End(true),
    ];
    let (warning, recording) = read(&capture(&[&records])).unwrap();
    assert_eq!((warning, recording.ticks), (None, 20));
    assert_eq!(spans(&recording), [(0, 3, 1), (3, 2, 2), (9, 3, 1)]);
}

#[test]
fn after_a_damaged_chunk_the_rest_is_read_and_lost_callers_are_marked() {
    let first = [sample(1, 0, 1), Record::Progress(4)];
    let lost = [node(2, 1), sample(1, 5, 2), Record::Progress(8)];
    let last = [node(3, 2), sample(1, 9, 3), Record::Progress(10)];
    let mut bytes = capture(&[&first, &lost, &last]);
    bytes[capture(&[&first]).len() + 9] ^= 1;
    let (warning, recording) = read(&bytes).unwrap();
    assert!(warning.unwrap().contains("damaged"));
    assert_eq!(spans(&recording), [(0, 4, 1), (9, 1, 2)]);
    assert_eq!(recording.spans[1].end, StackEnd::Damaged);
}

#[test]
fn other_files_and_versions_are_named() {
    let refusal = |bytes: &[u8]| read(bytes).unwrap_err().to_string();
    assert!(refusal(b"").contains("not a capture"));
    assert!(refusal(b"main;work 12\nmain 1\n").contains("not a capture"));
    assert!(refusal(b"\x89SAMPLER\x07\0\0\0").contains("version 7"));
}

#[test]
fn records_of_later_releases_are_skipped() {
    let mut plain = vec![0xa2, 0x06, 2, 7, 7];
    Record::Progress(6).encode(&mut plain);
    let bytes = [capture(&[&[sample(1, 0, 1)]]), chunk::pack(2, &plain)].concat();
    assert_eq!(spans(&read(&bytes).unwrap().1), [(0, 6, 1)]);
}

#[test]
fn damage_is_always_noticed_and_invents_no_time() {
    let chunks = [0, 10, 20].map(|tick| [sample(1, tick, 1), Record::Progress(tick + 10)]);
    let sound = capture(&[&chunks[0], &chunks[1], &chunks[2], &[Record::End(true)]]);
    for_all_damage(&sound, |bytes| {
        if let Ok((warning, recording)) = read(bytes) {
            assert_eq!(warning.is_none(), bytes == sound);
            assert!(recording.spans.iter().map(|span| span.periods).sum::<u32>() <= 30);
        }
    });
}

#[test]
fn any_records_keep_the_promises_of_a_recording() {
    let tick = || prop_oneof![0..20u32, u32::MAX - 2..];
    let record = prop_oneof![
        (0..4u32, tick(), 0..6u32).prop_map(|(id, tick, node)| sample(id, tick, node)),
        (0..6u32, 0..6u32).prop_map(|(id, parent)| node(id, parent)),
        (0..4u32, prop::option::of(tick())).prop_map(|(id, end)| thread(id, end)),
        tick().prop_map(Record::Pause),
        tick().prop_map(Record::Progress),
    ];
    for_all(prop::collection::vec(record, 0..40), |records| {
        assert_promises(&read(&capture(&[&records])).unwrap().1);
    });
}

#[test]
fn damage_under_a_sound_checksum_keeps_them_too() {
    let mut plain = Vec::new();
    for record in [
        thread(2, None),
        node(2, 1),
        sample(2, 1, 2),
        Record::Progress(9),
    ] {
        record.encode(&mut plain);
    }
    for_all_damage(&plain, |plain| {
        assert_promises(
            &read(&[capture(&[]), chunk::pack(1, plain)].concat())
                .unwrap()
                .1,
        );
    });
}
