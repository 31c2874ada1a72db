//! A member of a consumer group, which commits offsets and reads them back.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use millrace_groups::{CommitKind, ConsumerHeartbeatRequest, MemberIdentity, Partitions};

use super::{Client, FIRST_OFFSET};
use crate::broker::{Failure, Node};
use crate::history::Check;
use crate::plan::{OFFSETS, TOPICS};
use crate::runtime::{dice, sleep};

const GROUP: &str = "group";

impl Client {
    pub(super) async fn take_part(self) {
        let (mut epoch, mut owned) = (0, Partitions::new());
        // A commit that got no answer may land at any time.
        let (mut acknowledged, mut in_doubt) = (None, BTreeSet::new());
        for number in 0.. {
            self.heartbeat(&mut epoch, &mut owned).await;
            self.world.history.borrow_mut().assignments.insert(self.number, owned.clone());
            if epoch > 0 && dice::percent(50) {
                match self.commit(epoch, number).await {
                    Ok(true) => acknowledged = Some(number),
                    Ok(false) => {}
                    Err(_) => _ = in_doubt.insert(Some(number)),
                }
            } else if let Ok(found) = self.fetch_offset(GROUP).await
                && found != acknowledged
                && !in_doubt.contains(&found)
            {
                let detail = format!("{acknowledged:?} was committed, and {found:?} is fetched");
                self.world.history.borrow_mut().breach(
                    Check::GroupOffsetLost,
                    Some(OFFSETS),
                    detail,
                );
            }
            sleep(dice::millis(100..1000)).await;
        }
    }

    /// It asks for a stable one (KIP-447).
    pub(crate) async fn fetch_offset(&self, group: &'static str) -> Result<Option<i64>, Failure> {
        let key = self.offset_key();
        let fetch = async move |node: Rc<Node>| {
            let fetch = node.ask_shard(OFFSETS, |it, around| {
                let all =
                    it.groups.offsets(group, None, None, around.state).expect("nobody is named");
                let is_stable = !it.groups.unstable_partitions(group).contains(&key);
                is_stable
                    .then(|| all.get(&key).map(|it| it.offset - FIRST_OFFSET))
                    .ok_or(Failure::Retry)
            });
            fetch.await?
        };
        self.ask(OFFSETS, fetch).await
    }

    async fn heartbeat(&self, epoch: &mut i32, owned: &mut Partitions) {
        let beat = ConsumerHeartbeatRequest {
            member_id: self.number.to_string(),
            member_epoch: *epoch,
            rebalance_timeout: Some(Duration::from_secs(5)),
            topics: Some([TOPICS[0].to_owned()].into()),
            owned_partitions: Some(owned.clone()),
            ..ConsumerHeartbeatRequest::default()
        };
        let send = async move |node: Rc<Node>| {
            node.ask_shard(OFFSETS, |it, around| {
                it.groups.handle_consumer_heartbeat(GROUP, beat.clone(), around)
            })
            .await
        };
        match self.ask(OFFSETS, send).await {
            Ok(Ok(beat)) => {
                (*epoch, *owned) = (beat.member_epoch, beat.assignment.unwrap_or(owned.clone()))
            }
            Ok(Err(_)) => (*epoch, *owned) = Default::default(),
            Err(_) => {}
        }
    }

    /// Whether it was taken.
    async fn commit(&self, epoch: i32, number: i64) -> Result<bool, Failure> {
        let (member, offset) = (self.number.to_string(), self.offset(number));
        let commit = async move |node: Rc<Node>| {
            let (from, how) = (
                MemberIdentity { member_id: &member, instance_id: None, epoch },
                CommitKind::Plain { can_state_epoch: true },
            );
            node.ask_shard(OFFSETS, |it, around| {
                it.groups.handle_commit(GROUP, from, how, vec![offset.clone()], around).is_ok()
            })
            .await
        };
        self.ask(OFFSETS, commit).await
    }
}
