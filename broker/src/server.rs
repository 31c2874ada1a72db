//! A broker's life, from binding its ports to its clean shutdown.

use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, OnceLock, Weak};

use millrace_ids::{BrokerEpoch, Incarnation};
use millrace_journal::Journal;
use millrace_metadata::{self as cluster, BrokerStatus, ClusterState};
use millrace_metrics::{MetricsSource, Page};
use millrace_rpc::proto::broker_health_server::BrokerHealthServer;
use millrace_rpc::proto::broker_server::BrokerServer;
use millrace_rpc::{
    ActiveCoordinatorClient, GrpcListener, MAX_MESSAGE_BYTES, Watchdog, bind_tcp, probe,
    replication,
};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::capacity::{Descriptors, Room, measure_room};
use crate::certificate_expiry::{self, CertificateExpiry};
use crate::clock::{self, BrokerClock};
use crate::control::{self, Contact, HealthService, PeerService, StateCopy};
use crate::disk::{DiskPool, unblock};
use crate::memory::{MemoryBudgets, MemoryPools};
use crate::metrics::{self, Metrics};
use crate::node::Node;
use crate::replication::serve_follower;
use crate::tail::TailCache;
use crate::volume::Volume;
use crate::{
    Error, Options, api, checkpoints, compaction, disk_health, hanging_transactions, hosting,
    listener, mirror, repair, shards, timers,
};

/// A broker that holds its ports and its data folder, and has not yet joined its cluster.
#[derive(Debug)]
pub struct Broker {
    options: Options,
    clients: Vec<(listener::Listener, TcpListener)>,
    peers: GrpcListener,
    probes: Option<TcpListener>,
    volume: Volume,
    journal: Journal,
    state: ClusterState,
    ready: watch::Sender<bool>,
    running: Arc<OnceLock<Weak<Node>>>,
}

impl Broker {
    /// Blocks. A port of 0 picks a free one.
    pub fn open(options: Options) -> Result<Broker, Error> {
        let clients = options.listeners.iter().cloned().map(listener::Listener::open);
        let clients = clients.collect::<Result<_, _>>()?;
        let peers = GrpcListener::bind(options.peer_listen)?;
        let probes = options.metrics_listen.map(bind_tcp).transpose()?;
        let (volume, journal, state) = Volume::open(&options.data_dir, options.id)?;
        let (ready, running) = (watch::Sender::new(false), Arc::default());
        Ok(Broker { options, clients, peers, probes, volume, journal, state, ready, running })
    }

    /// Of the first listener.
    pub fn client_address(&self) -> SocketAddr {
        self.clients[0].0.bound
    }

    /// Turns true, and stays so, once the broker is in sync on each of its partitions that has a
    /// leader, apart from those that are being moved to it.
    pub fn readiness(&self) -> watch::Receiver<bool> {
        self.ready.subscribe()
    }

    /// Its page is empty unless the broker runs.
    pub fn metrics(&self) -> MetricsSource {
        let (running, ready) = (self.running.clone(), self.readiness());
        millrace_metrics::source(move || {
            let (node, is_ready) = (running.get().and_then(Weak::upgrade), *ready.borrow());
            async move {
                match node {
                    Some(node) => metrics::gather(&node, is_ready).await,
                    None => Page::default(),
                }
            }
        })
    }

    /// Serves until `stop`, then hands its leaderships over and syncs.
    pub async fn run(self, stop: CancellationToken) -> Result<(), Error> {
        let page = self.metrics();
        let Broker { options, clients, peers, probes, volume, journal, .. } = self;
        let Options {
            id,
            coordinators,
            rack,
            security,
            mirror_credentials,
            memory_limit_bytes,
            ..
        } = options;
        let registration = cluster::BrokerRegistration {
            id,
            epoch: BrokerEpoch(0),
            incarnation: Incarnation(millrace_runtime::random_u64()),
            volume: volume.id,
            listeners: clients.iter().map(|(listener, _)| listener.registration()).collect(),
            peer_address: peers.local_addr(),
            rack,
            status: BrokerStatus::Live,
            max_format_level: cluster::FormatLevel::NEWEST,
        };
        let clean = volume.read_clean_shutdown();
        let clean_epoch = clean.as_ref().map(|marker| marker.epoch);
        let coordinators = ActiveCoordinatorClient::over_tcp(coordinators, security.clone());
        let memory = MemoryBudgets::within(memory_limit_bytes);
        let mut descriptors = Descriptors::available();
        descriptors.connections = descriptors.connections.min(memory.max_connections());
        let is_empty = self.state.id().is_none() && !volume.has_lost_copy;
        let node = Arc::new(Node {
            id,
            incarnation: registration.incarnation,
            clock: BrokerClock::open(volume.path(), is_empty),
            certificates: CertificateExpiry::new(clients.iter().map(|(listener, _)| listener)),
            memory,
            pools: MemoryPools::new(&memory, volume.path()),
            security,
            coordinators,
            volume,
            disk: DiskPool::new(descriptors.log_files)
                .with_concurrent_reads(memory.concurrent_reads()),
            room: Room::unmeasured(),
            state: watch::Sender::new(Arc::new(self.state)),
            replicas: Default::default(),
            shards: Default::default(),
            peers: Default::default(),
            mirrors: Default::default(),
            links: Default::default(),
            repairs: Default::default(),
            throttles: Default::default(),
            hang_up: Default::default(),
            tails: TailCache::new(memory.tail_cache_bytes),
            timers: Default::default(),
            contact: Contact::default(),
            reports: Default::default(),
            producer_ids: Default::default(),
            metrics: Metrics::new(clients.iter().map(|it| &it.0), descriptors.connections),
            runtime: Handle::current(),
            halt: CancellationToken::new(),
            failure: Default::default(),
        });
        _ = self.running.set(Arc::downgrade(&node));
        let _halt_if_dropped = node.halt.clone().drop_guard();
        let copy = StateCopy::new(node.clone(), journal, clean);

        let serving_peers = tokio::spawn(serve_peers(node.clone(), copy.clone(), peers));
        api::accept_clients(&node, clients, descriptors.connections);
        node.spawn(measure_room(node.clone()));
        node.spawn(control::keep_registered(node.clone(), registration, clean_epoch));
        node.spawn(control::watch_contact(node.clone()));
        node.spawn(clock::keep_saved(node.clone()));
        node.spawn(certificate_expiry::keep_current(node.clone()));
        node.spawn(control::confirm_purges(node.clone()));
        node.spawn(disk_health::watch(node.clone()));
        node.spawn(repair::run(node.clone()));
        node.spawn(control::send_proposals(node.clone()));
        node.spawn(control::send_failures(node.clone()));
        node.spawn(timers::fire_timers(node.clone()));
        node.spawn(timers::apply_retention(node.clone()));
        node.spawn(checkpoints::bound_recovery(node.clone()));
        node.spawn(compaction::compact(node.clone()));
        node.spawn(shards::take_over(node.clone()));
        node.spawn(hanging_transactions::run(node.clone()));
        node.spawn(mirror::supervise(node.clone(), mirror_credentials));
        let probing = CancellationToken::new();
        let _probes_outlast_the_sync = probing.clone().drop_guard();
        if let Some(probes) = probes {
            let ready = self.ready.subscribe();
            let reason = || "not yet registered and in sync".to_owned();
            let is_ready = move || ready.borrow().then_some(()).ok_or_else(reason);
            let watchdog = Watchdog::default();
            node.spawn(watch_progress(node.clone(), watchdog.clone()));
            tokio::spawn(probe::serve(probes, is_ready, watchdog, page, probing));
        }
        node.spawn(announce_readiness(node.clone(), self.ready));

        let serve = async {
            stop.cancelled().await;
            control::hand_over(&node).await;
        };
        node.halt.run_until_cancelled(serve).await;
        node.halt.cancel();
        _ = serving_peers.await;
        copy.close().await;
        if let Some(error) = node.failure.lock().take() {
            return Err(error);
        }
        match node.member(&node.state()) {
            Some(me) => hosting::end(&node, BrokerEpoch(me.epoch)).await,
            None => Ok(()),
        }
    }
}

async fn serve_peers(node: Arc<Node>, copy: StateCopy, peers: GrpcListener) {
    let main = BrokerServer::new(PeerService { node: node.clone(), copy })
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    let leader = node.clone();
    let main = replication::serve(move |stream| serve_follower(leader.clone(), stream), main);
    let checks = BrokerHealthServer::new(HealthService(node.clone()))
        .max_decoding_message_size(MAX_MESSAGE_BYTES);
    if let Err(cause) = peers.serve(node.security.clone(), main, checks, node.halt.clone()).await {
        node.fail(Error::io("serve peers")(cause));
    }
}

/// A broker is stuck if its disk makes no progress, or if a replica's lock is never released.
async fn watch_progress(node: Arc<Node>, watchdog: Watchdog) {
    let makes_progress = || {
        let node = node.clone();
        unblock(move || {
            node.all_replicas().iter().for_each(|replica| replica.await_unlocked());
            !node.disk.is_stuck(node.clock.now())
        })
    };
    watchdog.watch(makes_progress).await;
}

async fn announce_readiness(node: Arc<Node>, ready: watch::Sender<bool>) {
    let is_in_sync = |state: &ClusterState| {
        let mut partitions = state.topics().flat_map(|topic| &topic.partitions);
        partitions.all(|it| {
            it.leader.is_none() || it.out_of_sync_replicas().all(|broker| broker != node.id)
        })
    };
    node.await_state(|state| node.member(state).is_some() && is_in_sync(state)).await;
    let memory_limit_mib = node.memory.limit_bytes >> 20;
    tracing::info!(broker = %node.id, memory_limit_mib, "in sync and ready");
    ready.send_replace(true);
}
