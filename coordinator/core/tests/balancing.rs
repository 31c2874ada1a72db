//! Scaling and balancing: where the replicas end up, and how little is copied on the way.

use std::collections::BTreeSet;

use millrace_coordinator_core::*;
use millrace_ids::*;

use crate::world::*;

/// By broker.
fn tally(world: &World, weigh: impl Fn(PartitionId, usize) -> u64) -> Vec<u64> {
    let mut sums = vec![0; world.stored.brokers().count()];
    for (id, partition) in world.stored.topics().flat_map(|it| it.partitions_by_id()) {
        assert_eq!(partition.leader, partition.brokers().next());
        partition
            .brokers()
            .enumerate()
            .for_each(|(rank, it)| sums[it.0 as usize] += weigh(id, rank));
    }
    sums
}

fn held(world: &World) -> Vec<u64> {
    tally(world, |_, _| 1)
}

fn led(world: &World) -> Vec<u64> {
    tally(world, |_, rank| (rank == 0).into())
}

fn zones(world: &mut World, names: &str) {
    let racks = (0..).map(BrokerId).zip(names.chars().map(String::from)).collect();
    world.declare(|it| it.racks = racks).unwrap();
}

#[test]
fn scaling_out_copies_only_what_the_new_brokers_hold_and_scaling_in_only_that_again() {
    let mut world = World::founded(3);
    world.create(sized(20, 3)).unwrap();
    world.create(NewTopic { id: TopicId(2), name: "u".into(), ..sized(10, 3) }).unwrap();
    world.scale(5);
    assert_eq!(world.come_to_rest(), 36);
    assert_eq!(held(&world), [18; 5]);
    let led_of_u = tally(&world, |id, rank| (id.topic != TOPIC && rank == 0).into());
    assert!(led_of_u.iter().all(|count| (1..=3).contains(count)), "{led_of_u:?}");
    assert!(led(&world).iter().all(|count| (5..=7).contains(count)), "{:?}", led(&world));
    let of_u = tally(&world, |id, _| (id.topic != TOPIC).into());
    assert!(of_u.iter().all(|count| (5..=7).contains(count)), "each topic is spread: {of_u:?}");

    world.scale(3);
    assert_eq!(world.describe().brokers[4].replicas, 18);
    assert_eq!(world.come_to_rest(), 36);
    assert_eq!((held(&world), led(&world)), (vec![30, 30, 30, 0, 0], vec![10, 10, 10, 0, 0]));
    world.kill(&[3, 4]);
    world.come_to_rest();
    assert_eq!(world.stored.brokers().count(), 3, "they are forgotten");
}

#[test]
fn no_move_puts_two_replicas_in_one_zone() {
    let mut world = World::founded(3);
    zones(&mut world, "abcab");
    world.create(sized(12, 3)).unwrap();
    world.scale(5);
    assert_eq!((world.come_to_rest(), held(&world)), (12, vec![6, 6, 12, 6, 6]));
    world.scale(4);
    assert_eq!((world.come_to_rest(), held(&world)), (6, vec![6, 12, 12, 6, 0]));
}

#[test]
fn replicas_that_share_a_zone_part_once_there_is_another() {
    let mut world = World::founded(3);
    zones(&mut world, "aabc");
    world.create(sized(8, 3)).unwrap();
    world.scale(4);
    assert_eq!((world.come_to_rest(), held(&world)), (8, vec![4, 4, 8, 8]));
}

#[test]
fn bytes_are_evened_out_without_upsetting_the_counts() {
    let mut world = World::founded(2);
    world.create(sized(8, 1)).unwrap();
    let on_first = (0..).zip(world.replicas()).filter(|(_, brokers)| brokers == &[0]);
    world.sizes =
        on_first.map(|(index, _)| (PartitionId { topic: TOPIC, index }, 10 << 30)).collect();
    assert_eq!((world.come_to_rest(), held(&world)), (4, vec![4, 4]));
    assert_eq!(tally(&world, |id, _| world.sizes.get(&id).unwrap_or(&0) >> 30), [20, 20]);
}

#[test]
fn any_layout_comes_to_rest_with_its_zones_apart() {
    let mut seed = 1u64;
    let mut below = |limit: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) % limit
    };
    for _ in 0..30 {
        let mut world = World::founded(3);
        for id in 1..=3 {
            let count = 1 + below(12) as i32;
            let new = sized(count, 1 + below(3) as i32);
            world.create(NewTopic { id: TopicId(id), name: format!("t{id}"), ..new }).unwrap();
            let ids = (0..count).map(|index| PartitionId { topic: TopicId(id), index });
            world.sizes.extend(ids.map(|id| (id, below(8).pow(3) << 27)));
        }
        let size = 4 + below(4) as usize;
        let names = String::from_iter((0..size).map(|_| ['a', 'b', 'c'][below(3) as usize]));
        zones(&mut world, &names);
        world.scale(size as i32);
        world.come_to_rest();
        for partition in world.stored.topics().flat_map(|it| &it.partitions) {
            let used = BTreeSet::from_iter(partition.brokers().map(|it| world.stored.rack(it)));
            let possible = BTreeSet::from_iter(names.chars()).len().min(partition.replicas.len());
            assert_eq!(used.len(), possible, "{names} {partition:?}");
        }
    }
}

#[test]
fn nothing_is_balanced_while_that_is_off_or_a_broker_is_away() {
    let mut world = World::founded(3);
    world.create(sized(10, 3)).unwrap();
    world.declare(|it| it.balancing.is_off = true).unwrap();
    world.scale(5);
    assert_eq!(world.come_to_rest(), 0);
    world.kill(&[4]);
    world.declare(|it| it.balancing.is_off = false).unwrap();
    assert_eq!(world.come_to_rest(), 0);
    world.restart_clean(4);
    assert_eq!(world.come_to_rest(), 12);
}

#[test]
fn what_a_client_placed_stays_until_the_cluster_is_resized() {
    let mut world = World::founded(2);
    world.create(NewTopic { assignments: vec![vec![BrokerId(0)]; 6], ..topic(1, "t") }).unwrap();
    assert_eq!(world.come_to_rest(), 0);
    world.scale(3);
    assert_eq!((world.come_to_rest(), held(&world)), (4, vec![2, 2, 2]));
}

#[test]
fn a_cluster_does_not_shrink_below_a_factor_and_internal_topics_follow_its_size() {
    let mut world = World::founded(1);
    world.create(topic(1, "__consumer_offsets")).unwrap();
    world.scale(4);
    world.come_to_rest();
    assert!(world.replicas().iter().all(|it| it.len() == 3));

    world.create(NewTopic { id: TopicId(2), ..sized(1, 2) }).unwrap();
    let refusal = world.declare(|it| it.broker_count = 1).unwrap_err();
    assert!(
        refusal.message.contains(r#"the topic "t" has a replication factor of 2"#),
        "{refusal:?}"
    );
    assert_eq!(world.describe().broker_count, 4);
    world.scale(2);
    world.come_to_rest();
    assert_eq!(held(&world), [51, 51, 0, 0]);
}

#[test]
fn a_dead_broker_is_drained_from_the_others() {
    let mut world = World::founded(4);
    world.create(sized(8, 3)).unwrap();
    world.kill(&[3]);
    world.declare(|it| it.broker_count = 3).unwrap();
    assert_eq!((world.come_to_rest(), held(&world)), (6, vec![8, 8, 8]));
    assert_eq!(world.describe().moves, None::<MoveProgress>);
}

#[test]
fn a_higher_ordinal_does_not_stand_in_for_one_that_never_started() {
    let mut world = World::founded(1);
    world.declare(|it| (it.broker_count, it.has_ordinals) = (3, true)).unwrap();
    world.ask(Request::Register(registration(2))).unwrap();
    world.create(sized(2, 1)).unwrap();
    world.declare(|it| it.broker_count = 2).unwrap();
    assert_eq!((world.come_to_rest(), world.replicas()), (1, vec![vec![0], vec![0]]));
}

#[test]
fn no_replica_is_copied_twice() {
    for (first, second) in [(10, 5), (7, 8), (25, 5), (1, 14)] {
        let mut world = World::founded(3);
        world.create(sized(first, 3)).unwrap();
        world.create(NewTopic { id: TopicId(2), name: "u".into(), ..sized(second, 3) }).unwrap();
        world.scale(5);
        let share = (first + second) as u64 * 3 / 5;
        assert_eq!((world.come_to_rest() as u64, held(&world)), (share * 2, vec![share; 5]));
    }
}
