//! SaslHandshake and SaslAuthenticate on a connection that is not in a SASL exchange.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{SaslAuthenticateResponse, SaslHandshakeResponse};

pub(crate) fn unexpected_sasl_handshake() -> SaslHandshakeResponse {
    SaslHandshakeResponse::default().with_error_code(Code::IllegalSaslState.code())
}

pub(super) fn unexpected_sasl_authenticate() -> SaslAuthenticateResponse {
    SaslAuthenticateResponse::default()
        .with_error_code(Code::IllegalSaslState.code())
        .with_error_message(Some("this connection awaits no SASL message".into()))
}
