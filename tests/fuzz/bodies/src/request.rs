//! Fuzzes request frames: the length check, the decoders behind it, and Produce.

use millrace_kafka_wire::request::{SUPPORTED_APIS, decode};

use crate::script::Script;

/// The first two bytes choose an API and a version. Returns whether the frame is a valid request.
pub fn run(input: &[u8]) -> bool {
    let mut script = Script(input);
    let mut frame = Vec::new();
    if let Some(api) = SUPPORTED_APIS.get(script.below(SUPPORTED_APIS.len() + 1)) {
        let versions = (api.max_version - api.min_version + 1) as usize;
        frame.extend((api.key as i16).to_be_bytes());
        frame.extend((api.min_version + script.below(versions) as i16).to_be_bytes());
        frame.extend(b"\0\0\0\x07\0\x02me");
    }
    frame.extend(script.0);

    // Zeros complete most requests, and every length is checked against more bytes than before.
    let padded = decode([&frame[..], &[0; 64]].concat()[..].into());
    if let Ok(decoded) = decode(frame[..].into()) {
        assert_eq!(padded, Ok(decoded), "bytes after a request changed it");
    }
    padded.is_ok()
}

#[test]
fn seeded() {
    crate::script::run_seeded(20_000, 80, run);
}
