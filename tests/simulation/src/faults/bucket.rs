//! The faults of object storage that last, change its objects, or turn it off for a topic.

use std::rc::Rc;
use std::time::Duration;

use millrace_backup::keys::OWNER;

use crate::checks::expect_writes;
use crate::clients::Client;
use crate::environment::bucket::BucketFailure;
use crate::environment::executor::{now, sleep, timeout};
use crate::plan::Restore;
use crate::random;
use crate::topics::{LEDGERS, TABLE};
use crate::world::World;

const REMOTE_STORAGE: &str = "remote.storage.enable";
const TOPICS: [&str; 2] = [LEDGERS[0].topic, TABLE.topic];

/// Keeps the bucket away until the clients have written without it.
pub(crate) async fn fail_bucket(world: &World) {
    let failure = random::pick(&[BucketFailure::Outage, BucketFailure::AccessDenied]);
    tracing::info!(?failure, "the bucket fails until the clients have written");
    world.bucket.fail_until(failure, None, now() + Duration::from_hours(24));
    // A few runs outlast the minute for which a directive lets a leader write.
    sleep(Duration::from_secs(if random::percent(3) { 65 } else { 3 })).await;
    expect_writes(world, "the bucket has failed").await;
    world.bucket.end_failures();
}

/// Removes an object, or flips one of its bits.
pub(super) fn damage_object(world: &World) -> Option<()> {
    let mut keys = world.bucket.keys();
    keys.retain(|key| key != OWNER);
    if keys.is_empty() {
        return None;
    }
    let key = random::pick(&keys);
    let mut bytes = world.bucket.read(&key)?.to_vec();
    let is_removed = bytes.is_empty() || random::percent(50);
    tracing::info!(key, is_removed, "an object is damaged");
    if is_removed {
        world.bucket.remove(key);
    } else {
        let index = random::below(bytes.len());
        bytes[index] ^= 1 << random::below(8);
        world.bucket.overwrite(&key, bytes.into());
    }
    world.history.borrow_mut().is_bucket_damaged = true;
    Some(())
}

pub(super) fn restore_older_manifest(world: &World) -> Option<()> {
    let manifests = world.bucket.manifests.lock();
    if manifests.is_empty() {
        return None;
    }
    let (key, bytes) = random::pick(&manifests);
    tracing::info!(key, "a manifest goes back to an older version");
    world.bucket.overwrite(&key, bytes);
    world.history.borrow_mut().is_bucket_damaged = true;
    Some(())
}

pub(super) async fn disable_tiering(world: &Rc<World>, span: Duration) -> Option<()> {
    // A backup lacks such a topic, and the checks of a restore expect every topic.
    if matches!(world.plan.restore(), Some(Restore::AfterDisaster(_) | Restore::Drill(_))) {
        return None;
    }
    let (client, topic) = (Client::new(world, 0), random::pick(&TOPICS));
    // The fault ends on time even if the cluster cannot be reached.
    let disable = client.set_topic_config(topic, REMOTE_STORAGE, false);
    timeout(span, disable).await?;
    sleep(span).await;
    timeout(span, client.reset_topic_config(topic, REMOTE_STORAGE)).await;
    Some(())
}

/// Turns tiering on again wherever a late request, or an older store, has left it off.
pub(crate) async fn enable_tiering(world: Rc<World>) {
    let client = Client::new(&world, 0);
    loop {
        for name in TOPICS {
            let state = world.main.state();
            if state
                .topic_by_name(name)
                .is_some_and(|topic| topic.config.contains_key(REMOTE_STORAGE))
            {
                client.reset_topic_config(name, REMOTE_STORAGE).await;
            }
        }
        sleep(Duration::from_secs(1)).await;
    }
}
