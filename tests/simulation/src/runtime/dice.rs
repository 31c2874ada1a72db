//! The run's one source of chance.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

thread_local! {
    static STATE: Cell<u64> = const { Cell::new(0) };
}

pub(super) fn seed(seed: u64) {
    STATE.set(seed);
    STATE.set(any());
}

/// wyrand. A library's next release could change what a seed replays.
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

pub(crate) fn millis(range: Range<u64>) -> Duration {
    Duration::from_micros(range.start * 1000 + any() % ((range.end - range.start) * 1000))
}
