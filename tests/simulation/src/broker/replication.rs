//! Both ends of a replication stream.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_log::LogError;
use millrace_replica::{
    Follow, FollowerState, FromLeader, Outgoing, ReplicationSession, StreamKind,
};

use super::Node;
use crate::coordinator::CALL_TIMEOUT;
use crate::network::{Caller, Sender, Wire};
use crate::runtime::{Queue, dice, ms, now, race, sleep, timeout};

/// The subscriptions of one stream that have something to be sent.
pub(super) type Feed = Queue<(PartitionId, ReplicationSession)>;

/// What a follower has to tell one leader on one lane.
#[derive(Default)]
pub(super) struct Link {
    subscriptions: RefCell<BTreeMap<PartitionId, ReplicationSession>>,
    outbox: Queue<Upstream>,
}

type Upstream = (PartitionId, ToLeader);
type Downstream = (PartitionId, ReplicationSession, FromLeader);
type Peer = (BrokerId, BrokerEpoch);

enum ToLeader {
    Follow(Follow),
    Ack(ReplicationSession, (Offset, FollowerState)),
    Leave(LeaderEpoch),
}

impl Link {
    pub(super) fn follow(&self, id: PartitionId, follow: Follow) {
        self.subscriptions.borrow_mut().insert(id, follow.session);
        self.outbox.push((id, ToLeader::Follow(follow)));
    }

    pub(super) fn acknowledge(
        &self,
        id: PartitionId,
        of: ReplicationSession,
        held: (Offset, FollowerState),
    ) {
        self.outbox.push((id, ToLeader::Ack(of, held)));
    }

    pub(super) fn leave(&self, id: PartitionId, known: LeaderEpoch) {
        self.subscriptions.borrow_mut().remove(&id);
        self.outbox.push((id, ToLeader::Leave(known)));
    }
}

impl Node {
    pub(super) fn link_to(self: &Rc<Self>, leader: BrokerId, lane: StreamKind) -> Rc<Link> {
        let start = || {
            let link = Rc::<Link>::default();
            self.process.spawn(self.clone().keep_connected(link.clone(), leader));
            link
        };
        self.links.borrow_mut().entry((leader, lane)).or_insert_with(start).clone()
    }

    async fn keep_connected(self: Rc<Self>, link: Rc<Link>, leader: BrokerId) {
        let ends = || Some((self.member()?.epoch, self.state.borrow().broker(leader)?.epoch));
        loop {
            link.outbox.peek(|_| ()).await;
            let both = self.changed.find(ends).await;
            let copy = async {
                self.copy(&link, (self.id, both.0), leader).await;
                sleep(dice::millis(20..500)).await;
            };
            race(copy, self.changed.until(|| ends() != Some(both))).await;
            link.outbox.take_all();
            for (id, subscription) in link.subscriptions.take() {
                let Some(hosted) = self.replica(id) else { continue };
                hosted.with(&self, |replica| replica.handle_stream_lost(subscription, now()));
            }
        }
    }

    async fn copy(self: &Rc<Self>, link: &Link, me: Peer, leader: BrokerId) {
        let (network, port) = (&self.world.network, &self.world.broker(leader).port);
        let (here, there) = (self.caller.machine, port.machine);
        let (up, down) = (Sender(Wire::new(network, here, there)), Wire::new(network, there, here));
        let wires = (up.0.clone(), down.clone());
        let accept = async move |node: Rc<Node>| {
            node.process.spawn(node.clone().serve_follower(
                me,
                wires.0.clone(),
                Sender(wires.1.clone()),
            ));
        };
        if network
            .call(Caller { may_echo: false, ..self.caller }, port, CALL_TIMEOUT, accept)
            .await
            .is_err()
        {
            return;
        }
        let send = async {
            loop {
                up.send(link.outbox.pop().await);
            }
        };
        let append = async {
            while let Some((id, subscription, message)) = down.receive().await {
                let Some(hosted) = self.replica(id) else { continue };
                hosted.with(self, |it| {
                    it.handle_leader_message(subscription, message, now(), self.wall())
                });
            }
        };
        race(race(append, send), network.severed(here, there)).await;
    }

    async fn serve_follower(
        self: Rc<Self>,
        follower: Peer,
        up: Rc<Wire<Upstream>>,
        down: Sender<Downstream>,
    ) {
        let (feed, mut accepted) = (Rc::<Feed>::default(), BTreeMap::new());
        let send =
            async { while self.take_turn(follower, feed.pop().await, &down).await.is_ok() {} };
        let severed = self
            .world
            .network
            .severed(self.caller.machine, self.world.broker(follower.0).port.machine);
        race(race(self.take_in(follower, &up, &feed, &mut accepted), send), severed).await;
        for (id, subscription) in accepted {
            let Some(hosted) = self.replica(id) else { continue };
            hosted.with(&self, |it| it.handle_session_ended(follower, subscription, now()));
        }
    }

    async fn take_in(
        self: &Rc<Self>,
        follower: Peer,
        up: &Wire<Upstream>,
        feed: &Rc<Feed>,
        accepted: &mut BTreeMap<PartitionId, ReplicationSession>,
    ) {
        let mut offers = BTreeMap::<PartitionId, Follow>::new();
        loop {
            offers.retain(|&id, follow| {
                let Some(hosted) = self.replica(id) else { return true };
                let is_accepted = hosted.with(self, |replica| {
                    let is_accepted = replica.handle_follow(follower, *follow, now());
                    hosted
                        .feeds
                        .borrow_mut()
                        .extend(is_accepted.then(|| (follower.0, feed.clone())));
                    is_accepted
                });
                accepted.extend(is_accepted.then_some((id, follow.session)));
                !is_accepted
            });
            let offer_again = async {
                if offers.is_empty() {
                    std::future::pending::<()>().await;
                }
                timeout(ms(100), self.changed.next()).await;
                None
            };
            let Some(message) = race(async { Some(up.receive().await) }, offer_again).await else {
                continue;
            };
            let Some((id, message)) = message else { return };
            match (message, self.replica(id)) {
                (ToLeader::Follow(follow), _) => _ = offers.insert(id, follow),
                (ToLeader::Ack(subscription, held), Some(hosted)) => {
                    hosted.with(self, |replica| {
                        replica.handle_ack(follower, subscription, held, now())
                    });
                }
                (ToLeader::Leave(epoch), Some(hosted)) => hosted.with(self, |replica| {
                    offers.remove(&id);
                    if let Some(subscription) = accepted.remove(&id) {
                        replica.handle_session_ended(follower, subscription, now());
                    }
                    replica.handle_peer_epoch(epoch, now());
                }),
                (_, None) => _ = offers.remove(&id),
            }
        }
    }

    async fn take_turn(
        self: &Rc<Self>,
        follower: Peer,
        (id, subscription): (PartitionId, ReplicationSession),
        down: &Sender<Downstream>,
    ) -> Result<(), LogError> {
        let Some(hosted) = self.replica(id) else { return Ok(()) };
        let planned =
            hosted.with(self, |replica| match replica.poll_send(follower, subscription)? {
                Outgoing::Records { from, below, watermarks: marks } => {
                    let max_bytes = dice::pick(&[1, 500, 50_000]);
                    Some((replica.log()?.plan_read(from, below, max_bytes, true), from, marks))
                }
                Outgoing::Final(verdict) => {
                    down.send((id, subscription, verdict));
                    None
                }
            });
        let Some((job, from, marks)) = planned else { return Ok(()) };
        let (batches, end) = match hosted.read(self, job).await {
            Ok(chunk) => (chunk.bytes, chunk.end_offset),
            Err(LogError::Stale) => (Bytes::new(), from),
            Err(error) => return if error.is_fatal() { Ok(()) } else { Err(error) },
        };
        if hosted.with(self, |replica| replica.handle_sent(follower, subscription, end)) {
            down.send((id, subscription, FromLeader::Records { watermarks: marks, batches }));
        }
        Ok(())
    }
}
