//! The records that clients write, and how a consumer reads them out of batches.

use std::collections::BTreeSet;

use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchBuilder, Records, TransactionMarker, batches};
use millrace_log::AbortedTxn;

use crate::runtime::dice;

/// Who wrote a record. No two records of a partition have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Stamp {
    pub(crate) client: u8,
    /// Of its batch, or of its transaction.
    pub(crate) number: u16,
    pub(crate) part: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Entry {
    /// Without a value, a tombstone.
    Record {
        key: u8,
        value: Option<Stamp>,
    },
    Marker(TransactionMarker),
}

pub(crate) fn add(builder: &mut BatchBuilder, at: Timestamp, key: u8, value: Option<Stamp>) {
    let value = value.map(|Stamp { client, number, part }| {
        let mut bytes = [[client, part], number.to_be_bytes()].concat();
        // Some are large enough to be torn, and to give their segment an index.
        bytes.resize(if dice::percent(2) { dice::below(20_000) + 4 } else { 4 }, 0);
        bytes
    });
    builder.record(at, Some(&[key]), value.as_deref());
}

/// The entries from `from` on. Given what is aborted, only what `read_committed` delivers.
pub(crate) fn read(
    bytes: &[u8],
    from: Offset,
    aborted: Option<&[AbortedTxn]>,
) -> Vec<(Offset, Entry)> {
    let (mut entries, mut ignored) = (Vec::new(), BTreeSet::new());
    let mut ahead = aborted.unwrap_or_default().iter().peekable();
    for (header, batch) in batches(bytes).map(|it| it.expect("a broker serves whole batches")) {
        while let Some(begun) = ahead.next_if(|it| it.first_offset <= header.last_offset()) {
            ignored.insert(begun.producer_id);
        }
        if let Some(marker) = TransactionMarker::read(&header, batch) {
            if !marker.is_commit {
                ignored.remove(&marker.producer_id);
            }
            entries
                .extend(aborted.is_none().then_some((header.base_offset, Entry::Marker(marker))));
        } else if !(header.is_transactional() && ignored.contains(&header.producer_id)) {
            let mut records = Records::stored(batch).expect("its checksum holds");
            while let Some(record) = records.next_record().expect("its checksum holds") {
                let stamp = |it: &[u8]| Stamp {
                    client: it[0],
                    part: it[1],
                    number: u16::from_be_bytes([it[2], it[3]]),
                };
                let (key, value) = (record.key.expect("all have keys")[0], record.value.map(stamp));
                entries.push((record.offset, Entry::Record { key, value }));
            }
        }
    }
    entries.retain(|(offset, _)| *offset >= from);
    entries
}
