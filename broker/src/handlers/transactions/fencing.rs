//! Tells a producer that it is fenced with an error code that its version knows.

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::ApiError;

/// Returns the error code for `result`. Older clients know only `InvalidProducerEpoch`.
pub(super) fn error_code<T>(result: &Result<T, ApiError>, knows_producer_fenced: bool) -> i16 {
    match result {
        Ok(_) => 0,
        Err(error) if error.code == Code::ProducerFenced && !knows_producer_fenced => {
            Code::InvalidProducerEpoch.code()
        }
        Err(error) => error.code.code(),
    }
}
