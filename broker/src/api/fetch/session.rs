//! Fetch sessions (KIP-227): a client names only the partitions that have changed, and hears only of
//! those that have.
//!
//! A session belongs to its connection, so that no client can evict or disturb another's.

use std::collections::{HashMap, HashSet};

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::FetchPartition;
use kafka_protocol::messages::{FetchRequest, TopicName};
use millrace_ids::{Offset, TopicId};
use millrace_kafka_wire::request::TopicRef;
use millrace_kafka_wire::response::FetchedPartition;
use uuid::Uuid;

use crate::api::budget::{Budget, Share};
use crate::api::lookup;
use crate::memory::ELEMENT_BYTES;

/// No session is larger, whatever the budget.
const MAX_PARTITIONS: usize = 250_000;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;
const OPENING: i32 = 0;
const SESSIONLESS: i32 = -1;

pub(super) struct Session {
    id: i32,
    next_epoch: i32,
    has_ids: bool,
    /// In the order of their turns.
    pub(super) wanted: Vec<Wanted>,
    /// Without it, the session ends with this request, and the client is left to send full ones.
    share: Option<Share>,
}

pub(super) struct Wanted {
    pub(super) topic: TopicRef,
    pub(super) asked: FetchPartition,
    /// The high watermark and the log's start, as the client last heard them.
    told: Option<(Offset, Offset)>,
    has_existed: bool,
}

impl Session {
    /// Takes the session that the request goes on with out of `kept`, or makes one.
    pub(super) fn resume(
        kept: &mut Option<Session>,
        budget: &Budget,
        version: i16,
        request: &FetchRequest,
    ) -> Result<Session, Code> {
        let (epoch, has_ids) = (request.session_epoch, version >= FIRST_VERSION_WITH_TOPIC_IDS);
        let is_full = matches!(epoch, OPENING | SESSIONLESS);
        let mut session = match kept.take_if(|it| it.id == request.session_id || epoch == OPENING) {
            _ if is_full => {
                let id = (millrace_runtime::random_u64() as i32 & i32::MAX).max(1);
                Session { id, next_epoch: 0, has_ids, wanted: Vec::new(), share: None }
            }
            None => return Err(Code::FetchSessionIdNotFound),
            Some(session) if (session.next_epoch, session.has_ids) != (epoch, has_ids) => {
                let is_in_step = kept.insert(session).next_epoch == epoch;
                return Err(if is_in_step {
                    Code::FetchSessionTopicIdError
                } else {
                    Code::InvalidFetchSessionEpoch
                });
            }
            Some(session) => session,
        };
        session.next_epoch = session.next_epoch.checked_add(1).unwrap_or(1);
        session.add(request);
        if !is_full {
            session.forget(request);
        }
        let is_small = session.wanted.iter().all(|it| lookup::is_small(&it.topic));
        let held = session.share.take();
        if is_small && (epoch == OPENING || (!is_full && !session.wanted.is_empty())) {
            let size_bytes = session.wanted.len() * ELEMENT_BYTES;
            let mut share = held.unwrap_or_else(|| budget.empty_share());
            if share.try_cover(size_bytes) {
                share.resize(size_bytes);
                session.share = Some(share);
            }
        }
        // The client takes the answer for an incremental one, which needs the session.
        let is_lost = !is_full && session.share.is_none() && !session.wanted.is_empty();
        if is_lost { Err(Code::FetchSessionIdNotFound) } else { Ok(session) }
    }

    pub(super) fn id(&self) -> Option<i32> {
        self.share.as_ref().map(|_| self.id)
    }

    /// Keeps what is news to the client. After the first request, partitions that gave records go
    /// last, so that none starves.
    pub(super) fn sift(
        &mut self,
        fetched: Vec<FetchedPartition>,
    ) -> Vec<(TopicRef, FetchedPartition)> {
        let (mut news, mut served) = (Vec::new(), Vec::new());
        for (mut wanted, mut partition) in std::mem::take(&mut self.wanted).into_iter().zip(fetched)
        {
            // As in Kafka, whose sessions remember the names behind ids.
            match partition.error {
                Some(Code::UnknownTopicId) if wanted.has_existed => {
                    partition.error = Some(Code::UnknownTopicOrPartition)
                }
                error => wanted.has_existed = error != Some(Code::UnknownTopicId),
            }
            let told = partition
                .error
                .is_none()
                .then_some((partition.high_watermark, partition.log_start_offset));
            let has_records = !partition.records.is_empty();
            let has_moved = std::mem::replace(&mut wanted.told, told) != told;
            if has_records
                || has_moved
                || told.is_none()
                || partition.preferred_read_replica.is_some()
            {
                news.push((wanted.topic.clone(), partition));
            }
            if has_records && self.next_epoch > 1 { &mut served } else { &mut self.wanted }
                .push(wanted);
        }
        self.wanted.append(&mut served);
        news
    }

    fn add(&mut self, request: &FetchRequest) {
        if request.topics.is_empty() {
            return;
        }
        let mut places: HashMap<_, _> = self.wanted.iter().map(Wanted::key).zip(0..).collect();
        for asked in &request.topics {
            let topic = lookup::detach(&self.named(&asked.topic, asked.topic_id));
            for partition in &asked.partitions {
                let asked = partition.clone().with_unknown_tagged_fields(Default::default());
                let at =
                    *places.entry((topic.clone(), asked.partition)).or_insert(self.wanted.len());
                match self.wanted.get_mut(at) {
                    Some(known) => known.asked = asked,
                    None => self.wanted.push(Wanted {
                        topic: topic.clone(),
                        asked,
                        told: None,
                        has_existed: false,
                    }),
                }
            }
        }
    }

    fn forget(&mut self, request: &FetchRequest) {
        let forgotten = request.forgotten_topics_data.iter().flat_map(|it| {
            let topic = self.named(&it.topic, it.topic_id);
            it.partitions.iter().map(move |&index| (topic.clone(), index))
        });
        let forgotten: HashSet<_> = forgotten.take(MAX_PARTITIONS).collect();
        if !forgotten.is_empty() {
            self.wanted.retain(|it| !forgotten.contains(&it.key()));
        }
    }

    fn named(&self, name: &TopicName, id: Uuid) -> TopicRef {
        if self.has_ids {
            TopicRef::Id(TopicId(id.as_u128()))
        } else {
            TopicRef::Name(name.clone())
        }
    }
}

impl Wanted {
    fn key(&self) -> (TopicRef, i32) {
        (self.topic.clone(), self.asked.partition)
    }
}
