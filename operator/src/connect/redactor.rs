//! Hides the values that no status, Event or log may show.

use std::cmp::Reverse;

/// Hiding a shorter value wherever it occurs would garble every message, and so reveal the value.
const MIN_CHARACTERS: usize = 4;

/// This type has no `Debug`, so that its secrets cannot reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Redactor {
    /// Sorted longest first. Otherwise a value that is part of another would leave the rest of it
    /// visible.
    lines: Vec<String>,
}

impl Redactor {
    pub(crate) const PLACEHOLDER: &str = "[hidden]";

    /// Each line is hidden by itself, since a message may quote a trimmed value, or only one of its
    /// lines.
    pub(crate) fn new<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        let lines = values.into_iter().flat_map(str::lines).map(str::trim);
        let mut lines: Vec<_> =
            lines.filter(|line| line.chars().count() >= MIN_CHARACTERS).collect();
        lines.sort_by_key(|&line| (Reverse(line.len()), line));
        lines.dedup();
        Self { lines: lines.into_iter().map(str::to_owned).collect() }
    }

    /// Redact a text before truncating it, since truncation could leave half of a value.
    pub(crate) fn redact(&self, text: &str) -> String {
        self.lines.iter().fold(text.to_owned(), |text, line| text.replace(line, Self::PLACEHOLDER))
    }

    /// A regular expression that matches any of the values. It has no character that is special to
    /// XML or Log4j.
    pub(crate) fn java_pattern(&self) -> Option<String> {
        let one = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        let escaped =
            self.lines.iter().map(|line| line.encode_utf16().map(one).collect::<String>());
        Some(escaped.collect::<Vec<_>>().join("|")).filter(|pattern| !pattern.is_empty())
    }
}
