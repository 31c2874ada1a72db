//! Interprets a fuzz input as choices and edits. Editing a valid sample needs no corpus to start
//! from.

/// Edits stay this close to the start of a part, so they are seldom wasted on a long payload.
const MAX_EDIT_POSITION: usize = 1024;
const EXTREMES: [i64; 8] =
    [0, -1, 1, i64::MAX, i64::MIN, i64::MAX - 1, (i32::MAX as i64) << 32, i32::MAX as i64];

/// The unread rest of a fuzz input. It yields zeros once the input is exhausted.
pub(crate) struct Script<'a>(pub(crate) &'a [u8]);

impl Script<'_> {
    pub(crate) fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        let high = if bound > 256 { self.byte() } else { 0 };
        usize::from(u16::from_be_bytes([high, self.byte()])) % bound
    }

    /// Edits `parts` until the script ends.
    pub(crate) fn edit(&mut self, parts: &mut [&mut Vec<u8>]) {
        while !self.0.is_empty() {
            let part = self.below(parts.len());
            self.edit_once(parts[part]);
        }
    }

    fn edit_once(&mut self, bytes: &mut Vec<u8>) {
        let position = self.below(bytes.len().min(MAX_EDIT_POSITION) + 1);
        let kind = self.below(10);
        let value = self.byte();
        let count = usize::from(value % 64);
        let span = position..bytes.len().min(position + count);
        let mut put =
            |new: &[u8]| bytes[position..].iter_mut().zip(new).for_each(|(byte, new)| *byte = *new);
        let extreme = EXTREMES[count % EXTREMES.len()].to_be_bytes();
        match kind {
            0 => put(&[value]),
            1 => put(&[value % 8]),
            2 => put(&extreme),
            3 => put(&extreme[..4]),
            4 => bytes[position..].iter_mut().take(1).for_each(|byte| *byte ^= 1 << (value % 8)),
            5 => bytes.truncate(position),
            6 => _ = bytes.drain(span),
            7 => bytes.extend_from_within(span),
            _ => {
                let literal = self.0.split_off(..count.min(self.0.len())).unwrap_or_default();
                bytes.splice(
                    if kind == 8 { position..position } else { span },
                    literal.iter().copied(),
                );
            }
        }
    }
}

/// Runs a body on `count` inputs that are the same every time. The body must accept some and reject
/// some.
#[cfg(test)]
pub(crate) fn run_seeded(count: usize, max_bytes: u64, body: fn(&[u8]) -> bool) {
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    let mut random = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state >> 33
    };
    let mut accepted = 0;
    for _ in 0..count {
        let bound = [4, 256, 256][random() as usize % 3];
        let mut input = vec![random() as u8, random() as u8];
        input.extend((0..random() % max_bytes).map(|_| (random() % bound) as u8));
        let outcome = std::panic::catch_unwind(|| body(&input));
        accepted += usize::from(outcome.unwrap_or_else(|_| panic!("the input was {input:?}")));
    }
    assert!((count / 20..count - count / 20).contains(&accepted), "{accepted} of {count} accepted");
}
