//! Durations as they are written in a resource.

use std::time::Duration;

/// Parses a whole number followed by `s`, `m`, `h` or `d`.
pub(crate) fn parse_duration(text: &str) -> Option<Duration> {
    let units = [('s', 1), ('m', 60), ('h', 60 * 60), ('d', 24 * 60 * 60)];
    units.into_iter().find_map(|(unit, seconds)| {
        let count: u16 = text.strip_suffix(unit)?.parse().ok()?;
        Some(Duration::from_secs(u64::from(count) * seconds))
    })
}
