//! Requests that name one thing more than once.

use std::collections::HashMap;
use std::hash::Hash;

use kafka_protocol::ResponseError as Code;

use super::codes::Failure;

/// The first of each key, in order, and whether it came more than once.
pub(super) fn distinct<T, K: Hash + Eq>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, bool)> {
    let (mut firsts, mut places) = (Vec::<(T, bool)>::new(), HashMap::new());
    for item in items {
        let place = *places.entry(key(&item)).or_insert(firsts.len());
        match firsts.get_mut(place) {
            Some((_, is_repeated)) => *is_repeated = true,
            None => firsts.push((item, false)),
        }
    }
    firsts
}

pub(super) fn repeated() -> Failure {
    Failure::new(Code::InvalidRequest, "the request names this topic more than once")
}
