//! Fuzzes the cluster state: snapshots, deltas, and the journal that holds them.

use std::fs;
use std::sync::Arc;

use millrace_disk::FileDisk;
use millrace_ids::{Term, TopicId};
use millrace_journal::Journal;
use millrace_metadata::{Change, ClusterState, Delta, MetadataPosition};

use crate::script::Script;

/// Both have every kind of field. The delta leads from the empty state to the snapshot.
const SNAPSHOT: &str = include_str!("../../../../crates/metadata/tests/golden/snapshot-1.hex");
const DELTA: &str = include_str!("../../../../crates/metadata/tests/golden/delta-1.hex");

/// Returns whether the input decoded to a cluster state.
pub fn run(input: &[u8]) -> bool {
    let mut script = Script(input);
    let choice = script.byte();
    let mut snapshot = unhex(SNAPSHOT);
    let mut delta = unhex(DELTA);
    if choice % 16 == 0 {
        return recover(&snapshot, choice >> 4 != 0, &mut script);
    }
    script.edit(&mut [&mut snapshot, &mut delta]);
    let Ok(decoded) = ClusterState::decode(&snapshot) else { return false };
    let Ok(delta) = Delta::decode(delta.into()) else { return false };
    assert!(decoded.descends_from(decoded.position()));
    let bootstrapped = ClusterState::default().apply(&delta);
    let mut drafted = decoded.clone();
    delta.changes().iter().for_each(|change| _ = drafted.apply_to_draft(change));
    for state in
        [decoded.apply(&delta), bootstrapped, Ok(decoded), Ok(drafted)].into_iter().flatten()
    {
        assert_eq!(ClusterState::decode(&state.encode()).as_ref().ok(), Some(&state));
        assert!(state.topics().all(|topic| state.topic_by_name(&topic.name) == Some(topic)));
    }
    true
}

/// Opens a journal of a snapshot and two appends.
fn recover(snapshot: &[u8], fixes_checksums: bool, script: &mut Script<'_>) -> bool {
    let mut states = vec![ClusterState::decode(snapshot).expect("the sample is valid")];
    let mut frames =
        [Change::DeleteTopic(TopicId(7 << 64 | 1)), Change::SetSpec(Default::default())].map(
            |change| {
                let last = &states[states.len() - 1];
                let delta = next_delta(last.position(), vec![change]);
                states.push(last.apply(&delta).expect("the delta follows the state"));
                let length = (delta.encoded().len() as u32).to_be_bytes();
                with_frame_checksums([&[0; 12][..], &length, delta.encoded()].concat())
            },
        );
    let mut snapshot_file =
        with_checksum([b"MLRC\0\0\0\x01", &[0; 8][..], snapshot, &[0; 4]].concat());
    let [first, second] = &mut frames;
    script.edit(&mut [first, second, &mut snapshot_file]);
    if fixes_checksums {
        (snapshot_file, frames) = (with_checksum(snapshot_file), frames.map(with_frame_checksums));
    }

    let directory = tempfile::tempdir().expect("the temporary directory is writable");
    let generation =
        snapshot_file.get(8..).and_then(|rest| rest.first_chunk()).copied().unwrap_or_default();
    let log = format!("deltas-{}", u64::from_be_bytes(generation));
    let files = [("snapshot", snapshot_file), (&log, frames.concat())];
    let files = files.map(|(name, bytes)| (directory.path().join(name), bytes));
    files.iter().for_each(|(path, bytes)| {
        fs::write(path, bytes).expect("the temporary directory is writable")
    });

    let Ok((mut journal, state)) = Journal::open(Arc::new(FileDisk::new(4)), directory.path())
    else {
        assert!(
            files.iter().all(|(path, bytes)| fs::read(path).is_ok_and(|stored| stored == *bytes))
        );
        return false;
    };
    assert!(
        fixes_checksums || states.contains(&state),
        "corruption produced a state that was never stored"
    );
    let delta = next_delta(state.position(), Vec::new());
    let after = state.apply(&delta).expect("the delta follows the state");
    journal.append(&[delta], &after).expect("the temporary directory is writable");
    let (mut journal, stored) = Journal::open(Arc::new(FileDisk::new(4)), directory.path())
        .expect("a journal opens what it wrote");
    assert_eq!(stored, after);
    journal.replace(&state).expect("the temporary directory is writable");
    true
}

fn next_delta(position: MetadataPosition, changes: Vec<Change>) -> Delta {
    Delta::new(position, position.term.max(Term(2)), position.holder, changes)
}

fn with_checksum(mut file: Vec<u8>) -> Vec<u8> {
    if let Some((covered, crc)) = file.split_last_chunk_mut() {
        *crc = crc_fast::crc32_iscsi(covered).to_be_bytes();
    }
    file
}

fn with_frame_checksums(frame: Vec<u8>) -> Vec<u8> {
    let Some(body) = frame.get(12..) else { return frame };
    let header = [body.len() as u32, crc_fast::crc32_iscsi(body), 0].map(u32::to_be_bytes);
    [&with_checksum(header.concat()), body].concat()
}

fn unhex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] << 4 | pair[1]) as u8).collect()
}

#[test]
fn seeded() {
    crate::script::run_seeded(2000, 10, run);
}
