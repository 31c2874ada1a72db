//! The durations and errors of clients' requests, in tables that are indexed by API key and error code.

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

/// An error code is counted at its low byte, which also gives -1 a place.
const CODES: usize = 256;
/// These errors have a series from the start, because a rate misses the increase that creates a series.
const EXPECTED: [(ErrorSource, Code); 6] = [
    (ErrorSource::Produce, Code::NotEnoughReplicas),
    (ErrorSource::Produce, Code::NotEnoughReplicasAfterAppend),
    (ErrorSource::Produce, Code::RequestTimedOut),
    (ErrorSource::Produce, Code::KafkaStorageError),
    (ErrorSource::Fetch, Code::KafkaStorageError),
    (ErrorSource::OffsetCommit, Code::CoordinatorNotAvailable),
];

#[derive(Debug)]
pub(crate) struct RequestMetrics {
    durations: Vec<Histogram>,
    errors: [[AtomicU64; CODES]; 3],
    throttle_ms: [Counter; 2],
}

/// The APIs whose errors are counted. The variants' names are the values of the metric's label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ErrorSource {
    Produce,
    Fetch,
    OffsetCommit,
}

impl Default for RequestMetrics {
    fn default() -> RequestMetrics {
        let last = SUPPORTED_APIS.iter().map(|api| api.key as usize).max().unwrap_or(0);
        RequestMetrics {
            durations: (0..=last).map(|_| Histogram::default()).collect(),
            errors: [const { [const { AtomicU64::new(0) }; CODES] }; 3],
            throttle_ms: Default::default(),
        }
    }
}

impl RequestMetrics {
    pub(crate) fn record_duration(&self, api: ApiKey, duration: Duration) {
        self.durations[api as usize].observe(duration);
    }

    pub(crate) fn record_error_code(&self, api: ErrorSource, code: i16) {
        if code != 0 {
            self.errors[api as usize][usize::from(code as u8)].fetch_add(1, Relaxed);
        }
    }

    pub(crate) fn record_throttle(&self, quota_type: QuotaType, throttle_ms: i32) {
        if throttle_ms > 0 {
            self.throttle_ms[quota_type as usize].add(throttle_ms as u64);
        }
    }

    pub(crate) fn record_fetch(&self, response: &FetchResponse) {
        self.record_throttle(QuotaType::Fetch, response.throttle_time_ms);
        let partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        for code in partitions.filter_map(|partition| partition.error) {
            self.record_error_code(ErrorSource::Fetch, code.code());
        }
    }

    pub(super) fn report(&self, broker: BrokerId, page: &mut Page) {
        for api in SUPPORTED_APIS.iter().map(|api| api.key) {
            let durations = &self.durations[api as usize];
            if matches!(api, ApiKey::Produce | ApiKey::Fetch) || !durations.is_empty() {
                page.histogram(REQUEST_DURATION, [&broker, &format_args!("{api:?}")], durations);
            }
        }
        for api in [ErrorSource::Produce, ErrorSource::Fetch, ErrorSource::OffsetCommit] {
            for code in (-1..CODES as i16 - 1).filter_map(Code::try_from_code) {
                let count = self.errors[api as usize][usize::from(code.code() as u8)].load(Relaxed);
                if count > 0 || EXPECTED.contains(&(api, code)) {
                    let (api, error) = (format!("{api:?}"), kafka_name(code));
                    page.counter(REQUEST_ERRORS, [&broker, &api, &error], count as f64);
                }
            }
        }
        for (quota_type, api) in [(QuotaType::Produce, "Produce"), (QuotaType::Fetch, "Fetch")] {
            let seconds = self.throttle_ms[quota_type as usize].get() as f64 / 1000.0;
            page.counter(QUOTA_THROTTLE, [&broker, &api], seconds);
        }
    }
}

/// Returns a name such as `NOT_ENOUGH_REPLICAS`.
fn kafka_name(code: Code) -> String {
    let mut name = String::new();
    for letter in format!("{code:?}").chars() {
        name.extend((letter.is_ascii_uppercase() && !name.is_empty()).then_some('_'));
        name.push(letter.to_ascii_uppercase());
    }
    name
}
