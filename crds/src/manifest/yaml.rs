//! Converts YAML to the JSON that kubectl would send, and finds the line of a field.
//!
//! kubectl reads YAML 1.1, in which `no` is a boolean, and `0755` and `1_000` are integers.
//! `serde-saphyr` reads scalars the same way, except for spellings that nobody types, such as `yEs`,
//! `0X1F` and `1__0`. [`to_json`] handles the cases in which ordinary manifests would differ.

use std::collections::BTreeSet;
use std::fmt;

use serde::de::{MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Number, Value};
use serde_saphyr::{
    DuplicateKeyPolicy, MergeKeyPolicy, NonFiniteFloatPolicy, Spanned, UserMessageFormatter,
};

/// A YAML value and its position in the text.
pub(super) type Node = Spanned<Content>;

#[derive(Debug)]
pub(super) enum Content {
    Scalar(Value),
    /// A float that is infinite or not a number, and so has no form in JSON.
    NonFinite,
    List(Vec<Node>),
    /// The keys and values in the order of the text, including merge keys.
    Map(Vec<(Node, Node)>),
}

#[derive(Debug)]
pub(super) struct YamlError {
    pub(super) line: Option<usize>,
    pub(super) message: String,
}

/// Writes one YAML document, without a separator. Strings such as `Off` get quotes.
pub fn to_yaml(resource: &impl Serialize) -> String {
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    let yaml = serde_saphyr::to_string_with_options(resource, options);
    yaml.expect("YAML can represent every JSON value")
}

/// Parses the documents in `text`, and skips the empty ones.
pub(super) fn parse(text: &str) -> Result<Vec<Node>, YamlError> {
    let options = serde_saphyr::options! {
        legacy_octal_numbers: true,
        // `to_json` handles these three.
        merge_keys: MergeKeyPolicy::AsOrdinary,
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        emit_comments: false,
        // An excerpt in an error could quote a Secret.
        with_snippet: false,
        // A file may hold thousands of resources, and its size is already limited. The limits on
        // what aliases expand to keep their defaults.
        budget: serde_saphyr::budget! {
            max_documents: usize::MAX,
            max_events: usize::MAX,
            max_nodes: usize::MAX,
            max_depth: 128,
            enforce_alias_anchor_ratio: false,
        },
    };
    serde_saphyr::from_str_multiple_with_options(text, options).map_err(|error| YamlError {
        line: error.location().map(|location| location.line() as usize),
        message: error.render_with_formatter(&UserMessageFormatter),
    })
}

/// Converts a node that was parsed from `text`.
pub(super) fn to_json(node: &Node, text: &str) -> Result<Value, YamlError> {
    match &node.value {
        Content::Scalar(value) => Ok(value.clone()),
        // kubectl reads a number that overflows as a string. The Git commit `123e456` is one.
        Content::NonFinite => match spelling(node, text) {
            Some(word) if word.contains(['e', 'E']) => Ok(word.into()),
            _ => Err(error_at(node, "Kubernetes accepts only finite numbers")),
        },
        Content::List(items) => items.iter().map(|item| to_json(item, text)).collect(),
        Content::Map(entries) => map_to_json(entries, text).map(Value::Object),
    }
}

/// kubectl applies a merge key (`<<`) at its position, so the merged values override the keys above
/// it. YAML's specification, which the libraries follow, lets those keys win.
fn map_to_json(entries: &[(Node, Node)], text: &str) -> Result<Map<String, Value>, YamlError> {
    let mut fields = Map::new();
    let mut explicit_keys = BTreeSet::new();
    for (key_node, value_node) in entries {
        let key = match to_json(key_node, text)? {
            Value::String(key) => key,
            key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
            _ => return Err(error_at(key_node, "a key must be a string")),
        };
        let value = to_json(value_node, text)?;
        if key != "<<" {
            if !explicit_keys.insert(key.clone()) {
                return Err(error_at(key_node, format!("duplicate entry with the key {key:?}")));
            }
            fields.insert(key, value);
            continue;
        }
        let merged_maps = match value {
            Value::Array(maps) => maps,
            map => vec![map],
        };
        // In a list of maps, the first one wins.
        for merged in merged_maps.into_iter().rev() {
            let Value::Object(merged) = merged else {
                return Err(error_at(key_node, "the value of << must be a map or a list of maps"));
            };
            fields.extend(merged);
        }
    }
    Ok(fields)
}

fn spelling<'a>(node: &Node, text: &'a str) -> Option<&'a str> {
    let span = node.defined.span();
    let start = span.byte_offset()? as usize;
    text.get(start..start + span.byte_len()? as usize)
}

fn error_at(node: &Node, message: impl Into<String>) -> YamlError {
    YamlError { line: Some(line(node)), message: message.into() }
}

fn line(node: &Node) -> usize {
    node.referenced.line() as usize
}

/// Returns the line of the field whose path starts `path`, such as `.spec.acls[0]` or
/// `.spec.config["a.b"]`. A space or a colon ends the path. If the field is absent, the result is the
/// line of its nearest ancestor.
pub(super) fn line_of_field(node: &Node, path: &str) -> usize {
    match &node.value {
        Content::Map(entries) => {
            let path = path.trim_start_matches('.');
            for (key_node, value_node) in entries {
                let Content::Scalar(Value::String(key)) = &key_node.value else { continue };
                let segment = path_segment(key);
                let Some(rest) = path.strip_prefix(segment.trim_start_matches('.')) else {
                    continue;
                };
                match rest.chars().next() {
                    Some('.' | '[') => return line_of_field(value_node, rest),
                    None | Some(' ' | ':') => return line(key_node),
                    Some(_) => {}
                }
            }
        }
        Content::List(items) => {
            if let Some((index, rest)) =
                path.strip_prefix('[').and_then(|tail| tail.split_once(']'))
                && let Some(item) = index.parse().ok().and_then(|index: usize| items.get(index))
            {
                return line_of_field(item, rest);
            }
        }
        Content::Scalar(_) | Content::NonFinite => {}
    }
    line(node)
}

/// Formats a map's key as part of a path: `.name`, or `["a.b"]` if the key has punctuation.
pub(super) fn path_segment(key: &str) -> String {
    let is_plain = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphanumeric());
    if is_plain { format!(".{key}") } else { format!("[{key:?}]") }
}

impl<'de> Deserialize<'de> for Content {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContentVisitor)
    }
}

struct ContentVisitor;

impl<'de> Visitor<'de> for ContentVisitor {
    type Value = Content;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any YAML value")
    }

    fn visit_unit<E>(self) -> Result<Content, E> {
        Ok(Content::Scalar(Value::Null))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Content, E> {
        match Number::from_f64(value) {
            Some(number) => Ok(Content::Scalar(number.into())),
            None => Ok(Content::NonFinite),
        }
    }

    fn visit_str<E>(self, value: &str) -> Result<Content, E> {
        Ok(Content::Scalar(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Content, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = list.next_element()? {
            items.push(item);
        }
        Ok(Content::List(items))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Content, A::Error> {
        let mut entries = Vec::new();
        while let Some(entry) = map.next_entry()? {
            entries.push(entry);
        }
        Ok(Content::Map(entries))
    }
}
