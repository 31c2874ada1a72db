//! The checks at the end of a run: every replica must hold what the clients were told.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use millrace_ids::Offset;
use millrace_log::Log;
use millrace_metadata::proto::mirror::Phase as MirrorPhase;

use super::bucket;
use super::liveness::{RECOVERY_TIME, expect, on_each_replica, wait_until_idle};
use crate::clients::{Client, Operator, is_transactional_key, table_key, transactional_id};
use crate::cluster::{Cluster, Role};
use crate::environment::executor::timeout;
use crate::history::{Check, History, Place, TRANSACTIONAL_PRODUCERS, TransactionId};
use crate::records::{self, Entry, LogContent};
use crate::topics::{LEDGERS, Partition, TABLE, WRITTEN};
use crate::world::World;

/// Reported damage to the bucket ends the audit, since consumers and new replicas may then wait for ever.
pub(crate) async fn audit(world: &Rc<World>) -> Option<()> {
    tokio::select! {
        biased;
        outcome = check_everything(world) => outcome,
        () = bucket::wait_until_damage_is_reported(world) => None,
    }
}

async fn check_everything(world: &Rc<World>) -> Option<()> {
    wait_until_idle(world).await?;
    for partition in LEDGERS {
        check_order(&mut world.history.borrow_mut(), partition);
    }
    let committed = check_transactions(&mut world.history.borrow_mut());
    check_replicas(world, &world.main, &committed);
    for client in TRANSACTIONAL_PRODUCERS {
        check_group_offset(&Client::new(world, client), client, &world.history, &committed).await;
    }
    if world.plan.bucket.is_some() {
        check_remote_history(world).await;
        bucket::check_bucket(world).await?;
    }
    if let Some(mirror) = &world.mirror {
        expect(world, Check::Stuck, RECOVERY_TIME, || check_caught_up(world, mirror)).await?;
        check_replicas(world, mirror, &committed);
        promote(world, mirror).await;
    }
    Some(())
}

/// Reads the ledgers as a new consumer does, which includes the records that only the bucket has.
async fn check_remote_history(world: &Rc<World>) {
    let client = Client::new(world, 0);
    for partition in LEDGERS {
        let read = timeout(RECOVERY_TIME, client.read_partition(partition)).await;
        let (history, place) = (&mut *world.history.borrow_mut(), Place::Partition(partition));
        match read {
            Some(Ok(log)) => check_ledger(history, partition, &log),
            Some(Err(failure)) => {
                history.report(Check::Lost, place, format!("a new consumer got {failure:?}"))
            }
            None => history.report(Check::Stuck, place, "a new consumer does not reach the end"),
        }
    }
}

fn check_order(history: &mut History, partition: Partition) {
    let (mut seen, mut latest) = (BTreeSet::new(), BTreeMap::new());
    for (offset, entry) in history.of(partition).entries.clone() {
        let Some(id) = entry.record_id() else { continue };
        if !seen.insert(id) {
            let detail = format!("{id:?} appears again at offset {offset}");
            history.report(Check::Duplicated, Place::Partition(partition), detail);
        } else if let Some(later) = latest.insert(id.client, id).filter(|latest| *latest > id) {
            let detail = format!("{id:?} follows {later:?}, at offset {offset}");
            history.report(Check::Reordered, Place::Partition(partition), detail);
        }
    }
}

/// Returns the transactions that the `read_committed` consumers have delivered.
pub(super) fn check_transactions(history: &mut History) -> BTreeSet<TransactionId> {
    let mut delivered = BTreeSet::new();
    for partition in WRITTEN {
        let ids = history.of(partition).delivered.iter().filter_map(|(_, entry)| entry.record_id());
        delivered.extend(ids.map(|id| (partition, id)));
    }
    let mut committed = BTreeSet::new();
    for (id, transaction) in history.commits.clone() {
        // Compaction may have removed a record of the table before its consumer came to it.
        let kept = transaction.records.iter().filter(|(partition, _)| *partition != TABLE);
        let (found, missing): (Vec<_>, Vec<_>) =
            kept.copied().partition(|record| delivered.contains(record));
        if found.is_empty() && transaction.acknowledged_at.is_some() {
            let detail = format!("the committed transaction {id:?} was not delivered");
            history.report(Check::Lost, Place::Cluster, detail);
        } else if !found.is_empty() && !missing.is_empty() {
            let detail = format!("{found:?} were delivered without {missing:?}");
            history.report(Check::TornTransaction, Place::Cluster, detail);
        }
        if !found.is_empty() {
            committed.insert(id);
        }
    }
    for (_, id) in delivered {
        if TRANSACTIONAL_PRODUCERS.contains(&id.client)
            && !committed.contains(&(id.client, id.number))
        {
            let detail = format!("{id:?} was delivered without the rest of its transaction");
            history.report(Check::AbortedSeen, Place::Cluster, detail);
        }
    }
    committed
}

fn check_replicas(world: &World, cluster: &Cluster, committed: &BTreeSet<TransactionId>) {
    let history = &mut *world.history.borrow_mut();
    for partition in
        WRITTEN.into_iter().filter(|&partition| !has_stopped_copying(world, cluster, partition))
    {
        let logs =
            on_each_replica(cluster, partition, records::read_log).expect("the cluster is idle");
        for log in logs {
            let log = log.expect("the cluster is repaired");
            if partition != TABLE {
                check_ledger(history, partition, &log);
                continue;
            }
            // A mirror puts tombstones of its own into the offset gaps of a compacted topic.
            if cluster.role == Role::Main {
                log.all.iter().for_each(|&(offset, entry)| history.observe(TABLE, offset, entry));
            }
            check_table(history, &log, committed);
        }
    }
}

fn check_ledger(history: &mut History, partition: Partition, log: &LogContent) {
    let start_offset = log.start_offset;
    let known = history.of(partition);
    let requested = known.requested_start_offset;
    let acknowledged = known.acknowledged_start_offset(Duration::ZERO);
    let from = log.first_offset.max(known.dispensable_offset);
    let expected = Vec::from_iter(known.entries.range(from..).map(|(offset, _)| *offset));
    let [delivered, committed] = [&known.delivered, &log.committed].map(|entries| {
        Vec::from_iter(entries.iter().filter(|(offset, _)| *offset >= from).copied())
    });
    if start_offset > requested {
        let detail = format!("a replica starts at {start_offset}, beyond {requested}");
        history.report(Check::Lost, Place::Partition(partition), detail);
    } else if start_offset < acknowledged {
        let detail = format!("a replica starts at {start_offset}, before {acknowledged}");
        history.report(Check::DeletedReturned, Place::Partition(partition), detail);
    }
    for &(offset, entry) in &log.all {
        history.observe(partition, offset, entry);
    }
    let stored = BTreeSet::<Offset>::from_iter(log.all.iter().map(|(offset, _)| *offset));
    for offset in expected.into_iter().filter(|offset| !stored.contains(offset)) {
        history.report(Check::Lost, Place::Offset(partition, offset), "a replica lacks the record");
    }
    let mut pairs = (0..=delivered.len()).map(|nth| (delivered.get(nth), committed.get(nth)));
    if let Some((delivered, stored)) = pairs.find(|(delivered, stored)| delivered != stored) {
        let detail =
            format!("in {partition}, {delivered:?} was delivered, and a replica has {stored:?}");
        history.report(Check::TornTransaction, Place::Cluster, detail);
    }
}

pub(super) fn check_table(
    history: &mut History,
    log: &LogContent,
    committed: &BTreeSet<TransactionId>,
) {
    let mut expected = history.table.clone();
    for id in committed {
        let written =
            history.commits[id].records.iter().filter(|(partition, _)| *partition == TABLE);
        expected.extend(written.map(|&(_, id)| (table_key(id.client), Some(id))));
    }
    let mut found = BTreeMap::new();
    for &(offset, entry) in &log.committed {
        history.check_visible(TABLE, offset, entry);
        if let Entry::Record { key, value } = entry {
            found.insert(key, value);
        }
    }
    for key in BTreeSet::from_iter(expected.keys().chain(found.keys())) {
        let (expected, found) =
            (expected.get(key).copied().flatten(), found.get(key).copied().flatten());
        if expected != found {
            let check = if expected.is_none() { Check::DeletedReturned } else { Check::Lost };
            let place =
                if is_transactional_key(*key) { Place::Cluster } else { Place::Partition(TABLE) };
            history.report(
                check,
                place,
                format!("the key {key} should be {expected:?}, and is {found:?}"),
            );
        }
    }
}

pub(super) async fn check_group_offset(
    client: &Client,
    number: u8,
    history: &RefCell<History>,
    committed: &BTreeSet<TransactionId>,
) {
    let fetch = client.retry(async |client| client.fetch_offset(transactional_id(number)).await);
    let fetched = timeout(RECOVERY_TIME, fetch).await;
    let mut history = history.borrow_mut();
    let last = committed.iter().rfind(|id| id.0 == number && history.commits[id].commits_offset);
    let expected = last.map(|&(_, transaction)| i64::from(transaction));
    match fetched {
        None => {
            history.report(Check::Stuck, Place::Cluster, "a transaction's offset stays pending")
        }
        Some(fetched) if fetched != Ok(expected) => {
            let detail =
                format!("transaction {expected:?} committed its offset last, not {fetched:?}");
            history.report(Check::GroupOffsetLost, Place::Cluster, detail);
        }
        Some(_) => {}
    }
}

/// A mirror stops copying a topic if the tombstones or markers that it may have missed do not fit into the
/// source's offset gaps. A stop for any other cause is a fault.
fn has_stopped_copying(world: &World, cluster: &Cluster, partition: Partition) -> bool {
    let state = cluster.state();
    let origin =
        state.topic_by_name(partition.topic).and_then(|topic| topic.mirror_origin.as_ref());
    origin.is_some_and(|origin| origin.stop_reason.is_some())
        && (partition == TABLE
            || LEDGERS.into_iter().any(|ledger| may_lack_markers(world, cluster, ledger)))
}

/// Whether the source has deleted records after the copy's end. Such a gap has room for at least one marker.
fn may_lack_markers(world: &World, mirror: &Cluster, partition: Partition) -> bool {
    let source_starts = on_each_replica(&world.main, partition, Log::log_start_offset);
    let source_start = source_starts.unwrap_or_default().into_iter().max().unwrap_or_default();
    let is_overtaken = |log: &Log| {
        log.end_offset() < source_start && log.producers_with_open_transaction().count() > 1
    };
    on_each_replica(mirror, partition, is_overtaken).is_ok_and(|copies| copies.contains(&true))
}

fn check_caught_up(world: &World, mirror: &Cluster) -> Result<(), String> {
    let bounds = |log: &Log| (log.log_start_offset(), log.end_offset());
    for partition in
        WRITTEN.into_iter().filter(|&partition| !has_stopped_copying(world, mirror, partition))
    {
        let source = on_each_replica(&world.main, partition, bounds)?[0];
        let copies = on_each_replica(mirror, partition, bounds)?;
        // A leader may show the mirror a DeleteRecords and fail before it has replicated or acknowledged it.
        // The copy then starts later than the source, and `check_ledger` limits how much later.
        let is_caught_up = |&(start, end): &(Offset, Offset)| {
            end == source.1 && (start == source.0 || (partition != TABLE && start > source.0))
        };
        if !copies.iter().all(is_caught_up) {
            return Err(format!("{partition} spans {source:?}, and its copies span {copies:?}"));
        }
        if on_each_replica(mirror, partition, records::is_readable)?.contains(&false) {
            return Err(format!("a copy of {partition} is corrupt"));
        }
    }
    Ok(())
}

async fn promote(world: &Rc<World>, mirror: &Rc<Cluster>) {
    if WRITTEN.into_iter().any(|partition| has_stopped_copying(world, mirror, partition)) {
        return;
    }
    Operator::new(world, mirror).apply_mirror(MirrorPhase::Promoting).await;
    let is_promoted = || {
        let state = mirror.state();
        let mut origins = state.topics().filter_map(|topic| topic.mirror_origin.as_ref());
        match origins.find(|origin| !origin.is_promoted) {
            Some(origin) => Err(format!("a mirrored topic is not promoted: {origin:?}")),
            None => Ok(()),
        }
    };
    expect(world, Check::Stuck, RECOVERY_TIME, is_promoted).await;
}
