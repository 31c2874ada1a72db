//! Fetch sessions (KIP-227): a request names only the partitions that have changed, and so does a response.
//!
//! A session belongs to its connection, so that no client can evict or disturb another client's session.

use std::collections::{HashMap, HashSet};

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrace_broker_runtime::memory::ELEMENT_BYTES;
use millrace_ids::{Offset, TopicId};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::FetchedPartition;
use millrace_runtime::Runtime;
use uuid::Uuid;

use crate::handlers::lookup;
use crate::memory::{Budget, Reservation};

/// No session is larger than this, whatever the budget.
const MAX_PARTITIONS: usize = 250_000;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;
/// The epoch of a request that opens a session.
const INITIAL_EPOCH: i32 = 0;
/// The epoch of a request that uses no session.
const FINAL_EPOCH: i32 = -1;

pub(super) struct FetchSession {
    id: i32,
    next_epoch: i32,
    uses_topic_ids: bool,
    /// The partitions are read in this order.
    pub(super) partitions: Vec<SessionPartition>,
    /// Without a reservation, the session ends with this request, and the client must send full requests.
    reservation: Option<Reservation>,
}

pub(super) struct SessionPartition {
    pub(super) topic: TopicRef,
    pub(super) request: FetchPartition,
    /// The high watermark and the log start offset that the client was last sent.
    reported_offsets: Option<(Offset, Offset)>,
    has_existed: bool,
}

impl FetchSession {
    /// Takes the session that the request continues out of `cached`, or creates one.
    pub(super) fn resume(
        cached: &mut Option<FetchSession>,
        budget: &Budget,
        runtime: &dyn Runtime,
        version: i16,
        request: &FetchRequest,
    ) -> Result<FetchSession, Code> {
        let epoch = request.session_epoch;
        let uses_topic_ids = version >= FIRST_VERSION_WITH_TOPIC_IDS;
        let is_incremental = !matches!(epoch, INITIAL_EPOCH | FINAL_EPOCH);
        // A full request closes the session that it names or replaces.
        let named =
            cached.take_if(|session| session.id == request.session_id || epoch == INITIAL_EPOCH);
        let mut session = match named {
            None if is_incremental => return Err(Code::FetchSessionIdNotFound),
            Some(session) if is_incremental => {
                if let Err(code) = session.check_continues(epoch, uses_topic_ids) {
                    *cached = Some(session);
                    return Err(code);
                }
                session
            }
            closed => {
                // The new session may need the memory of the closed one.
                drop(closed);
                FetchSession {
                    id: (runtime.random_u64() as i32 & i32::MAX).max(1),
                    next_epoch: INITIAL_EPOCH,
                    uses_topic_ids,
                    partitions: Vec::new(),
                    reservation: None,
                }
            }
        };
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.add(request);
        if is_incremental {
            session.forget(request);
        }
        let must_be_kept = is_incremental && !session.partitions.is_empty();
        let held = session.reservation.take();
        if must_be_kept || epoch == INITIAL_EPOCH {
            session.reserve(held.unwrap_or_else(|| budget.empty_reservation()));
        }
        // The client would take the response for an incremental one, which needs the session.
        if must_be_kept && session.reservation.is_none() {
            return Err(Code::FetchSessionIdNotFound);
        }
        Ok(session)
    }

    /// Returns `None` if the session ends with this request.
    pub(super) fn id(&self) -> Option<i32> {
        self.reservation.as_ref().map(|_| self.id)
    }

    /// Returns the partitions that the response must include. After the first request, partitions that
    /// returned records move to the end of the session, so that no partition starves.
    pub(super) fn take_changes(
        &mut self,
        fetched: Vec<FetchedPartition>,
    ) -> Vec<(TopicRef, FetchedPartition)> {
        let (mut changes, mut served) = (Vec::new(), Vec::new());
        for (mut partition, mut fetched) in
            std::mem::take(&mut self.partitions).into_iter().zip(fetched)
        {
            let has_records = !fetched.records.is_empty();
            if partition.update(&mut fetched) {
                changes.push((partition.topic.clone(), fetched));
            }
            if has_records && self.next_epoch > 1 {
                served.push(partition);
            } else {
                self.partitions.push(partition);
            }
        }
        self.partitions.append(&mut served);
        changes
    }

    fn check_continues(&self, epoch: i32, uses_topic_ids: bool) -> Result<(), Code> {
        if epoch != self.next_epoch {
            return Err(Code::InvalidFetchSessionEpoch);
        }
        if uses_topic_ids != self.uses_topic_ids {
            return Err(Code::FetchSessionTopicIdError);
        }
        Ok(())
    }

    /// Keeps `reservation` if it can cover the session without waiting.
    fn reserve(&mut self, mut reservation: Reservation) {
        let size_bytes = self.partitions.len() * ELEMENT_BYTES;
        if self.partitions.iter().all(|partition| lookup::is_retainable(&partition.topic))
            && reservation.try_grow_to(size_bytes)
        {
            reservation.resize(size_bytes);
            self.reservation = Some(reservation);
        }
    }

    fn add(&mut self, request: &FetchRequest) {
        if request.topics.is_empty() {
            return;
        }
        let mut positions: HashMap<_, _> =
            self.partitions.iter().map(SessionPartition::key).zip(0..).collect();
        for requested in &request.topics {
            let topic = lookup::detach(&self.topic_ref(&requested.topic, requested.topic_id));
            for partition in &requested.partitions {
                let request = partition.clone().with_unknown_tagged_fields(Default::default());
                let key = (topic.clone(), request.partition);
                let position = *positions.entry(key).or_insert(self.partitions.len());
                match self.partitions.get_mut(position) {
                    Some(known) => known.request = request,
                    None => self.partitions.push(SessionPartition {
                        topic: topic.clone(),
                        request,
                        reported_offsets: None,
                        has_existed: false,
                    }),
                }
            }
        }
    }

    fn forget(&mut self, request: &FetchRequest) {
        let forgotten = request.forgotten_topics_data.iter().flat_map(|forgotten| {
            let topic = self.topic_ref(&forgotten.topic, forgotten.topic_id);
            forgotten.partitions.iter().map(move |&index| (topic.clone(), index))
        });
        let forgotten: HashSet<_> = forgotten.take(MAX_PARTITIONS).collect();
        if !forgotten.is_empty() {
            self.partitions.retain(|partition| !forgotten.contains(&partition.key()));
        }
    }

    fn topic_ref(&self, name: &TopicName, id: Uuid) -> TopicRef {
        match self.uses_topic_ids {
            true => TopicRef::Id(TopicId(id.as_u128())),
            false => TopicRef::Name(name.clone()),
        }
    }
}

impl SessionPartition {
    fn key(&self) -> (TopicRef, i32) {
        (self.topic.clone(), self.request.partition)
    }

    /// Records a fetch's result, and returns whether the client must be sent it.
    fn update(&mut self, fetched: &mut FetchedPartition) -> bool {
        // A deleted topic gets the same error as in Kafka, whose sessions remember the names behind ids.
        match fetched.error {
            Some(Code::UnknownTopicId) if self.has_existed => {
                fetched.error = Some(Code::UnknownTopicOrPartition);
            }
            error => self.has_existed = error != Some(Code::UnknownTopicId),
        }
        let offsets = match fetched.error {
            None => Some((fetched.high_watermark, fetched.log_start_offset)),
            Some(_) => None,
        };
        let have_offsets_changed =
            std::mem::replace(&mut self.reported_offsets, offsets) != offsets;
        have_offsets_changed
            || !fetched.records.is_empty()
            || fetched.error.is_some()
            || fetched.preferred_read_replica.is_some()
    }
}
