//! The values that no status, Event or log may show.

use std::cmp::Reverse;

/// Hiding a shorter one wherever it occurs would garble every message, and so give it away.
const MIN_CHARACTERS: usize = 4;

/// It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Hidden {
    /// The longest first, so that one which is part of another leaves no rest of that.
    lines: Vec<String>,
}

impl Hidden {
    pub(crate) const STAND_IN: &str = "[hidden]";

    /// Each line counts by itself, since a message may quote a value trimmed, or only a line of it.
    pub(crate) fn new<'a>(values: impl IntoIterator<Item = &'a str>) -> Self {
        let lines = values.into_iter().flat_map(str::lines).map(str::trim);
        let mut lines: Vec<_> = lines.filter(|it| it.chars().count() >= MIN_CHARACTERS).collect();
        lines.sort_by_key(|&it| (Reverse(it.len()), it));
        lines.dedup();
        Self { lines: lines.into_iter().map(str::to_owned).collect() }
    }

    /// To be done before a text is cut short, which could leave half a value.
    pub(crate) fn scrub(&self, text: &str) -> String {
        self.lines.iter().fold(text.to_owned(), |text, line| text.replace(line, Self::STAND_IN))
    }

    /// A regular expression for any of them, with nothing that XML or Log4j would read as its own.
    pub(crate) fn java_pattern(&self) -> Option<String> {
        let one = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte.is_ascii_alphanumeric() => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        let escaped = self.lines.iter().map(|it| it.encode_utf16().map(one).collect::<String>());
        Some(escaped.collect::<Vec<_>>().join("|")).filter(|it| !it.is_empty())
    }
}
