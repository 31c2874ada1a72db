//! Requests that name one thing more than once.

use std::collections::HashMap;
use std::hash::Hash;

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::ApiError;

/// Returns the first item of each key, in the order of the request, and whether the key was repeated.
pub(crate) fn deduplicate<T, K: Hash + Eq>(items: Vec<T>, key: impl Fn(&T) -> K) -> Vec<(T, bool)> {
    let (mut firsts, mut positions) = (Vec::<(T, bool)>::new(), HashMap::new());
    for item in items {
        let position = *positions.entry(key(&item)).or_insert(firsts.len());
        match firsts.get_mut(position) {
            Some((_, is_repeated)) => *is_repeated = true,
            None => firsts.push((item, false)),
        }
    }
    firsts
}

pub(crate) fn duplicate_topic_error() -> ApiError {
    ApiError::new(Code::InvalidRequest, "the request names this topic more than once")
}
