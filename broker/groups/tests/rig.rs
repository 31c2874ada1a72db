//! A group coordinator with one group, `g`, and the log that it has written.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_groups::*;
use millrace_ids::*;
use millrace_metadata::settings::ClusterSettings;
use millrace_metadata::*;

pub(crate) const SECOND: Duration = Duration::from_secs(1);
pub(crate) const PLAIN: CommitKind = CommitKind::Plain { can_state_epoch: true };
pub(crate) const NOT_A_MEMBER: MemberIdentity<'_> =
    MemberIdentity { member_id: "", instance_id: None, epoch: -1 };

pub(crate) struct Rig {
    coordinator: GroupCoordinator<&'static str>,
    pub state: ClusterState,
    /// The last record of each key, with its timestamp, as compaction leaves them.
    pub log: BTreeMap<Vec<u8>, (Vec<u8>, Timestamp)>,
    /// The last delayed response to each waiting client.
    pub responses: BTreeMap<&'static str, DelayedResponse>,
    pub headroom: MemoryHeadroom,
    /// The wall-clock time. If it is `None`, the wall clock reads the same as the monotonic clock.
    pub time: Option<ClusterTime>,
    now: Moment,
}

impl Rig {
    /// Creates a cluster state with the topic `t`, whose id is 1.
    pub(crate) fn new(partitions: usize) -> Rig {
        let state = ClusterState::default();
        let now = Moment::default();
        let headroom = MemoryHeadroom::UNLIMITED;
        let coordinator = with_context(&state, now, None, headroom, |context| {
            GroupLoader::default().finish(context)
        });
        let mut rig = Rig {
            coordinator,
            state,
            log: BTreeMap::new(),
            responses: BTreeMap::new(),
            headroom,
            time: None,
            now,
        };
        rig.create(1, "t", partitions);
        rig
    }

    pub(crate) fn create(&mut self, id: u128, name: &str, count: usize) {
        let partitions = vec![Partition::default(); count];
        let config = Config::new();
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

    /// Gives one input to the group coordinator, and carries out its effects.
    pub(crate) fn with<T>(
        &mut self,
        input: impl FnOnce(&mut GroupCoordinator<&'static str>, GroupContext<'_>) -> T,
    ) -> T {
        let (outcome, timestamp) =
            with_context(&self.state, self.now, self.time, self.headroom, |context| {
                self.coordinator.handle_cluster_state(context);
                (input(&mut self.coordinator, context), context.latest)
            });
        while let Some(effect) = self.coordinator.poll_effect() {
            for CoordinatorRecord { key, value } in effect.records {
                match value {
                    Some(value) => self.log.insert(key, (value, timestamp)),
                    None => self.log.remove(&key),
                };
            }
            self.responses.extend(effect.responses);
        }
        outcome
    }

    /// Returns an offset of the topic `t` that is committed now.
    pub(crate) fn offset(&self, offset: i64) -> OffsetAndMetadata {
        let timestamp =
            with_context(&self.state, self.now, self.time, self.headroom, |context| context.latest);
        OffsetAndMetadata {
            topic_id: Some(TopicId(1)),
            offset,
            leader_epoch: -1,
            metadata: String::new(),
            commit_timestamp: timestamp,
            expire_timestamp: None,
        }
    }

    /// Replaces the group coordinator with one that is loaded from the log.
    pub(crate) fn fail_over(&mut self) {
        let mut loader = GroupLoader::default();
        for (key, (value, timestamp)) in &self.log {
            loader.replay(key, Some(value), *timestamp, None).unwrap();
        }
        self.coordinator =
            with_context(&self.state, self.now, self.time, self.headroom, |context| {
                loader.finish(context)
            });
    }

    pub(crate) fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        while self.coordinator.next_timer() <= end {
            self.now = self.now.max(self.coordinator.next_timer());
            self.with(GroupCoordinator::handle_timer);
        }
        self.now = end;
    }

    /// Sends JoinGroup for the client `name`. The name is also the nonce of a new member, whose id
    /// is then `-name`.
    pub(crate) fn join(&mut self, name: &'static str, change: impl FnOnce(&mut JoinRequest)) {
        let known =
            self.coordinator.describe_classic("g").into_iter().flat_map(|group| group.members);
        let metadata = b"\0\0\0\0\0\x01\0\x01t\xff\xff\xff\xff".to_vec().into();
        let mut join = JoinRequest {
            member_id: known
                .map(|member| member.id)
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
        self.with(|coordinator, context| coordinator.handle_join("g", join, name, context));
    }

    pub(crate) fn joined(&mut self, name: &str) -> Option<JoinResponse> {
        let DelayedResponse::Join(_, joined) = self.responses.remove(name)? else {
            panic!("not a join")
        };
        Some(joined.unwrap())
    }

    pub(crate) fn sync(&mut self, member: &'static str, epoch: i32) {
        let from = MemberIdentity { member_id: member, instance_id: None, epoch };
        let sync =
            SyncRequest { from, protocol_type: None, protocol: None, assignments: Vec::new() };
        self.with(|coordinator, context| coordinator.handle_sync("g", sync, member, context));
    }

    pub(crate) fn heartbeat(&mut self, member: &str, epoch: i32) -> Result<(), GroupError> {
        self.with(|coordinator, context| {
            coordinator.handle_heartbeat(
                "g",
                MemberIdentity { member_id: member, instance_id: None, epoch },
                context,
            )
        })
    }

    /// Returns the state and the members of the classic group, as in `"Stable: -a -b"`.
    pub(crate) fn classic(&self) -> String {
        let group = self.coordinator.describe_classic("g").unwrap();
        group
            .members
            .iter()
            .fold(format!("{}:", group.state), |text, member| format!("{text} {}", member.id))
    }

    pub(crate) fn consumer(&self) -> ConsumerDescription {
        self.coordinator.describe_consumer("g").unwrap()
    }
}

fn with_context<T>(
    state: &ClusterState,
    now: Moment,
    time: Option<ClusterTime>,
    headroom: MemoryHeadroom,
    action: impl FnOnce(GroupContext<'_>) -> T,
) -> T {
    let settings = &ClusterSettings::resolve(state.spec()).groups;
    let ClusterTime { earliest, latest } =
        time.unwrap_or(ClusterTime::exactly(Timestamp(now.0.as_millis() as i64)));
    action(GroupContext { now, latest, earliest, headroom, state, settings })
}

/// A well-behaved client of the consumer protocol (KIP-848).
#[derive(Clone, Debug, Default)]
pub(crate) struct ConsumerClient {
    /// The request that the client sends with each heartbeat.
    pub request: ConsumerHeartbeatRequest,
    pub owned: Partitions,
}

impl ConsumerClient {
    pub(crate) fn new(name: &str, topics: &[&str]) -> ConsumerClient {
        let request = ConsumerHeartbeatRequest {
            member_id: name.into(),
            topics: Some(topics.iter().map(|topic| topic.to_string()).collect()),
            rebalance_timeout: Some(SECOND * 60),
            ..ConsumerHeartbeatRequest::default()
        };
        ConsumerClient { request, owned: Partitions::new() }
    }

    /// Sends a heartbeat, and returns the response without acting on it.
    pub(crate) fn send(&self, rig: &mut Rig) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let request = ConsumerHeartbeatRequest {
            owned_partitions: Some(self.owned.clone()),
            ..self.request.clone()
        };
        request.check("g")?;
        rig.with(|coordinator, context| {
            coordinator.handle_consumer_heartbeat("g", request, context)
        })
    }

    /// Sends a heartbeat, and acts on the response.
    pub(crate) fn heartbeat(&mut self, rig: &mut Rig) {
        match self.send(rig) {
            Ok(response) => {
                self.request.member_epoch = response.member_epoch;
                self.owned = response.assignment.unwrap();
            }
            Err(GroupError::UnknownMemberId | GroupError::FencedMemberEpoch { .. }) => {
                self.request.member_epoch = 0;
                self.owned.clear();
            }
            Err(error) => panic!("{error}"),
        }
    }
}

/// Sends heartbeats until the group is stable. Returns how many partitions each client then owns.
pub(crate) fn stabilize(rig: &mut Rig, clients: &mut [ConsumerClient]) -> Vec<usize> {
    for _ in 0..5 {
        for client in &mut *clients {
            client.heartbeat(rig);
        }
    }
    assert_eq!(rig.consumer().state, "Stable");
    clients.iter().map(|client| client.owned.len()).collect()
}
