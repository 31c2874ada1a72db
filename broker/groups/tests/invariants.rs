//! Random requests of both protocols, from clients that follow no rules, with failovers that lose
//! records. The group coordinator asserts its own invariants, so a violation is a panic.

use bytes::Bytes;
use millrace_groups::*;
use millrace_ids::*;
use millrace_metadata::{Change, FormatLevel, UncleanTruncation};
use proptest::prelude::RngExt;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::rig::*;

const NAMES: [&str; 4] = ["a", "b", "c", "d"];
const PARTITION_COUNT: usize = 4;

struct Scenario {
    rig: Rig,
    random: TestRng,
    /// The leader epoch of the last truncation.
    leader_epoch: LeaderEpoch,
}

#[test]
fn no_sequence_of_requests_and_lost_records_violates_an_invariant() {
    let mut states = std::collections::BTreeSet::new();
    for seed in 0..300_u16 {
        let random = TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_be_bytes().repeat(16));
        let mut scenario =
            Scenario { rig: Rig::new(PARTITION_COUNT), random, leader_epoch: LeaderEpoch(0) };
        scenario.rig.change(Change::RaiseFormatLevel(FormatLevel::V2));
        for _ in 0..200 {
            // Some scenarios use only the classic protocol, so that their groups become stable.
            scenario.apply_random_input(seed % 3 != 0);
            let groups = scenario.rig.with(|coordinator, _| Vec::from_iter(coordinator.list()));
            states.extend(groups.iter().map(|group| (group.group_type, group.state)));
        }
    }
    assert_eq!(states.len(), 8, "all four states of both protocols are reached: {states:?}");
}

impl Scenario {
    fn apply_random_input(&mut self, uses_consumer_protocol: bool) {
        let (member_id, epoch) = self.random_member();
        let instance_id = self.random_instance_id();
        let from = MemberIdentity { member_id: &member_id, instance_id, epoch };
        match self.below(if uses_consumer_protocol { 26 } else { 20 }) {
            0..4 => self.join(from),
            4..8 => self.sync(from),
            8 => {
                _ = self
                    .rig
                    .with(|coordinator, context| coordinator.handle_heartbeat("g", from, context))
            }
            9 => {
                _ = self
                    .rig
                    .with(|coordinator, context| coordinator.handle_leave("g", &[from], context))
            }
            10..12 => self.commit(from),
            12 => {
                let producer_id = self.below(2) as i64;
                let is_commit = self.one_in(2);
                self.rig.with(|coordinator, _| coordinator.handle_marker(producer_id, is_commit));
            }
            13..16 => {
                let duration =
                    self.pick(&[1, 3, 3, 4, 11, 61, 700].map(|seconds| SECOND * seconds));
                self.rig.wait(duration);
            }
            16 => self.fail_over(),
            17 => self.delete(),
            18 => self.truncate(),
            19 => {
                let used_up = MemoryHeadroom { admits_new: false, free_bytes: 500 };
                self.rig.headroom =
                    if self.one_in(4) { used_up } else { MemoryHeadroom::UNLIMITED };
            }
            _ => self.consumer_heartbeat(from),
        }
    }

    fn join(&mut self, from: MemberIdentity<'_>) {
        let name = self.pick(&NAMES);
        let requires_known_member_id = self.one_in(5);
        let uses_member_id = self.one_in(3);
        let protocol = self.pick(&["range", "range", "sticky"]);
        self.rig.join(name, |join| {
            join.instance_id = from.instance_id.map(str::to_owned);
            join.requires_known_member_id = requires_known_member_id;
            join.can_skip_assignment = uses_member_id;
            let metadata = join.protocols[0].metadata.clone();
            join.protocols.insert(0, Protocol { name: protocol.into(), metadata });
            if uses_member_id {
                join.member_id = from.member_id.into();
            }
        });
    }

    /// The leader may assign one partition to several members.
    fn sync(&mut self, from: MemberIdentity<'_>) {
        let mut assignments = Vec::new();
        for _ in 0..3 {
            let index = self.below(PARTITION_COUNT) as u8;
            let assignment = [&b"\0\0\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0"[..], &[index], b"\0\0\0\0"];
            assignments.push((self.random_member().0, Bytes::from(assignment.concat())));
        }
        let sync = SyncRequest { from, protocol_type: None, protocol: None, assignments };
        self.rig.with(|coordinator, context| coordinator.handle_sync("g", sync, "sync", context));
    }

    fn consumer_heartbeat(&mut self, from: MemberIdentity<'_>) {
        let member_epoch =
            self.pick(&[0, 0, from.epoch, from.epoch, from.epoch, from.epoch, -1, -2]);
        let is_new = member_epoch == 0 && self.one_in(2);
        let member_id = if is_new { self.pick(&NAMES) } else { from.member_id };
        let owned_count = if member_epoch == 0 { 0 } else { self.below(3) };
        let request = ConsumerHeartbeatRequest {
            member_epoch,
            instance_id: from.instance_id.map(str::to_owned),
            assignor: self.pick(&[None, Some("range"), Some("uniform")]).map(str::to_owned),
            regex: self.pick(&[None, Some(""), Some("t|u")]).map(str::to_owned),
            owned_partitions: Some((0..owned_count).map(|_| self.random_partition()).collect()),
            ..ConsumerClient::new(member_id, self.pick(&[&["t"][..], &["t"], &[]])).request
        };
        if request.check("g").is_ok() {
            _ = self.rig.with(|coordinator, context| {
                coordinator.handle_consumer_heartbeat("g", request, context)
            });
        }
    }

    fn commit(&mut self, from: MemberIdentity<'_>) {
        let from = if self.one_in(3) { NOT_A_MEMBER } else { from };
        let kind =
            self.pick(&[PLAIN, CommitKind::InTransaction(0, 0), CommitKind::InTransaction(1, 0)]);
        let offset = self.below(100) as i64;
        let committed =
            OffsetAndMetadata { metadata: "m".repeat(self.below(200)), ..self.rig.offset(offset) };
        let offsets = vec![(("t".to_owned(), self.random_partition().index), committed)];
        _ = self.rig.with(|coordinator, context| {
            coordinator.handle_commit("g", from, kind, offsets, context)
        });
    }

    fn delete(&mut self) {
        if self.one_in(2) {
            _ = self.rig.with(|coordinator, context| coordinator.handle_delete_group("g", context));
            return;
        }
        let partitions = [("t".to_owned(), self.random_partition().index)];
        _ = self.rig.with(|coordinator, context| {
            coordinator.handle_delete_offsets("g", &partitions, context)
        });
    }

    fn truncate(&mut self) {
        self.leader_epoch = self.leader_epoch.next();
        let truncation = UncleanTruncation {
            leader_epoch: self.leader_epoch,
            offset: Offset(self.below(100) as i64),
            sequence: self.rig.state.position().sequence.next(),
        };
        let partition = self.random_partition();
        self.rig.change(Change::RecordTruncation(partition, truncation));
    }

    /// Half of the failovers lose one record, so that the others contradict each other.
    fn fail_over(&mut self) {
        let lost = self.below(2 * self.rig.log.len() + 1);
        if let Some(key) = self.rig.log.keys().nth(lost).cloned() {
            self.rig.log.remove(&key);
        }
        self.rig.fail_over();
    }

    /// Returns a member id and an epoch, which are usually those of a current member.
    fn random_member(&mut self) -> (String, i32) {
        let generation = self.rig.responses.values().filter_map(|response| match response {
            DelayedResponse::Join(_, Ok(joined)) => Some(joined.generation),
            _ => None,
        });
        let generation = generation.max().unwrap_or(0);
        let mut members = self.rig.with(|coordinator, _| {
            let classic =
                coordinator.describe_classic("g").into_iter().flat_map(|group| group.members);
            let consumer =
                coordinator.describe_consumer("g").into_iter().flat_map(|group| group.members);
            let classic = classic.map(|member| (member.id, generation));
            Vec::from_iter(classic.chain(consumer.map(|member| (member.id, member.epoch))))
        });
        if members.is_empty() || self.one_in(10) {
            return (format!("-{}", self.pick(&NAMES)), self.below(4) as i32);
        }
        members.swap_remove(self.below(members.len()))
    }

    fn random_instance_id(&mut self) -> Option<&'static str> {
        self.pick(&[None, None, None, None, Some("i"), Some("j")])
    }

    fn random_partition(&mut self) -> PartitionId {
        PartitionId { topic: TopicId(1), index: self.below(PARTITION_COUNT) as i32 }
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn one_in(&mut self, count: usize) -> bool {
        self.below(count) == 0
    }

    fn below(&mut self, bound: usize) -> usize {
        self.random.random_range(0..bound)
    }
}
