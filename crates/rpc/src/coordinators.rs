//! Finds the active coordinator.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::error::Error;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_runtime::{Runtime, TokioRuntime};
use parking_lot::Mutex;
use tokio::sync::watch;
use tonic::{Code, Status};

use crate::proto::coordinator_client::CoordinatorClient;
use crate::{
    Channel, MAX_MESSAGE_BYTES, Network, PeerRole, Security, TcpNetwork, TrafficClass,
    describe_status, is_connection_refused,
};

const STANDBY: &str = "this coordinator is not the active one";
/// Keeps a pass finite while coordinators keep taking over from each other.
const MAX_HINTS_PER_CALL: usize = 4;

/// What a coordinator that is not active answers. Any other reason is reported in preference to it.
pub fn standby_status() -> Status {
    Status::unavailable(STANDBY)
}

/// The way to whichever coordinator is active. Clones share connections and what they learn.
#[derive(Clone, Debug)]
pub struct ActiveCoordinatorClient(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    seeds: Vec<String>,
    runtime: Arc<dyn Runtime>,
    network: Arc<dyn Network>,
    hint: watch::Sender<Option<SocketAddr>>,
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    /// The latest hint or the last to answer, whichever came later.
    first: Option<SocketAddr>,
    channels: BTreeMap<SocketAddr, Channel>,
    /// These cost a timeout when last tried, so they go last.
    silent: BTreeSet<SocketAddr>,
}

/// Why an address was passed over, the least informative first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Miss {
    Refused,
    Standby,
    Unreachable,
    NotYet,
}

impl ActiveCoordinatorClient {
    /// Uses the machine's network and the caller's tokio runtime.
    pub fn over_tcp(seeds: Vec<String>, security: Security) -> ActiveCoordinatorClient {
        ActiveCoordinatorClient::new(seeds, TokioRuntime::current(), Arc::new(TcpNetwork(security)))
    }

    /// Each seed is a `host:port`, which is resolved again whenever the known address fails.
    pub fn new(
        seeds: Vec<String>,
        runtime: Arc<dyn Runtime>,
        network: Arc<dyn Network>,
    ) -> ActiveCoordinatorClient {
        let hint = watch::Sender::new(None);
        ActiveCoordinatorClient(Arc::new(Shared {
            seeds,
            runtime,
            network,
            hint,
            known: Mutex::default(),
        }))
    }

    /// Says where the cluster state puts the active coordinator. Calls in flight to another address
    /// are abandoned and made there. Repeating the last hint does nothing.
    pub fn set_preferred_address(&self, address: SocketAddr) {
        self.0.hint.send_if_modified(|hint| {
            let is_new = hint.replace(address) != Some(address);
            if is_new {
                self.0.known.lock().first = Some(address);
            }
            is_new
        });
    }

    /// Makes one pass over the addresses, giving **each** up to `timeout`, until one answers other
    /// than UNAVAILABLE. If none does, the error is UNAVAILABLE and the caller may retry.
    ///
    /// An attempt that was given up may still have taken effect.
    pub async fn call<T, F>(
        &self,
        timeout: Duration,
        mut request: impl FnMut(CoordinatorClient<Channel>) -> F,
    ) -> Result<T, Status>
    where
        F: Future<Output = Result<T, Status>>,
    {
        let mut hints = self.0.hint.subscribe();
        let mut hints_left = MAX_HINTS_PER_CALL;
        let mut queue = VecDeque::from_iter(self.first());
        let mut has_resolved = false;
        let mut tried = Vec::new();
        let mut best: Option<(Miss, String)> = None;
        loop {
            let next = queue.front().copied();
            if next.is_none() && has_resolved {
                break;
            }
            let attempt = next.map(|at| (at, request(self.client(at))));
            let step = async {
                match attempt {
                    Some((at, answer)) => {
                        Step::Tried(at, self.0.runtime.timeout(timeout, answer).await.ok())
                    }
                    None => Step::Resolved(self.0.network.resolve(&self.0.seeds).await),
                }
            };
            let step = tokio::select! {
                biased;
                step = step => step,
                hint = hint_other_than(&mut hints, next), if hints_left > 0 => Step::Hinted(hint),
            };
            match step {
                Step::Hinted(address) => {
                    hints_left -= 1;
                    queue.retain(|&queued| queued != address);
                    queue.push_front(address);
                }
                Step::Resolved(addresses) => {
                    has_resolved = true;
                    queue.extend(self.order(addresses).into_iter().filter(|a| !tried.contains(a)));
                }
                Step::Tried(address, answer) => {
                    let (miss, reason) = match answer {
                        Some(Err(status)) if is_miss(&status) => {
                            (miss(&status), describe_status(&status))
                        }
                        None => (Miss::Unreachable, format!("no answer in {timeout:?}")),
                        Some(answer) => {
                            self.note_answer(address, hints.has_changed().unwrap_or(false));
                            return answer;
                        }
                    };
                    self.note_miss(address, miss);
                    queue.pop_front();
                    tried.push(address);
                    if best.as_ref().is_none_or(|(best, _)| miss > *best) {
                        best = Some((miss, format!("coordinator {address}: {reason}")));
                    }
                }
            }
        }
        let unresolved = || format!("no coordinator's address resolves: {:?}", self.0.seeds);
        Err(Status::unavailable(best.map_or_else(unresolved, |(_, message)| message)))
    }

    fn first(&self) -> Option<SocketAddr> {
        self.0.known.lock().first
    }

    fn client(&self, address: SocketAddr) -> CoordinatorClient<Channel> {
        let connect = || self.0.network.dial(address, PeerRole::Coordinator, TrafficClass::Main);
        let channel = self.0.known.lock().channels.entry(address).or_insert_with(connect).clone();
        CoordinatorClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Also forgets addresses that are no longer a seed's, since pods come and go.
    fn order(&self, mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let known = &mut *self.0.known.lock();
        known.silent.retain(|address| addresses.contains(address));
        known.channels.retain(|at, _| addresses.contains(at) || known.first == Some(*at));
        addresses.sort_by_key(|address| known.silent.contains(address));
        addresses
    }

    fn note_answer(&self, address: SocketAddr, has_newer_hint: bool) {
        let mut known = self.0.known.lock();
        known.silent.remove(&address);
        if !has_newer_hint {
            known.first = Some(address);
            known.channels.retain(|&other, _| other == address);
        }
    }

    fn note_miss(&self, address: SocketAddr, miss: Miss) {
        let mut known = self.0.known.lock();
        if miss == Miss::Unreachable {
            known.silent.insert(address);
            // A new connection finds a dead machine out sooner than this one's keepalive would.
            known.channels.remove(&address);
        } else {
            known.silent.remove(&address);
        }
    }
}

enum Step<T> {
    /// `None` is silence.
    Tried(SocketAddr, Option<Result<T, Status>>),
    Resolved(Vec<SocketAddr>),
    Hinted(SocketAddr),
}

/// A status with a source is the transport's; one without is the peer's own word. UNIMPLEMENTED
/// comes from a broker that has inherited the address.
fn is_miss(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unimplemented) || status.source().is_some()
}

fn miss(status: &Status) -> Miss {
    match status.source() {
        Some(_) if is_connection_refused(status) => Miss::Refused,
        Some(_) => Miss::Unreachable,
        None if status.code() == Code::Unimplemented => Miss::Refused,
        None if status.message() == STANDBY => Miss::Standby,
        None => Miss::NotYet,
    }
}

async fn hint_other_than(
    hints: &mut watch::Receiver<Option<SocketAddr>>,
    current: Option<SocketAddr>,
) -> SocketAddr {
    loop {
        hints.changed().await.expect("the caller holds the sender");
        if let Some(hint) = hints.borrow_and_update().filter(|&hint| Some(hint) != current) {
            return hint;
        }
    }
}
