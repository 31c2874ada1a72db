//! The syntax of properties files: Java's, and librdkafka's, which has no escapes.

/// One setting. An error must never quote its value, nor a line that is no setting.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) line: usize,
    pub(crate) key: String,
    pub(crate) value: String,
}

/// librdkafka takes these as written, and Java does not have them.
const RAW_KEYS: [&str; 5] = [
    "sasl.username",
    "sasl.password",
    "ssl.ca.location",
    "ssl.certificate.location",
    "ssl.key.location",
];

/// Fails with the number of a line that is no setting.
pub(crate) fn parse(text: &str) -> Result<Vec<Entry>, usize> {
    let text = text.replace("\r\n", "\n");
    let mut lines = text.split(['\n', '\r']).map(str::trim_start).zip(1..);
    let mut entries = Vec::new();
    while let Some((first, line)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let (key, rest) = first.split_at(first.find(['=', ':', ' ', '\t']).ok_or(line)?);
        let rest = rest.trim_start();
        let mut value = rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start().to_owned();
        if !RAW_KEYS.contains(&key) {
            while value.chars().rev().take_while(|&it| it == '\\').count() % 2 == 1 {
                value.pop();
                value += lines.next().map_or("", |(next, _)| next);
            }
            value = unescape(&value).ok_or(line)?;
        }
        entries.push(Entry { line, key: key.to_owned(), value });
    }
    Ok(entries)
}

fn unescape(text: &str) -> Option<String> {
    let (mut units, mut letters) = (Vec::new(), text.chars());
    while let Some(letter) = letters.next() {
        let letter = match (letter == '\\').then(|| letters.next()).flatten() {
            None => letter,
            Some('n') => '\n',
            Some('r') => '\r',
            Some('t') => '\t',
            Some('f') => '\u{c}',
            Some('u') => {
                units.push(
                    u16::from_str_radix(&String::from_iter(letters.by_ref().take(4)), 16).ok()?,
                );
                continue;
            }
            Some(other) => other,
        };
        units.extend_from_slice(letter.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}

/// The value of one option in a JAAS entry, such as `Module required username="alice";`.
pub(crate) fn jaas_option(entry: &str, wanted: &str) -> Option<String> {
    let mut rest = entry;
    loop {
        let (before, after) = rest.split_once('=')?;
        let mut letters = after.trim_start().chars();
        let mut value = String::new();
        let quote = letters.clone().next().filter(|it| ['"', '\''].contains(it));
        if quote.is_some() {
            letters.next();
        }
        loop {
            match (letters.next(), quote) {
                (Some('\\'), Some(_)) => value.push(letters.next()?),
                (Some(letter), Some(quote)) if letter == quote => break,
                (None | Some(' ' | '\t' | ';'), None) => break,
                (letter, _) => value.push(letter?),
            }
        }
        if before.split_whitespace().next_back() == Some(wanted) {
            return Some(value);
        }
        rest = letters.as_str();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn java_and_librdkafka_files_are_read_as_their_clients_read_them() {
        let text = "# note\r\n\r\n  a = 1\r\nb:x\\\r\n   y\\n\\u00e9\\ud83d\\ude00\\\\\r! note\nc d=e\nsasl.password=p\\q#\\\nz=";
        let found: Vec<_> =
            parse(text).unwrap().into_iter().map(|it| (it.line, it.key, it.value)).collect();
        let expected = [
            (3, "a", "1"),
            (4, "b", "xy\né😀\\"),
            (7, "c", "d=e"),
            (8, "sasl.password", "p\\q#\\"),
            (9, "z", ""),
        ];
        assert_eq!(found, expected.map(|(line, key, value)| (line, key.into(), value.into())));
        assert_eq!([parse("a=1\nhunter2"), parse("a=\\u12x")], [Err(2), Err(1)]);
    }

    #[test]
    fn jaas_options() {
        let entry = r#"a.Module required password = "x username=\"y\\;" username=alice;"#;
        assert_eq!(jaas_option(entry, "password").unwrap(), r#"x username="y\;"#);
        assert_eq!(jaas_option(entry, "username").unwrap(), "alice");
        assert_eq!(
            [jaas_option(entry, "token"), jaas_option("password=\"x", "password")],
            [None, None]
        );
    }
}
