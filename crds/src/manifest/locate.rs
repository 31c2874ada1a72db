//! Finds a field's line. The parsers tell places only in their errors, so this parses again, and
//! fails on purpose at the field.

use std::fmt;

use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// Holds a text that starts with a path, such as `.spec.acls[0]` or `.spec.config["a.b"]`. It fails
/// as far along that path as the document goes.
pub(super) struct Seek<'a>(pub(super) &'a str);

impl<'de> DeserializeSeed<'de> for Seek<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Seek<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map or a list")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some(rest) = map.next_key_seed(Key(self.0))? {
            match rest {
                Some(rest) => map.next_value_seed(Seek(rest))?,
                None => drop(map.next_value::<IgnoredAny>()?),
            }
        }
        Err(A::Error::custom("here"))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let step = self.0.strip_prefix('[').and_then(|it| it.split_once(']'));
        if let Some((Ok(index), rest)) = step.map(|(index, rest)| (index.parse::<usize>(), rest)) {
            (0..index).try_for_each(|_| list.next_element::<IgnoredAny>().map(drop))?;
            list.next_element_seed(Seek(rest))?;
        }
        Err(A::Error::custom("here"))
    }
}

/// Gives the rest of the path if it goes on through this key, and fails if it ends here.
struct Key<'a>(&'a str);

impl<'de, 'a> DeserializeSeed<'de> for Key<'a> {
    type Value = Option<&'a str>;

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<Self::Value, D::Error> {
        from.deserialize_str(self)
    }
}

impl<'a> Visitor<'_> for Key<'a> {
    type Value = Option<&'a str>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E: Error>(self, key: &str) -> Result<Self::Value, E> {
        let rest = self.0.strip_prefix('.').unwrap_or(self.0);
        let rest = rest.strip_prefix(&step(key)[usize::from(is_plain(key))..]);
        match rest.map(|rest| (rest, rest.chars().next())) {
            Some((rest, Some('.' | '['))) => Ok(Some(rest)),
            Some((_, None | Some(' ' | ':'))) => Err(E::custom("here")),
            _ => Ok(None),
        }
    }
}

/// How a path names a map's key.
pub(super) fn step(key: &str) -> String {
    if is_plain(key) { format!(".{key}") } else { format!("[{key:?}]") }
}

fn is_plain(key: &str) -> bool {
    !key.is_empty() && key.bytes().all(|it| it.is_ascii_alphanumeric())
}
