//! The only source of randomness in a run.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

thread_local! {
    static STATE: Cell<u64> = const { Cell::new(0) };
}

pub(crate) fn seed(seed: u64) {
    STATE.set(seed);
    STATE.set(any());
}

/// This is wyrand. It is written out because a library's next release could change what a seed replays.
pub(crate) fn any() -> u64 {
    let state = STATE.get().wrapping_add(0xa076_1d64_78bd_642f);
    STATE.set(state);
    let product = u128::from(state) * u128::from(state ^ 0xe703_7ed1_a0b4_28db);
    (product >> 64) as u64 ^ product as u64
}

pub(crate) fn below(bound: usize) -> usize {
    (any() % bound as u64) as usize
}

pub(crate) fn percent(chance: usize) -> bool {
    below(100) < chance
}

pub(crate) fn pick<T: Clone>(choices: &[T]) -> T {
    choices[below(choices.len())].clone()
}

/// Returns `count` different numbers below `bound`, in random order.
pub(crate) fn distinct(count: usize, bound: usize) -> Vec<usize> {
    let mut remaining = Vec::from_iter(0..bound);
    (0..count).map(|_| remaining.swap_remove(below(remaining.len()))).collect()
}

pub(crate) fn micros(range: Range<u64>) -> Duration {
    Duration::from_micros(range.start + any() % (range.end - range.start))
}

pub(crate) fn millis(range: Range<u64>) -> Duration {
    micros(range.start * 1000..range.end * 1000)
}
