use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

/// Ten records were committed, and every replica comes back with `end` of them.
fn power_cut(world: &mut World, end: i64) {
    world.commit(10);
    world.judge(&[0, 1, 2], BrokerHealth::Gone);
    world.logs = (0..3).map(|id| (id, log(&[(0, end)]))).collect();
    (0..3).for_each(|id| world.restart_unclean(id));
    world.wait(2000);
    assert!(world.partition().leader.is_some());
}

fn report_corruption(world: &mut World, start: i64) {
    let offsets = (Offset(start), Offset(start + 1));
    world.ask(Request::ReportLostRecords(world.member(0), PARTITION, offsets)).unwrap();
}

#[test]
fn a_loss_outlasts_the_term_until_it_is_acknowledged() {
    let mut world = World::trio();
    power_cut(&mut world, 7);
    let mut world = world.next_term();
    let [loss] = &world.describe().losses[..] else { panic!("one loss is due") };
    let [range] = &loss.ranges[..] else { panic!("one range is due") };
    assert_eq!((loss.is_certain, range.first_offset, range.last_offset), (true, 7, Some(9)));
    assert_eq!(world.describe().warnings, std::slice::from_ref(&range.message));

    world.ask(Request::AcknowledgeLosses(vec!["another".into()])).unwrap();
    assert_eq!(world.describe().losses.len(), 1);
    world.ask(Request::AcknowledgeLosses(vec![loss.id.clone()])).unwrap();
    assert_eq!(world.next_term().describe().losses, []);
    assert_eq!(world.stored.resume_offset(PARTITION, LeaderEpoch(0), Offset(10)), Offset(7));
}

#[test]
fn a_log_that_looks_whole_is_a_possible_loss_and_still_takes_consumers_back() {
    let mut world = World::trio();
    power_cut(&mut world, 12);
    assert_eq!(Vec::from_iter(world.stored.losses().iter().map(|loss| loss.is_certain)), [false]);
    let resume = |epoch| world.stored.resume_offset(PARTITION, epoch, Offset(15));
    assert_eq!([LeaderEpoch(0), world.partition().leader_epoch].map(resume), [12, 15].map(Offset));
}

#[test]
fn a_loss_at_level_1_is_shown_and_is_stored_when_the_upgrade_is_finalized() {
    let mut world = World::trio_at(FormatLevel::V1);
    power_cut(&mut world, 7);
    let losses = world.describe().losses;
    assert_eq!((losses.len(), world.stored.losses().len()), (1, 0));
    assert!(losses[0].ranges[0].message.contains("reset any group"));
    (0..3).for_each(|id| _ = world.restart_at(id, FormatLevel::V2).unwrap());
    world.ask(Request::Finalize).unwrap();
    assert_eq!(world.stored.losses(), losses);
    assert_eq!(world.describe().losses, losses);
}

#[test]
fn repeated_reports_are_stored_once_and_many_are_merged_without_losing_count() {
    let mut world = World::trio();
    (0..2).for_each(|_| report_corruption(&mut world, 0));
    assert_eq!(world.stored.losses().len(), 1);
    (1..200).for_each(|start| report_corruption(&mut world, start));
    let counts = world.stored.losses().iter().map(|loss| loss.range_count);
    assert_eq!((counts.len(), counts.sum::<u32>()), (64, 200));
}

#[test]
fn a_recovery_keeps_the_losses_and_truncations_of_every_line_of_history() {
    let mut shorter = World::trio();
    let mut longer = shorter.next_term();
    power_cut(&mut shorter, 7);
    (10..40).for_each(|id| _ = longer.create(topic(id, &format!("t{id}"))).unwrap());
    let copies = [&shorter.stored, &longer.stored, &longer.stored];
    let seen = (0..).zip(copies).map(|(id, copy)| sighting(id, Some(copy))).collect();
    let mut recovered = World::claim(Default::default(), 3, seen);
    recovered.wait(1000);
    assert_eq!(recovered.stored.topics().count(), 31);
    assert_eq!(recovered.stored.losses(), shorter.stored.losses());
    assert_eq!(recovered.stored.resume_offset(PARTITION, LeaderEpoch(0), Offset(10)), Offset(7));
}
