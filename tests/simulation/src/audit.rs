//! The checks at the end of a run: that the cluster, once it has healed, holds what the clients were told.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use millrace_ids::{Offset, PartitionId};
use millrace_log::Log;

use crate::clients::{Client, TRANSACTORS, name_of};
use crate::healing::{HEALING_TIME, await_rest};
use crate::history::{Check, History};
use crate::plan::{LEDGERS, TABLE, WRITTEN, label};
use crate::records::{self, Entry, Stamp};
use crate::runtime::timeout;
use crate::world::World;

/// One replica's records, as each kind of consumer would get them.
struct Copy {
    floor: Offset,
    all: Vec<(Offset, Entry)>,
    committed: Vec<(Offset, Entry)>,
}

pub(crate) async fn conclude(world: &Rc<World>) {
    if let Err((check, obstacle)) = await_rest(world).await {
        return world.history.borrow_mut().breach(check, None, obstacle);
    }
    let state = world.store.state();
    let committed = {
        let history = &mut *world.history.borrow_mut();
        LEDGERS.into_iter().for_each(|id| check_order(history, id));
        let committed = check_transactions(history);
        for id in WRITTEN {
            for broker in state.partition(id).expect("it is whole").brokers() {
                let (_, node) = world.broker(broker).port.server().expect("it is whole");
                // A copy with rot would fail as soon as it was read, and be replaced.
                match node.with_log(id, read_copy).flatten() {
                    Some(copy) if id == TABLE => check_table(history, &copy, &committed),
                    Some(copy) => check_ledger(history, id, &copy),
                    None => {}
                }
            }
        }
        committed
    };
    for client in TRANSACTORS {
        check_offset(world, client, &committed).await;
    }
}

fn read_copy(log: &Log) -> Option<Copy> {
    let (floor, end) = (log.log_start_offset(), log.end_offset());
    let (mut copy, mut from) = (Copy { floor, all: Vec::new(), committed: Vec::new() }, floor);
    while from < end {
        let chunk = log.plan_read(from, end, usize::MAX, true).run().ok()?;
        assert!(chunk.end_offset > from, "a log has no batch from {from} to its end at {end}");
        copy.all.extend(records::read(&chunk.bytes, from, None));
        copy.committed.extend(records::read(
            &chunk.bytes,
            from,
            Some(&log.aborted_between(from, chunk.end_offset).expect("nothing spills here")),
        ));
        from = chunk.end_offset;
    }
    let stable = log.last_stable_offset(end);
    copy.committed.retain(|(offset, _)| *offset < stable);
    Some(copy)
}

fn stamps(entries: impl IntoIterator<Item = Entry>) -> impl Iterator<Item = Stamp> {
    entries.into_iter().filter_map(|entry| match entry {
        Entry::Record { value, .. } => value,
        Entry::Marker(_) => None,
    })
}

fn check_order(history: &mut History, id: PartitionId) {
    let (mut seen, mut last) = (BTreeSet::new(), BTreeMap::new());
    for stamp in Vec::from_iter(stamps(history.told(id).entries.values().copied())) {
        if !seen.insert(stamp) {
            history.breach(Check::Duplicated, Some(id), format!("{stamp:?}"));
        } else if let Some(later) = last.insert(stamp.client, stamp).filter(|last| *last > stamp) {
            history.breach(Check::Reordered, Some(id), format!("{stamp:?} follows {later:?}"));
        }
    }
}

/// Returns the transactions that were delivered, by client and number.
fn check_transactions(history: &mut History) -> BTreeSet<(u8, u16)> {
    let mut delivered = BTreeSet::new();
    for id in LEDGERS {
        delivered.extend(
            stamps(history.told(id).delivered.iter().map(|it| it.1)).map(|stamp| (id, stamp)),
        );
    }
    let mut committed = BTreeSet::new();
    for (name, transaction) in history.commits.clone() {
        let kept = transaction.records.iter().filter(|(id, _)| *id != TABLE);
        let (found, missing): (Vec<_>, Vec<_>) =
            kept.copied().partition(|it| delivered.contains(it));
        if found.is_empty() && transaction.is_acknowledged {
            history.breach(
                Check::Lost,
                None,
                format!("the committed transaction {name:?} was not delivered"),
            );
        } else if !found.is_empty() && !missing.is_empty() {
            history.breach(
                Check::HalfTransaction,
                None,
                format!("{found:?} were delivered without {missing:?}"),
            );
        }
        committed.extend((!found.is_empty()).then_some(name));
    }
    for stamp in Vec::from_iter(stamps(history.told(TABLE).delivered.iter().map(|it| it.1))) {
        if TRANSACTORS.contains(&stamp.client) && !committed.contains(&(stamp.client, stamp.number))
        {
            history.breach(
                Check::AbortedSeen,
                None,
                format!("{stamp:?} was delivered from the table alone"),
            );
        }
    }
    committed
}

fn check_ledger(history: &mut History, id: PartitionId, copy: &Copy) {
    let told = history.told(id);
    let entries =
        Vec::from_iter(told.entries.range(copy.floor..).map(|(offset, entry)| (*offset, *entry)));
    let delivered = Vec::from_iter(told.delivered.iter().copied().filter(|it| it.0 >= copy.floor));
    let (asked, acknowledged, floor) =
        (told.deletion_asked, told.deletion_acknowledged, copy.floor);
    if floor > asked {
        history.breach(
            Check::Lost,
            Some(id),
            format!("a replica starts at {floor}, beyond {asked}"),
        );
    } else if floor < acknowledged {
        history.breach(
            Check::DeletedReturned,
            Some(id),
            format!("a replica starts at {floor}, before {acknowledged}"),
        );
    }
    copy.all.iter().for_each(|&(offset, entry)| history.note(id, offset, entry));
    if let Some(missing) =
        entries.iter().find(|it| copy.all.binary_search_by_key(&it.0, |it| it.0).is_err())
    {
        history.breach(Check::Lost, Some(id), format!("a replica lacks {missing:?}"));
    } else if let Some(it) = (0..=delivered.len())
        .map(|n| (delivered.get(n), copy.committed.get(n)))
        .find(|(a, b)| a != b)
    {
        history.breach(
            Check::HalfTransaction,
            None,
            format!("in {}, the reader and a replica differ: {it:?}", label(id)),
        );
    }
}

fn check_table(history: &mut History, copy: &Copy, committed: &BTreeSet<(u8, u16)>) {
    let (mut expected, mut found) = (history.table.clone(), BTreeMap::new());
    for name in committed {
        let written = history.commits[name].records.iter().filter(|(id, _)| *id == TABLE);
        expected.extend(written.map(|(_, stamp)| (stamp.client + 100, Some(*stamp))));
    }
    copy.all.iter().for_each(|&(offset, entry)| history.note(TABLE, offset, entry));
    for &(offset, entry) in &copy.committed {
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
            let place = (*key < 100).then_some(TABLE);
            history.breach(
                check,
                place,
                format!("the key {key} should be {expected:?}, and is {found:?}"),
            );
        }
    }
}

async fn check_offset(world: &Rc<World>, number: u8, committed: &BTreeSet<(u8, u16)>) {
    let client = Client::new(world, number);
    let fetch = async {
        loop {
            if let Ok(found) = client.fetch_offset(name_of(number)).await {
                return found;
            }
        }
    };
    let found = timeout(HEALING_TIME, fetch).await;
    let mut history = world.history.borrow_mut();
    let last = committed.iter().rfind(|it| it.0 == number && history.commits[it].has_offset);
    let expected = last.map(|&(_, number)| i64::from(number));
    match found {
        None => history.breach(Check::Stuck, None, "a transaction's offset stays pending"),
        Some(found) if found != expected => {
            history.breach(
                Check::GroupOffsetLost,
                None,
                format!("transaction {expected:?} committed last, not {found:?}"),
            );
        }
        Some(_) => {}
    }
}
