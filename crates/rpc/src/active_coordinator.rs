//! A client that finds the active coordinator among several addresses.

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

const STANDBY_MESSAGE: &str = "this coordinator is not the active one";
/// Bounds one call while coordinators keep taking over from each other.
const MAX_HINTS_PER_CALL: usize = 4;

/// Returns the status with which a standby coordinator responds. If no address serves a call, the
/// client reports a more specific UNAVAILABLE status in preference to this one.
pub fn standby_status() -> Status {
    Status::unavailable(STANDBY_MESSAGE)
}

/// Sends calls to whichever coordinator is active. Clones share their connections and what they
/// learn.
#[derive(Clone, Debug)]
pub struct ActiveCoordinatorClient(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    seeds: Vec<String>,
    runtime: Arc<dyn Runtime>,
    network: Arc<dyn Network>,
    /// The address of the active coordinator according to the cluster state.
    hint: watch::Sender<Option<SocketAddr>>,
    cache: Mutex<AddressCache>,
}

#[derive(Debug, Default)]
struct AddressCache {
    /// The address to try first: the latest hint or the last address that responded, whichever is
    /// newer.
    preferred: Option<SocketAddr>,
    channels: BTreeMap<SocketAddr, Channel>,
    /// The addresses that were unreachable when last tried. They are tried last, since each may
    /// cost a timeout.
    unreachable: BTreeSet<SocketAddr>,
}

/// Why an address did not serve a call, from the least informative reason to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum FailureKind {
    /// No coordinator listens at the address.
    NotListening,
    Standby,
    /// The call timed out, or the transport failed in another way.
    Unreachable,
    /// The coordinator responded that it cannot serve the call yet.
    NotReady,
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
            cache: Mutex::default(),
        }))
    }

    /// Sets the address of the active coordinator according to the cluster state. Calls in flight
    /// to another address are abandoned and sent to this one. Repeating the last address has no
    /// effect.
    pub fn set_preferred_address(&self, address: SocketAddr) {
        self.0.hint.send_if_modified(|hint| {
            let is_new = hint.replace(address) != Some(address);
            if is_new {
                self.0.cache.lock().preferred = Some(address);
            }
            is_new
        });
    }

    /// Tries each address once, until one responds with something other than UNAVAILABLE. **Each**
    /// attempt may take up to `timeout`. If no address does, the error is UNAVAILABLE and the
    /// caller may retry.
    ///
    /// An attempt that was abandoned may still have taken effect.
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
        let mut queue = VecDeque::from_iter(self.preferred());
        let mut has_resolved = false;
        let mut tried = Vec::new();
        let mut most_informative: Option<(FailureKind, String)> = None;
        loop {
            let next = queue.front().copied();
            if next.is_none() && has_resolved {
                break;
            }
            let attempt = next.map(|address| (address, request(self.client(address))));
            let step = async {
                match attempt {
                    Some((address, response)) => {
                        Step::Tried(address, self.0.runtime.timeout(timeout, response).await.ok())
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
                    let ordered = self.prioritize(addresses);
                    queue.extend(ordered.into_iter().filter(|address| !tried.contains(address)));
                }
                Step::Tried(address, response) => {
                    let (failure, reason) = match response {
                        Some(Err(status)) if should_try_next_address(&status) => {
                            (classify(&status), describe_status(&status))
                        }
                        None => (FailureKind::Unreachable, format!("no response in {timeout:?}")),
                        Some(response) => {
                            self.record_response(address, hints.has_changed().unwrap_or(false));
                            return response;
                        }
                    };
                    self.record_failure(address, failure);
                    queue.pop_front();
                    tried.push(address);
                    if most_informative
                        .as_ref()
                        .is_none_or(|(most_informative, _)| failure > *most_informative)
                    {
                        most_informative =
                            Some((failure, format!("coordinator {address}: {reason}")));
                    }
                }
            }
        }
        let message = match most_informative {
            Some((_, message)) => message,
            None => format!("no coordinator's address resolves: {:?}", self.0.seeds),
        };
        Err(Status::unavailable(message))
    }

    fn preferred(&self) -> Option<SocketAddr> {
        self.0.cache.lock().preferred
    }

    fn client(&self, address: SocketAddr) -> CoordinatorClient<Channel> {
        let connect = || self.0.network.dial(address, PeerRole::Coordinator, TrafficClass::Main);
        let channel = self.0.cache.lock().channels.entry(address).or_insert_with(connect).clone();
        CoordinatorClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES)
    }

    /// Moves the unreachable addresses to the end. It also forgets the addresses that no seed
    /// resolves to any more, since pods come and go.
    fn prioritize(&self, mut addresses: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let cache = &mut *self.0.cache.lock();
        cache.unreachable.retain(|address| addresses.contains(address));
        cache
            .channels
            .retain(|address, _| addresses.contains(address) || cache.preferred == Some(*address));
        addresses.sort_by_key(|address| cache.unreachable.contains(address));
        addresses
    }

    fn record_response(&self, address: SocketAddr, has_newer_hint: bool) {
        let mut cache = self.0.cache.lock();
        cache.unreachable.remove(&address);
        if !has_newer_hint {
            cache.preferred = Some(address);
            cache.channels.retain(|&other, _| other == address);
        }
    }

    fn record_failure(&self, address: SocketAddr, failure: FailureKind) {
        let mut cache = self.0.cache.lock();
        if failure == FailureKind::Unreachable {
            cache.unreachable.insert(address);
            // A new connection detects a dead machine sooner than the keepalive of this one would.
            cache.channels.remove(&address);
        } else {
            cache.unreachable.remove(&address);
        }
    }
}

enum Step<T> {
    /// An address and its response, which is `None` after a timeout.
    Tried(SocketAddr, Option<Result<T, Status>>),
    Resolved(Vec<SocketAddr>),
    Hinted(SocketAddr),
}

/// Returns whether to try another address. A status with a source comes from the transport, and one
/// without comes from the peer. UNIMPLEMENTED comes from a broker that has inherited the address.
fn should_try_next_address(status: &Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unimplemented) || status.source().is_some()
}

fn classify(status: &Status) -> FailureKind {
    match status.source() {
        Some(_) if is_connection_refused(status) => FailureKind::NotListening,
        Some(_) => FailureKind::Unreachable,
        None if status.code() == Code::Unimplemented => FailureKind::NotListening,
        None if status.message() == STANDBY_MESSAGE => FailureKind::Standby,
        None => FailureKind::NotReady,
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
