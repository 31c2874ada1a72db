//! Parses properties files, both Java's and librdkafka's. librdkafka's have no escape sequences.

/// One setting. It may be a secret, so an error must never quote a value or a malformed line.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) line: usize,
    pub(crate) key: String,
    pub(crate) value: String,
}

/// Only librdkafka has these keys, and it takes their values literally.
const LITERAL_KEYS: [&str; 5] = [
    "sasl.username",
    "sasl.password",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
];

/// Returns the settings in `text`, or the number of the first malformed line.
pub(crate) fn parse(text: &str) -> Result<Vec<Entry>, usize> {
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(str::trim_start).zip(1..);
    let mut entries = Vec::new();
    while let Some((first, line)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let separator = first.find(['=', ':', ' ', '\t']).ok_or(line)?;
        let (key, rest) = first.split_at(separator);
        let rest = rest.trim_start();
        let mut value = rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start().to_owned();
        if !LITERAL_KEYS.contains(&key) {
            while continues_on_next_line(&value) {
                value.pop();
                value += lines.next().map_or("", |(next, _)| next);
            }
            value = unescape(&value).ok_or(line)?;
        }
        entries.push(Entry { line, key: key.to_owned(), value });
    }
    Ok(entries)
}

/// Returns whether `value` ends in a backslash that is not itself escaped.
fn continues_on_next_line(value: &str) -> bool {
    let backslashes = value.chars().rev().take_while(|&character| character == '\\');
    backslashes.count() % 2 == 1
}

/// Resolves Java's escape sequences. It collects UTF-16, since two of them may form a surrogate pair.
fn unescape(text: &str) -> Option<String> {
    let mut code_units = Vec::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let escaped = if character == '\\' { characters.next() } else { None };
        let character = match escaped {
            None => character,
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('f') => '\u{c}',
            Some('u') => {
                let digits = String::from_iter(characters.by_ref().take(4));
                code_units.push(u16::from_str_radix(&digits, 16).ok()?);
                continue;
            }
            Some(other) => other,
        };
        code_units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&code_units).ok()
}

/// Returns the value of one option in a JAAS entry, such as `Module required username="alice";`.
pub(crate) fn jaas_option(entry: &str, name: &str) -> Option<String> {
    let mut rest = entry;
    loop {
        let (before, after) = rest.split_once('=')?;
        let mut characters = after.trim_start().chars();
        let mut value = String::new();
        let quote = characters.clone().next().filter(|first| ['"', '\''].contains(first));
        if quote.is_some() {
            characters.next();
        }
        loop {
            match (characters.next(), quote) {
                (Some('\\'), Some(_)) => value.push(characters.next()?),
                (Some(character), Some(quote)) if character == quote => break,
                (None | Some(' ' | '\t' | ';'), None) => break,
                (character, _) => value.push(character?),
            }
        }
        if before.split_whitespace().next_back() == Some(name) {
            return Some(value);
        }
        rest = characters.as_str();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_and_librdkafka_files_are_read_as_their_clients_read_them() {
        let text = "# note\r\n\r\n  a = 1\r\nb:x\\\r\n   y\\n\\u00e9\\ud83d\\ude00\\\\\r! note\nc d=e\nsasl.password=p\\q#\\\nz=";
        let entries: Vec<_> = parse(text)
            .unwrap()
            .into_iter()
            .map(|entry| (entry.line, entry.key, entry.value))
            .collect();
        let expected = [
            (3, "a", "1"),
            (4, "b", "xy\né😀\\"),
            (7, "c", "d=e"),
            (8, "sasl.password", "p\\q#\\"),
            (9, "z", ""),
        ];
        assert_eq!(entries, expected.map(|(line, key, value)| (line, key.into(), value.into())));
        assert_eq!([parse("a=1\nhunter2"), parse("a=\\u12x")], [Err(2), Err(1)]);
    }

    #[test]
    fn a_jaas_option_may_be_quoted_or_bare() {
        let entry = r#"a.Module required password = "x username=\"y\\;" username=alice;"#;
        assert_eq!(jaas_option(entry, "password").unwrap(), r#"x username="y\;"#);
        assert_eq!(jaas_option(entry, "username").unwrap(), "alice");
        assert_eq!(
            [jaas_option(entry, "token"), jaas_option("password=\"x", "password")],
            [None, None]
        );
    }
}
