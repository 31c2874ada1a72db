//! Kubernetes reads YAML 1.1, and our parser 1.2. They differ on bare words such as `no` and `010`.

use std::cell::RefCell;
use std::fmt;
use std::ops::Range;

use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// Respells such values as Kubernetes takes them. Every line stays where it is.
pub(super) fn translate(text: &str) -> String {
    let edits = RefCell::new(Vec::new());
    // Whoever parses the result reports what is malformed.
    _ = serde_yaml::Deserializer::from_str(text)
        .try_for_each(|document| Scan { text, edits: &edits }.deserialize(document));
    let (mut translated, mut done) = (String::new(), 0);
    for (place, meaning) in edits.into_inner() {
        // An alias brings an earlier place up again.
        if let Some(before) = text.get(done..place.start) {
            translated.extend([before, &meaning]);
            done = place.end;
        }
    }
    translated + &text[done..]
}

fn meaning(word: &str) -> Option<String> {
    match word {
        "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Some("true".to_owned()),
        "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => Some("false".to_owned()),
        _ if word.starts_with(|it: char| it.is_ascii_digit()) => {
            let digits = word.replace('_', "");
            let octal = i64::from_str_radix(&digits, 8).ok().filter(|_| digits.starts_with('0'));
            octal.or(digits.parse().ok()).map(|it| it.to_string())
        }
        _ => None,
    }
}

#[derive(Clone, Copy)]
struct Scan<'a> {
    text: &'a str,
    edits: &'a RefCell<Vec<(Range<usize>, String)>>,
}

impl<'de> DeserializeSeed<'de> for Scan<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, from: D) -> Result<(), D::Error> {
        from.deserialize_any(self)
    }
}

macro_rules! pass_over {
    ($($method:ident($($kind:ty)?)),*) => {
        $(fn $method<E>(self, $(_: $kind)?) -> Result<(), E> {
            Ok(())
        })*
    };
}

impl<'de> Visitor<'de> for Scan<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    /// The parser lends a word straight from the text, which gives its place away.
    fn visit_borrowed_str<E>(self, word: &'de str) -> Result<(), E> {
        let start = word.as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        let is_bare = self.text.get(..start).is_some_and(|before| {
            !before.ends_with(['"', '\'']) && !before.trim_end().ends_with("!!str")
        });
        let edit = meaning(word).filter(|_| is_bare).map(|it| (start..start + word.len(), it));
        self.edits.borrow_mut().extend(edit);
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while map.next_key::<IgnoredAny>()?.is_some() {
            map.next_value_seed(self)?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(self)?.is_some() {}
        Ok(())
    }

    pass_over! {
        visit_str(&str), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64),
        visit_unit(), visit_none()
    }
}
