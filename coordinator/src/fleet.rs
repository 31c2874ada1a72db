//! Everything that an active coordinator keeps going towards its brokers. Dropping it stops it all.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{
    BrokerInfo, DiskUsage, HealthReport, LogEnd, LogQuery, MetadataHistory,
};
use millrace_ids::{BrokerEpoch, BrokerId, MetadataSequence};
use millrace_metadata::{BrokerStatus, MetadataPosition};
use millrace_rpc::describe_status;
use millrace_rpc::proto::CoordinatorHeader;
use tokio::sync::{mpsc, watch};
use tokio::task::{AbortHandle, JoinSet};

use crate::brokers::{BrokerLink, envelope};
use crate::checks;
use crate::context::{Context, joined};
use crate::push::Pusher;

/// How long a reply waits for a live broker that is slow to take the change behind it.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Fleet {
    context: Arc<Context>,
    history: watch::Sender<MetadataHistory>,
    reports: mpsc::Receiver<HealthReport>,
    pushers: JoinSet<Option<BrokerInfo>>,
    copies: BTreeMap<BrokerEpoch, (AbortHandle, watch::Receiver<MetadataPosition>)>,
    queries: JoinSet<News>,
}

pub(crate) enum News {
    Report(HealthReport),
    ForeignCopy(BrokerInfo),
    Logs(LogQuery, Vec<LogEnd>),
    Usage(BrokerId, Option<DiskUsage>),
}

impl Fleet {
    pub(crate) fn start(context: &Arc<Context>, history: MetadataHistory) -> io::Result<Fleet> {
        let history = watch::Sender::new(history);
        Ok(Fleet {
            context: context.clone(),
            reports: checks::spawn(context.clone(), history.subscribe())?,
            history,
            pushers: JoinSet::new(),
            copies: BTreeMap::new(),
            queries: JoinSet::new(),
        })
    }

    pub(crate) fn publish(&mut self, history: MetadataHistory) {
        let state = history.state().clone();
        self.history.send_replace(history);
        let mut earlier = std::mem::take(&mut self.copies);
        for broker in state.brokers() {
            let pusher = earlier.remove(&broker.epoch).unwrap_or_else(|| {
                let (copy, acknowledged) = watch::channel(MetadataPosition::default());
                let (context, history) = (self.context.clone(), self.history.subscribe());
                let pusher = Pusher { context, broker: broker.clone(), history, copy };
                (self.pushers.spawn(pusher.run()), acknowledged)
            });
            self.copies.insert(broker.epoch, pusher);
        }
        earlier.values().for_each(|(pusher, _)| pusher.abort());
    }

    /// Ends when every live broker has `sequence`, or has had its moment to get it.
    pub(crate) fn settled(&self, sequence: MetadataSequence) -> impl Future<Output = ()> + use<> {
        let state = self.history.borrow().state().clone();
        let live = state.brokers().filter(|broker| broker.status == BrokerStatus::Live);
        let waits: Vec<_> = live.map(|broker| self.reached(broker.epoch, sequence)).collect();
        async {
            let _ = tokio::time::timeout(SETTLE_TIMEOUT, futures::future::join_all(waits)).await;
        }
    }

    pub(crate) fn query_logs(&mut self, query: LogQuery) {
        let (mut link, envelope) = self.link_to(query.broker);
        // After a recovery, a copy of another history may have this sequence number already.
        let pushed = self.reached(query.epoch, query.sequence);
        self.queries.spawn(async move {
            if !pushed.await {
                return News::Logs(query, Vec::new());
            }
            let logs = link.describe_logs(envelope, &query).await.unwrap_or_else(|status| {
                let (broker, cause) = (query.broker, describe_status(&status));
                tracing::info!(%broker, cause, "cannot learn where a broker's logs end");
                Vec::new()
            });
            News::Logs(query, logs)
        });
    }

    pub(crate) fn measure(&mut self, id: BrokerId) {
        let (mut link, envelope) = self.link_to(id);
        self.queries.spawn(async move { News::Usage(id, link.measure(envelope).await.ok()) });
    }

    /// Safe to cancel.
    pub(crate) async fn news(&mut self) -> News {
        loop {
            let news = tokio::select! {
                report = self.reports.recv() => {
                    Some(News::Report(report.expect("the check thread outlives its fleet")))
                }
                Some(ended) = self.pushers.join_next() => {
                    joined(ended).flatten().map(News::ForeignCopy)
                }
                Some(ended) = self.queries.join_next() => joined(ended),
            };
            if let Some(news) = news {
                return news;
            }
        }
    }

    fn link_to(&self, id: BrokerId) -> (BrokerLink, CoordinatorHeader) {
        let state = self.history.borrow().state().clone();
        let broker = state.broker(id).expect("queries come from the published state");
        (
            BrokerLink::new(&self.context, broker.peer_address),
            envelope(&state, id, broker.incarnation),
        )
    }

    /// False if the process is replaced first.
    fn reached(
        &self,
        epoch: BrokerEpoch,
        sequence: MetadataSequence,
    ) -> impl Future<Output = bool> + use<> {
        let copy = self.copies.get(&epoch).map(|(_, copy)| copy.clone());
        async move {
            let Some(mut copy) = copy else { return false };
            copy.wait_for(|copy| copy.sequence >= sequence).await.is_ok()
        }
    }
}
