//! When a restore takes a bucket's owner for gone.

use std::time::Duration;

use millrace_backup::owner_watch::{OwnerLiveness, OwnerWatch};
use millrace_backup::proto::OwnerRecord;
use millrace_ids::Moment;

fn at(seconds: u64) -> Moment {
    Moment::default() + Duration::from_secs(seconds)
}

/// Reads an unchanged record at these times, and returns the first at which the owner counts as gone.
fn gone_at(mut seconds: impl Iterator<Item = u64>) -> Option<u64> {
    let owner = OwnerRecord::default();
    let mut watch = OwnerWatch::new(owner.clone(), at(0));
    seconds.find(|&second| watch.observe(&owner, at(second)) == OwnerLiveness::Gone)
}

#[test]
fn an_outage_of_the_bucket_does_not_count_as_watching() {
    assert_eq!(gone_at(0..1000), Some(60));
    assert_eq!(gone_at((0..=5).chain(300..1000)), Some(350));
}

#[test]
fn a_renewal_shows_that_the_owner_is_alive() {
    let mut watch = OwnerWatch::new(OwnerRecord::default(), at(0));
    let renewed = OwnerRecord { renewals: 1, ..OwnerRecord::default() };
    assert_eq!(watch.observe(&renewed, at(100)), OwnerLiveness::Alive);
}
