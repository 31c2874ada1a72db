//! The client of the Kubernetes API.
//!
//! The API server stores JSON nested far deeper than `serde_json` reads. One such resource, in any
//! namespace, would make every list that holds it unreadable, and so stop all reconciling.

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use kube::client::{ClientBuilder, DynBody};
use kube::{Client, Config};
use tower::util::MapResponseLayer;

/// Half of what `serde_json` reads, and several times what any valid object needs.
const MAX_DEPTH: usize = 64;

pub(crate) async fn connect() -> kube::Result<Client> {
    let config = Config::infer().await.map_err(kube::Error::InferConfig)?;
    let pruning = MapResponseLayer::new(|response: Response<Box<DynBody>>| {
        let mut pruner = Pruner::default();
        response.map(|body| {
            body.map_frame(move |frame| frame.map_data(|piece: Bytes| pruner.prune(&piece)))
        })
    });
    Ok(ClientBuilder::try_from(config)?.with_layer(&pruning).build())
}

/// Replaces each object or array below [`MAX_DEPTH`] with `null`, in JSON that comes in pieces.
#[derive(Default)]
struct Pruner {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
}

impl Pruner {
    fn prune(&mut self, piece: &[u8]) -> Bytes {
        let mut kept = Vec::with_capacity(piece.len());
        for &byte in piece {
            let before = self.depth;
            self.step(byte);
            match (before > MAX_DEPTH, self.depth > MAX_DEPTH) {
                (false, false) => kept.push(byte),
                (false, true) => kept.extend_from_slice(b"null"),
                (true, _) => {}
            }
        }
        kept.into()
    }

    fn step(&mut self, byte: u8) {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' if self.in_string => self.is_escaped = true,
            b'"' => self.in_string = !self.in_string,
            _ if self.in_string => {}
            b'{' | b'[' => self.depth += 1,
            b'}' | b']' => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn nested(depth: usize, core: &str) -> String {
        format!("{}{core}{}", "[".repeat(depth), "]".repeat(depth))
    }

    #[test]
    fn only_what_is_too_deep_is_lost_however_it_is_cut() {
        let text = r#"{"a":"]\"[\\"}"#;
        let after = format!("\n{}", nested(MAX_DEPTH - 1, text));
        let input = nested(1000, text) + &after;
        for size in [1, 7, input.len()] {
            let mut pruner = Pruner::default();
            let output: Vec<u8> =
                input.as_bytes().chunks(size).flat_map(|piece| pruner.prune(piece)).collect();
            assert_eq!(String::from_utf8(output).unwrap(), nested(MAX_DEPTH, "null") + &after);
        }
    }
}
