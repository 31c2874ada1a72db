//! Who may write to a bucket.

use millrace_backup::ownership::{Claimant, Decision, LOST_GENERATIONS};
use millrace_backup::proto::{CatalogReference, OwnerRecord};
use millrace_ids::ClusterId;
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::ProblemReason;

use crate::fixture::*;

fn decide(state: &ClusterState, confirmation: &str, owner: Option<&OwnerRecord>) -> Decision {
    Claimant { state, deployment: "here", confirmation }.decide(owner)
}

/// Returns a cluster that owns generation 1, and its record.
fn owning() -> (ClusterState, OwnerRecord) {
    let Decision::Claim(claim) = decide(&cluster(), "", None) else { panic!("the bucket is free") };
    assert_eq!(
        decide(&cluster(), "", Some(&claim)),
        Decision::Attach { generation: 1, source_generation: None }
    );
    let state = apply(&cluster(), vec![attach(1, None)]);
    let catalog = Some(CatalogReference { generation: 1, id: None, backup_time_ms: Some(5) });
    let owner = OwnerRecord { term: 1, position: Some(state.position().into()), catalog, ..claim };
    assert_eq!(decide(&state, "", Some(&owner)), Decision::Continue);
    (state, owner)
}

#[test]
fn no_confirmation_takes_the_bucket_of_another_cluster() {
    let (state, owner) = owning();
    let foreign = OwnerRecord { cluster_id: Some(ClusterId(8).into()), ..owner };
    let Decision::Blocked(problem) = decide(&state, "", Some(&foreign)) else { panic!() };
    assert_eq!((problem.reason(), &*problem.confirmation), (ProblemReason::BucketInUse, ""));
}

#[test]
fn a_clone_an_older_state_and_a_missing_record_each_need_a_confirmation() {
    let (state, owner) = owning();
    let later = apply(&state, Vec::new());
    let records = [
        Some(OwnerRecord { deployment: "there".into(), ..owner.clone() }),
        Some(OwnerRecord { position: Some(later.position().into()), ..owner.clone() }),
        Some(OwnerRecord { term: 2, ..owner.clone() }),
        None,
    ];
    for record in records {
        let Decision::Blocked(problem) = decide(&state, "", record.as_ref()) else {
            panic!("{record:?}")
        };
        let confirmation = &problem.confirmation;
        let Decision::Claim(claim) = decide(&state, confirmation, record.as_ref()) else {
            panic!("{record:?}")
        };
        // A missing record may have named a later generation, whose manifests are still there.
        let generation = if record.is_some() { 2 } else { 2 + LOST_GENERATIONS };
        assert_eq!(claim.restorable_catalog(), record.and_then(|record| record.catalog));
        assert_eq!(
            decide(&state, "", Some(&claim)),
            Decision::Attach { generation, source_generation: Some(1) }
        );
        let taken_back = claim.taken_over_by("there");
        assert!(
            matches!(decide(&state, confirmation, Some(&taken_back)), Decision::Blocked(_)),
            "a confirmation works once"
        );
    }
}
