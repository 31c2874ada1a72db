//! Scaling and balancing: where the replicas end up, and how little is copied on the way.

use std::collections::BTreeSet;

use millrace_coordinator_core::*;
use millrace_ids::*;

use crate::harness::*;

/// Sums a weight of each replica, given its partition and rank, for each broker.
fn sum_by_broker(cluster: &TestCluster, weigh: impl Fn(PartitionId, usize) -> u64) -> Vec<u64> {
    let mut sums = vec![0; cluster.stored.brokers().count()];
    for (id, partition) in cluster.stored.topics().flat_map(|topic| topic.partitions_by_id()) {
        assert_eq!(partition.leader, partition.brokers().next());
        partition
            .brokers()
            .enumerate()
            .for_each(|(rank, broker)| sums[broker.0 as usize] += weigh(id, rank));
    }
    sums
}

fn replica_counts(cluster: &TestCluster) -> Vec<u64> {
    sum_by_broker(cluster, |_, _| 1)
}

fn leader_counts(cluster: &TestCluster) -> Vec<u64> {
    sum_by_broker(cluster, |_, rank| (rank == 0).into())
}

fn set_zones(cluster: &mut TestCluster, names: &str) {
    let racks = (0..).map(BrokerId).zip(names.chars().map(String::from)).collect();
    cluster.declare(|spec| spec.racks = racks).unwrap();
}

#[test]
fn scaling_out_copies_only_what_the_new_brokers_hold_and_scaling_in_only_that_again() {
    let mut cluster = TestCluster::bootstrapped(3);
    cluster.create(sized(20, 3)).unwrap();
    cluster.create(NewTopic { id: TopicId(2), name: "u".into(), ..sized(10, 3) }).unwrap();
    cluster.scale(5);
    assert_eq!(cluster.finish_moves(), 36);
    assert_eq!(replica_counts(&cluster), [18; 5]);
    let leaders_of_u = sum_by_broker(&cluster, |id, rank| (id.topic != TOPIC && rank == 0).into());
    assert!(leaders_of_u.iter().all(|count| (1..=3).contains(count)), "{leaders_of_u:?}");
    assert!(
        leader_counts(&cluster).iter().all(|count| (5..=7).contains(count)),
        "{:?}",
        leader_counts(&cluster)
    );
    let replicas_of_u = sum_by_broker(&cluster, |id, _| (id.topic != TOPIC).into());
    assert!(
        replicas_of_u.iter().all(|count| (5..=7).contains(count)),
        "each topic is spread: {replicas_of_u:?}"
    );

    cluster.scale(3);
    assert_eq!(cluster.describe().brokers[4].replicas, 18);
    assert_eq!(cluster.finish_moves(), 36);
    assert_eq!(
        (replica_counts(&cluster), leader_counts(&cluster)),
        (vec![30, 30, 30, 0, 0], vec![10, 10, 10, 0, 0])
    );
    cluster.kill(&[3, 4]);
    cluster.finish_moves();
    assert_eq!(cluster.stored.brokers().count(), 3, "they are forgotten");
}

#[test]
fn no_move_puts_two_replicas_in_one_zone() {
    let mut cluster = TestCluster::bootstrapped(3);
    set_zones(&mut cluster, "abcab");
    cluster.create(sized(12, 3)).unwrap();
    cluster.scale(5);
    assert_eq!((cluster.finish_moves(), replica_counts(&cluster)), (12, vec![6, 6, 12, 6, 6]));
    cluster.scale(4);
    assert_eq!((cluster.finish_moves(), replica_counts(&cluster)), (6, vec![6, 12, 12, 6, 0]));
}

#[test]
fn replicas_that_share_a_zone_are_separated_once_there_is_another() {
    let mut cluster = TestCluster::bootstrapped(3);
    set_zones(&mut cluster, "aabc");
    cluster.create(sized(8, 3)).unwrap();
    cluster.scale(4);
    assert_eq!((cluster.finish_moves(), replica_counts(&cluster)), (8, vec![4, 4, 8, 8]));
}

#[test]
fn bytes_are_evened_out_without_upsetting_the_counts() {
    let mut cluster = TestCluster::bootstrapped(2);
    cluster.create(sized(8, 1)).unwrap();
    let on_first = (0..).zip(cluster.replicas()).filter(|(_, brokers)| brokers == &[0]);
    cluster.sizes =
        on_first.map(|(index, _)| (PartitionId { topic: TOPIC, index }, 10 << 30)).collect();
    assert_eq!((cluster.finish_moves(), replica_counts(&cluster)), (4, vec![4, 4]));
    assert_eq!(
        sum_by_broker(&cluster, |id, _| cluster.sizes.get(&id).unwrap_or(&0) >> 30),
        [20, 20]
    );
}

#[test]
fn any_layout_converges_with_its_zones_apart() {
    let mut seed = 1u64;
    let mut random_below = |limit: u64| {
        seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (seed >> 33) % limit
    };
    for _ in 0..30 {
        let mut cluster = TestCluster::bootstrapped(3);
        for id in 1..=3 {
            let count = 1 + random_below(12) as i32;
            let new = sized(count, 1 + random_below(3) as i32);
            cluster.create(NewTopic { id: TopicId(id), name: format!("t{id}"), ..new }).unwrap();
            let ids = (0..count).map(|index| PartitionId { topic: TopicId(id), index });
            cluster.sizes.extend(ids.map(|id| (id, random_below(8).pow(3) << 27)));
        }
        let size = 4 + random_below(4) as usize;
        let names = String::from_iter((0..size).map(|_| ['a', 'b', 'c'][random_below(3) as usize]));
        set_zones(&mut cluster, &names);
        cluster.scale(size as i32);
        cluster.finish_moves();
        for partition in cluster.stored.topics().flat_map(|topic| &topic.partitions) {
            let used =
                BTreeSet::from_iter(partition.brokers().map(|broker| cluster.stored.rack(broker)));
            let possible = BTreeSet::from_iter(names.chars()).len().min(partition.replicas.len());
            assert_eq!(used.len(), possible, "{names} {partition:?}");
        }
    }
}

#[test]
fn nothing_is_balanced_while_that_is_off_or_a_broker_is_down() {
    let mut cluster = TestCluster::bootstrapped(3);
    cluster.create(sized(10, 3)).unwrap();
    cluster.declare(|spec| spec.balancing.is_off = true).unwrap();
    cluster.scale(5);
    assert_eq!(cluster.finish_moves(), 0);
    cluster.kill(&[4]);
    cluster.declare(|spec| spec.balancing.is_off = false).unwrap();
    assert_eq!(cluster.finish_moves(), 0);
    cluster.restart_clean(4);
    assert_eq!(cluster.finish_moves(), 12);
}

#[test]
fn what_a_client_placed_stays_until_the_cluster_is_resized() {
    let mut cluster = TestCluster::bootstrapped(2);
    cluster.create(NewTopic { assignments: vec![vec![BrokerId(0)]; 6], ..topic(1, "t") }).unwrap();
    assert_eq!(cluster.finish_moves(), 0);
    cluster.scale(3);
    assert_eq!((cluster.finish_moves(), replica_counts(&cluster)), (4, vec![2, 2, 2]));
}

#[test]
fn a_cluster_does_not_shrink_below_a_factor_and_internal_topics_follow_its_size() {
    let mut cluster = TestCluster::bootstrapped(1);
    cluster.create(topic(1, "__consumer_offsets")).unwrap();
    cluster.scale(4);
    cluster.finish_moves();
    assert!(cluster.replicas().iter().all(|replicas| replicas.len() == 3));

    cluster.create(NewTopic { id: TopicId(2), ..sized(1, 2) }).unwrap();
    let rejection = cluster.declare(|spec| spec.broker_count = 1).unwrap_err();
    assert!(
        rejection.message.contains(r#"the topic "t" has a replication factor of 2"#),
        "{rejection:?}"
    );
    assert_eq!(cluster.describe().broker_count, 4);
    cluster.scale(2);
    cluster.finish_moves();
    let partition_count = INTERNAL_PARTITIONS as u64 + 1;
    assert_eq!(replica_counts(&cluster), [partition_count, partition_count, 0, 0]);
}

#[test]
fn a_dead_broker_is_drained_from_the_others() {
    let mut cluster = TestCluster::bootstrapped(4);
    cluster.create(sized(8, 3)).unwrap();
    cluster.kill(&[3]);
    cluster.declare(|spec| spec.broker_count = 3).unwrap();
    assert_eq!((cluster.finish_moves(), replica_counts(&cluster)), (6, vec![8, 8, 8]));
    assert_eq!(cluster.describe().moves, None::<MoveProgress>);
}

#[test]
fn a_higher_ordinal_does_not_stand_in_for_one_that_never_started() {
    let mut cluster = TestCluster::bootstrapped(1);
    cluster.declare(|spec| (spec.broker_count, spec.has_ordinals) = (3, true)).unwrap();
    cluster.request(Request::Register(registration(2))).unwrap();
    cluster.create(sized(2, 1)).unwrap();
    cluster.declare(|spec| spec.broker_count = 2).unwrap();
    assert_eq!((cluster.finish_moves(), cluster.replicas()), (1, vec![vec![0], vec![0]]));
}

#[test]
fn no_replica_is_copied_twice() {
    for (first, second) in [(10, 5), (7, 8), (25, 5), (1, 14)] {
        let mut cluster = TestCluster::bootstrapped(3);
        cluster.create(sized(first, 3)).unwrap();
        cluster.create(NewTopic { id: TopicId(2), name: "u".into(), ..sized(second, 3) }).unwrap();
        cluster.scale(5);
        let share = (first + second) as u64 * 3 / 5;
        assert_eq!(
            (cluster.finish_moves() as u64, replica_counts(&cluster)),
            (share * 2, vec![share; 5])
        );
    }
}
