//! A shard with one group, `g`, and the log that it has written.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_groups::*;
use millrace_ids::*;
use millrace_metadata::settings::ClusterSettings;
use millrace_metadata::*;

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const PLAIN: CommitKind = CommitKind::Plain { can_state_epoch: true };
pub(crate) const NOBODY: MemberIdentity<'_> =
    MemberIdentity { member_id: "", instance_id: None, epoch: -1 };

pub(crate) struct Rig {
    shard: GroupCoordinator<&'static str>,
    pub state: ClusterState,
    /// The last record of each key, as compaction leaves them.
    pub log: BTreeMap<Vec<u8>, (Vec<u8>, Timestamp)>,
    pub answers: BTreeMap<&'static str, DelayedResponse>,
    pub headroom: MemoryHeadroom,
    /// The time of day, if it is not that of the monotonic clock.
    pub time: Option<ClusterTime>,
    now: Moment,
}

impl Rig {
    /// With the topic `t`, whose id is 1.
    pub(crate) fn new(partitions: usize) -> Rig {
        let (state, now) = (ClusterState::default(), Moment::default());
        let (headroom, time) = (MemoryHeadroom::UNLIMITED, None);
        let shard =
            around(&state, now, time, headroom, |around| GroupLoader::default().finish(around));
        let (log, answers) = Default::default();
        let mut rig = Rig { shard, state, log, answers, headroom, time, now };
        rig.create(1, "t", partitions);
        rig
    }

    pub(crate) fn create(&mut self, id: u128, name: &str, count: usize) {
        let (partitions, config) = (vec![Partition::default(); count], Config::new());
        self.change(Change::CreateTopic(Topic {
            id: TopicId(id),
            name: name.into(),
            config,
            owner: None,
            mirror_origin: None,
            partitions,
        }));
    }

    pub(crate) fn change(&mut self, change: Change) {
        let delta = Delta::new(self.state.position(), Term(1), Incarnation(1), vec![change]);
        self.state = self.state.apply(&delta).unwrap();
    }

    pub(crate) fn with<T>(
        &mut self,
        ask: impl FnOnce(&mut GroupCoordinator<&'static str>, GroupContext<'_>) -> T,
    ) -> T {
        let (outcome, wall) = around(&self.state, self.now, self.time, self.headroom, |it| {
            self.shard.handle_cluster_state(it);
            (ask(&mut self.shard, it), it.latest)
        });
        while let Some(effect) = self.shard.poll_effect() {
            for CoordinatorRecord { key, value } in effect.records {
                match value {
                    Some(value) => self.log.insert(key, (value, wall)),
                    None => self.log.remove(&key),
                };
            }
            self.answers.extend(effect.responses);
        }
        outcome
    }

    /// For the topic `t`, committed now.
    pub(crate) fn offset(&self, offset: i64) -> OffsetAndMetadata {
        let at = around(&self.state, self.now, self.time, self.headroom, |around| around.latest);
        let (topic, metadata) = (Some(TopicId(1)), String::new());
        OffsetAndMetadata {
            topic_id: topic,
            offset,
            leader_epoch: -1,
            metadata,
            commit_timestamp: at,
            expire_timestamp: None,
        }
    }

    /// Another broker takes over, from the log alone.
    pub(crate) fn fail_over(&mut self) {
        let mut loader = GroupLoader::default();
        self.log
            .iter()
            .for_each(|(key, (value, at))| loader.replay(key, Some(value), *at, None).unwrap());
        self.shard =
            around(&self.state, self.now, self.time, self.headroom, |around| loader.finish(around));
    }

    pub(crate) fn wait(&mut self, span: Duration) {
        let end = self.now + span;
        while self.shard.next_timer() <= end {
            self.now = self.now.max(self.shard.next_timer());
            self.with(GroupCoordinator::handle_timer);
        }
        self.now = end;
    }

    /// `name` is also the nonce of a new member, whose id is then `-name`.
    pub(crate) fn join(&mut self, name: &'static str, change: impl FnOnce(&mut JoinRequest)) {
        let known = self.shard.describe_classic("g").into_iter().flat_map(|it| it.members);
        let metadata = b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff".to_vec().into();
        let mut join = JoinRequest {
            member_id: known
                .map(|it| it.id)
                .find(|id| id.ends_with(&format!("-{name}")))
                .unwrap_or_default(),
            nonce: name.into(),
            instance_id: None,
            client: ClientInfo::default(),
            session_timeout: SECOND * 10,
            rebalance_timeout: SECOND * 60,
            protocol_type: "consumer".into(),
            protocols: vec![Protocol { name: "range".into(), metadata }],
            requires_known_member_id: false,
            can_skip_assignment: true,
        };
        change(&mut join);
        self.with(|shard, around| shard.handle_join("g", join, name, around));
    }

    pub(crate) fn joined(&mut self, name: &str) -> Option<JoinResponse> {
        let DelayedResponse::Join(_, joined) = self.answers.remove(name)? else {
            panic!("not a join")
        };
        Some(joined.unwrap())
    }

    pub(crate) fn sync(&mut self, member: &'static str, epoch: i32) {
        let from = MemberIdentity { member_id: member, instance_id: None, epoch };
        let sync =
            SyncRequest { from, protocol_type: None, protocol: None, assignments: Vec::new() };
        self.with(|shard, around| shard.handle_sync("g", sync, member, around));
    }

    pub(crate) fn heartbeat(&mut self, member: &str, epoch: i32) -> Result<(), GroupError> {
        self.with(|shard, around| {
            shard.handle_heartbeat(
                "g",
                MemberIdentity { member_id: member, instance_id: None, epoch },
                around,
            )
        })
    }

    /// As in `"Stable: -a -b"`.
    pub(crate) fn classic(&self) -> String {
        let group = self.shard.describe_classic("g").unwrap();
        group
            .members
            .iter()
            .fold(format!("{}:", group.state), |text, it| format!("{text} {}", it.id))
    }

    pub(crate) fn consumer(&self) -> ConsumerDescription {
        self.shard.describe_consumer("g").unwrap()
    }
}

fn around<T>(
    state: &ClusterState,
    now: Moment,
    time: Option<ClusterTime>,
    headroom: MemoryHeadroom,
    act: impl FnOnce(GroupContext<'_>) -> T,
) -> T {
    let settings = &ClusterSettings::resolve(state.spec()).groups;
    let ClusterTime { earliest, latest } =
        time.unwrap_or(ClusterTime::exactly(Timestamp(now.0.as_millis() as i64)));
    act(GroupContext { now, latest, earliest, headroom, state, settings })
}

/// A client of KIP-848, which does as it is told.
#[derive(Clone, Debug, Default)]
pub(crate) struct Peer {
    pub said: ConsumerHeartbeatRequest,
    pub owned: Partitions,
}

impl Peer {
    pub(crate) fn new(name: &str, topics: &[&str]) -> Peer {
        let said = ConsumerHeartbeatRequest {
            member_id: name.into(),
            topics: Some(topics.iter().map(|it| it.to_string()).collect()),
            rebalance_timeout: Some(SECOND * 60),
            ..ConsumerHeartbeatRequest::default()
        };
        Peer { said, owned: Partitions::new() }
    }

    pub(crate) fn send(&self, rig: &mut Rig) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let beat = ConsumerHeartbeatRequest {
            owned_partitions: Some(self.owned.clone()),
            ..self.said.clone()
        };
        beat.check("g")?;
        rig.with(|shard, around| shard.handle_consumer_heartbeat("g", beat, around))
    }

    pub(crate) fn beat(&mut self, rig: &mut Rig) {
        match self.send(rig) {
            Ok(beat) => {
                (self.said.member_epoch, self.owned) = (beat.member_epoch, beat.assignment.unwrap())
            }
            Err(GroupError::UnknownMemberId | GroupError::FencedMemberEpoch { .. }) => {
                (self.said.member_epoch, self.owned) = Default::default();
            }
            Err(error) => panic!("{error}"),
        }
    }
}

/// Returns how many partitions each then owns.
pub(crate) fn settle(rig: &mut Rig, peers: &mut [Peer]) -> Vec<usize> {
    (0..5).for_each(|_| peers.iter_mut().for_each(|peer| peer.beat(rig)));
    assert_eq!(rig.consumer().state, "Stable");
    peers.iter().map(|peer| peer.owned.len()).collect()
}
