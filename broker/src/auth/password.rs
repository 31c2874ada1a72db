//! Checks passwords without revealing which users exist, and without letting strangers take the CPU.

use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::sync::Arc;

use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_metadata::ClusterState;
use millrace_runtime::Runtime;
use millrace_sasl::{PlainMessage, decoy_credential};
use tokio::sync::Semaphore;

const QUEUE_COUNT: usize = 64;

/// Anyone can ask for a PLAIN password to be hashed, so hashing gets only one thread.
///
/// Each queue sends one password at a time to that thread. Whoever floods a queue therefore delays the
/// other queues by one hash.
#[derive(Debug)]
pub(crate) struct PasswordHasher {
    runtime: Arc<dyn Runtime>,
    thread: Arc<Semaphore>,
    address_queues: [Semaphore; QUEUE_COUNT],
    user_queues: [Semaphore; QUEUE_COUNT],
    queue_hasher: RandomState,
}

/// Selects the queue in which a password waits.
pub(crate) enum HashQueue<'a> {
    /// The client has not authenticated yet.
    Address(IpAddr),
    /// The client is reauthenticating as this user.
    User(&'a str),
}

impl PasswordHasher {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> PasswordHasher {
        PasswordHasher {
            runtime,
            thread: Arc::new(Semaphore::new(1)),
            address_queues: [const { Semaphore::const_new(1) }; QUEUE_COUNT],
            user_queues: [const { Semaphore::const_new(1) }; QUEUE_COUNT],
            queue_hasher: RandomState::new(),
        }
    }

    /// Returns the first of `credentials` that the message's password matches.
    pub(crate) async fn find_match(
        &self,
        queue: HashQueue<'_>,
        message: PlainMessage,
        credentials: Vec<(ScramMechanism, ScramCredential)>,
    ) -> Option<(ScramMechanism, ScramCredential)> {
        let (queues, hash) = match queue {
            HashQueue::Address(ip) => (&self.address_queues, self.queue_hasher.hash_one(ip)),
            HashQueue::User(user) => (&self.user_queues, self.queue_hasher.hash_one(user)),
        };
        let _head_of_queue = queues[hash as usize % QUEUE_COUNT].acquire().await;
        let permit = self.thread.clone().acquire_owned().await;
        let job = move || {
            // The job continues if the client disconnects, so the job holds the permit.
            let _permit = permit;
            let mut credentials = credentials.into_iter();
            credentials.find(|(mechanism, credential)| message.matches(*mechanism, credential))
        };
        self.runtime.run_blocking(job).await
    }
}

/// Returns the user's credential or, if there is none, a decoy that no password matches.
pub(crate) fn credential_or_decoy(
    image: &ClusterState,
    user: &str,
    mechanism: ScramMechanism,
) -> ScramCredential {
    let access = image.access();
    // A cluster without a decoy key has no users to hide.
    let key = access.decoy_key().map_or(0, |key| key.0);
    // The decoy is made in either case, so that both cases take the same time.
    let decoy = decoy_credential(mechanism, key, access.credential_shapes(mechanism), user);
    let credential = access.user(user).and_then(|user| user.credentials.get(&mechanism));
    credential.cloned().unwrap_or(decoy)
}
