//! Tests of the objects' layout. The end-to-end tests cover the calls to a real API server.

use millrace_ids::{Incarnation, Term};
use millrace_metadata::{Change, ClusterSpec};

use super::*;

/// Returns a delta of about `bytes`, and the state that it leads to.
fn change_of_size(state: &ClusterState, term: u64, bytes: usize) -> (Delta, ClusterState) {
    let config = [("key".to_owned(), "x".repeat(bytes))].into();
    let change = Change::SetSpec(ClusterSpec { config, ..ClusterSpec::default() });
    let delta = Delta::new(state.position(), Term(term), Incarnation(term), vec![change]);
    let after = state.apply(&delta).unwrap();
    (delta, after)
}

fn load(head: &StreamStateSpec, chunks: &[StreamStateSpec]) -> Result<ClusterState, StoreError> {
    layout::replay(head, layout::snapshot(chunks)?, &layout::deltas(head)?)
}

/// A head with one delta, its three chunks, and the state that they hold.
fn stored() -> (StreamStateSpec, Vec<StreamStateSpec>, ClusterState) {
    let (delta, state) = change_of_size(&ClusterState::default(), 1, 1200 << 10);
    assert_eq!(layout::append(None, &delta), None);
    let (names, chunks): (_, Vec<_>) = layout::chunks("c-state", &state).into_iter().unzip();
    let head = layout::head(state.position(), names, Vec::new());
    let (delta, state) = change_of_size(&state, 2, 10);
    (layout::append(Some(&head), &delta).unwrap(), chunks, state)
}

#[test]
fn a_large_state_is_split_and_comes_back_whole() {
    let (head, chunks, state) = stored();
    assert_eq!((chunks.len(), head.term, head.sequence), (3, 2, 2));
    assert_eq!(load(&head, &chunks).unwrap(), state);
}

#[test]
fn the_head_takes_deltas_up_to_its_bound() {
    let (mut head, mut state) = (None, ClusterState::default());
    for _ in 0..100 {
        let (delta, after) = change_of_size(&state, 1, 1000);
        let Some(grown) = layout::append(head.as_ref(), &delta) else { break };
        (head, state) = (Some(grown), after);
    }
    let head = head.unwrap();
    let bytes = head.deltas.concat().len();
    assert!((layout::MAX_HEAD_DELTA_BYTES - 1500..=layout::MAX_HEAD_DELTA_BYTES).contains(&bytes));
    assert_eq!(load(&head, &[]).unwrap(), state);
}

#[test]
fn edited_objects_stop_the_coordinator_rather_than_pass_for_a_state() {
    type Edit = fn(&mut StreamStateSpec, &mut Vec<StreamStateSpec>);
    let edits: [Edit; 6] = [
        |head, _| head.format = 2,
        |head, _| head.deltas.clear(),
        |head, _| head.deltas[0].insert(0, '!'),
        |_, chunks| chunks.clear(),
        |_, chunks| chunks.truncate(2),
        |_, chunks| chunks[1].data = None,
    ];
    for (index, edit) in edits.into_iter().enumerate() {
        let (mut head, mut chunks, _) = stored();
        edit(&mut head, &mut chunks);
        assert!(matches!(load(&head, &chunks), Err(StoreError::Broken(_))), "edit {index}");
    }
}

#[test]
fn only_a_chunk_that_can_never_be_named_again_is_garbage() {
    let chunks = vec!["c-state-2-5-ab-0".to_owned()];
    let head = StreamStateSpec { term: 2, sequence: 7, chunks, ..StreamStateSpec::default() };
    for (name, is_garbage) in [
        ("c-state-1-9-ab-0", true),
        ("c-state-2-4-ab-0", true),
        ("c-state-2-5-ab-0", false),
        ("c-state-2-8-ab-0", false),
        ("c-state-3-1-ab-0", false),
        ("c-state", false),
        ("c-state-state", false),
        ("d-state-1-1-ab-0", false),
    ] {
        assert_eq!(layout::is_garbage("c-state", &head, name), is_garbage, "{name}");
    }
}
