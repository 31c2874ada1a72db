//! The client of the Kubernetes API.
//!
//! The API server stores what we cannot read: JSON nested deeper than `serde_json` goes, and times in
//! `managedFields` later than `jiff` has. One such resource, in any namespace, would make every list
//! that holds it unreadable, and so stop all reconciling.

use std::sync::Arc;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::header::DATE;
use kube::client::{ClientBuilder, DynBody};
use kube::{Client, Config};
use tower::util::MapResponseLayer;

use crate::Error;
use crate::clock::Clocks;

/// Half of the depth that `serde_json` reads, and several times what any valid object needs.
const MAX_DEPTH: usize = 64;
/// This key can be dropped safely: an update that leaves it out does not change it.
const UNREAD: &[u8] = br#""managedFields":"#;

/// Each response also tells `clocks` the API server's time.
pub(crate) async fn connect(clocks: Arc<Clocks>) -> Result<Client, Error> {
    build(clocks).await.map_err(|error| Error::NoKubernetes(error.into()))
}

async fn build(clocks: Arc<Clocks>) -> kube::Result<Client> {
    let config = Config::infer().await.map_err(kube::Error::InferConfig)?;
    let pruning = MapResponseLayer::new(move |response: Response<Box<DynBody>>| {
        if let Some(date) = response.headers().get(DATE) {
            clocks.handle_date(date.as_bytes());
        }
        let mut pruner = Pruner::default();
        response.map(|body| {
            body.map_frame(move |frame| frame.map_data(|piece: Bytes| pruner.prune(&piece)))
        })
    });
    Ok(ClientBuilder::try_from(config)?.with_layer(&pruning).build())
}

/// Replaces each object or array below [`MAX_DEPTH`] or under the key [`UNREAD`] with `null`, in JSON
/// that comes in pieces.
#[derive(Default)]
struct Pruner {
    depth: usize,
    /// The depth of the value that is being dropped.
    dropping: Option<usize>,
    in_string: bool,
    is_escaped: bool,
    /// How many bytes of [`UNREAD`] the latest input matches.
    matched: usize,
}

impl Pruner {
    fn prune(&mut self, piece: &[u8]) -> Bytes {
        let mut kept = Vec::with_capacity(piece.len());
        for &byte in piece {
            let (before, is_unread) = (self.depth, self.matched == UNREAD.len());
            self.step(byte);
            match self.dropping {
                Some(depth) => {
                    self.dropping = Some(depth).filter(|&dropped_depth| self.depth >= dropped_depth)
                }
                None if self.depth > before && (is_unread || self.depth > MAX_DEPTH) => {
                    self.dropping = Some(self.depth);
                    kept.extend_from_slice(b"null");
                }
                None => kept.push(byte),
            }
        }
        kept.into()
    }

    fn step(&mut self, byte: u8) {
        self.matched = match UNREAD.get(self.matched) {
            Some(&next) if next == byte => self.matched + 1,
            _ => usize::from(byte == UNREAD[0]),
        };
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
    fn managed_fields_are_dropped_and_text_that_names_them_is_not() {
        let rest = r#""a":"\"managedFields\":[1]","b":["managedFields",[2]]}"#;
        let input = format!(r#"{{"managedFields":[{{"time":"]"}},[]],{rest}"#);
        let mut pruner = Pruner::default();
        let output =
            Vec::from_iter(input.as_bytes().chunks(3).flat_map(|chunk| pruner.prune(chunk)));
        assert_eq!(String::from_utf8(output).unwrap(), format!(r#"{{"managedFields":null,{rest}"#));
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
