//! Clients' requests, in tables that Kafka's own numbers index.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::ApiKey;
use millrace_ids::BrokerId;
use millrace_kafka_wire::request::SUPPORTED_APIS;
use millrace_kafka_wire::response::FetchResponse;
use millrace_metadata::access::QuotaType;
use millrace_metrics::catalog::broker::{QUOTA_THROTTLE, REQUEST_DURATION, REQUEST_ERRORS};
use millrace_metrics::{Counter, Histogram, Page};

/// A code is kept at its low byte, and so -1 is too.
const CODES: usize = 256;
/// These have a series from the start, since a rate misses the rise by which a series appears.
const EXPECTED: [(Failing, Code); 6] = [
    (Failing::Produce, Code::NotEnoughReplicas),
    (Failing::Produce, Code::NotEnoughReplicasAfterAppend),
    (Failing::Produce, Code::RequestTimedOut),
    (Failing::Produce, Code::KafkaStorageError),
    (Failing::Fetch, Code::KafkaStorageError),
    (Failing::OffsetCommit, Code::CoordinatorNotAvailable),
];

#[derive(Debug)]
pub(crate) struct Requests {
    durations: Vec<Histogram>,
    errors: [[AtomicU64; CODES]; 3],
    throttle_ms: [Counter; 2],
}

/// The APIs whose errors are counted, by Kafka's names for them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failing {
    Produce,
    Fetch,
    OffsetCommit,
}

impl Default for Requests {
    fn default() -> Requests {
        let last = SUPPORTED_APIS.iter().map(|api| api.key as usize).max().unwrap_or(0);
        Requests {
            durations: (0..=last).map(|_| Histogram::default()).collect(),
            errors: [const { [const { AtomicU64::new(0) }; CODES] }; 3],
            throttle_ms: Default::default(),
        }
    }
}

impl Requests {
    pub(crate) fn note_answer(&self, api: ApiKey, took: Duration) {
        self.durations[api as usize].observe(took);
    }

    pub(crate) fn note_code(&self, api: Failing, code: i16) {
        if code != 0 {
            self.errors[api as usize][usize::from(code as u8)].fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn note_throttle(&self, flow: QuotaType, throttle_ms: i32) {
        if throttle_ms > 0 {
            self.throttle_ms[flow as usize].add(throttle_ms as u64);
        }
    }

    pub(crate) fn note_fetch(&self, response: &FetchResponse) {
        self.note_throttle(QuotaType::Fetch, response.throttle_time_ms);
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        for code in partitions.filter_map(|it| it.error) {
            self.note_code(Failing::Fetch, code.code());
        }
    }

    pub(super) fn report(&self, broker: BrokerId, page: &mut Page) {
        for api in SUPPORTED_APIS.iter().map(|api| api.key) {
            let durations = &self.durations[api as usize];
            if matches!(api, ApiKey::Produce | ApiKey::Fetch) || !durations.is_empty() {
                page.histogram(REQUEST_DURATION, [&broker, &format_args!("{api:?}")], durations);
            }
        }
        for api in [Failing::Produce, Failing::Fetch, Failing::OffsetCommit] {
            for code in (-1..CODES as i16 - 1).filter_map(Code::try_from_code) {
                let count = self.errors[api as usize][usize::from(code.code() as u8)].load(Relaxed);
                if count > 0 || EXPECTED.contains(&(api, code)) {
                    let (api, error) = (format!("{api:?}"), kafkas_name(code));
                    page.counter(REQUEST_ERRORS, [&broker, &api, &error], count as f64);
                }
            }
        }
        for (flow, api) in [(QuotaType::Produce, "Produce"), (QuotaType::Fetch, "Fetch")] {
            let seconds = self.throttle_ms[flow as usize].get() as f64 / 1000.0;
            page.counter(QUOTA_THROTTLE, [&broker, &api], seconds);
        }
    }
}

/// Such as `NOT_ENOUGH_REPLICAS`.
fn kafkas_name(code: Code) -> String {
    let mut name = String::new();
    for letter in format!("{code:?}").chars() {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_uppercase());
    }
    name
}
