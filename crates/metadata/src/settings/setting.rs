//! What the declaration of a setting holds.

use std::fmt;

use crate::FormatLevel;

pub(super) struct Setting {
    pub topic_key: Option<&'static str>,
    pub cluster_key: Option<&'static str>,
    /// Tried in order when `cluster_key` is unset.
    pub aliases: &'static [Alias],
    pub kind: Kind,
    pub default: DefaultValue,
    pub support: Support,
    /// The format level that a cluster needs before it may store the setting.
    pub min_level: FormatLevel,
    /// The changes of its value that an omission must not bring about.
    pub risk: Risk,
    /// One line. For a setting without effect, the reason.
    pub doc: &'static str,
}

/// Which changes of a value give up records, durability or access control.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Risk {
    None,
    /// A lower number. -1 is the highest, since it means no limit.
    Lower,
    /// A higher number. 0 is the highest, since it means never.
    Higher,
    /// Any other set of items.
    Any,
    /// Any change from this value.
    Leaving(&'static str),
}

/// A cluster key that gives a setting's milliseconds in a larger unit.
pub(super) struct Alias {
    pub key: &'static str,
    pub kind: Kind,
    pub unit_ms: i64,
}

impl Alias {
    pub(super) fn to_ms(&self, text: &str) -> Option<String> {
        let count: i64 = self.kind.normalize(text)?.parse().ok()?;
        // -1 means "no limit" in every unit.
        Some(count.saturating_mul(self.unit_ms).max(-1).to_string())
    }
}

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Integer {
        min: i64,
        max: i64,
    },
    Boolean,
    Ratio,
    OneOf(&'static [&'static str]),
    ListOf(&'static [&'static str]),
    /// KIP-73's lists.
    Replicas,
    Text,
}

impl Kind {
    /// The value's one spelling, or `None` if it is not of this kind. As lenient as Kafka is.
    pub(super) fn normalize(self, text: &str) -> Option<String> {
        let text = text.trim();
        match self {
            Kind::Integer { min, max } => {
                text.parse().ok().filter(|n| (min..=max).contains(n)).map(|n: i64| n.to_string())
            }
            Kind::Boolean => text.to_ascii_lowercase().parse().ok().map(|b: bool| b.to_string()),
            Kind::Ratio => {
                text.parse().ok().filter(|r| (0.0..=1.0).contains(r)).map(|r: f64| r.to_string())
            }
            Kind::OneOf(choices) => choices.contains(&text).then(|| text.to_owned()),
            Kind::ListOf(choices) => {
                let items: Vec<_> =
                    text.split(',').map(str::trim).filter(|_| !text.is_empty()).collect();
                items.iter().all(|item| choices.contains(item)).then(|| items.join(","))
            }
            Kind::Replicas => {
                let is_pair = |item: &str| item.trim().is_empty() || listed_replica(item).is_some();
                (text == "*" || text.split(',').all(is_pair)).then(|| text.to_owned())
            }
            Kind::Text => Some(text.to_owned()),
        }
    }
}

/// A partition's index and a broker's id.
pub(super) fn listed_replica(item: &str) -> Option<(i32, i32)> {
    let (partition, broker) = item.trim().split_once(':')?;
    Some((partition.parse().ok()?, broker.parse().ok()?)).filter(|&(a, b)| a >= 0 && b >= 0)
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Kind::Integer { min, max: i64::MAX } => write!(f, "a whole number from {min} up"),
            Kind::Integer { min, max } => write!(f, "a whole number from {min} to {max}"),
            Kind::Boolean => f.write_str("true or false"),
            Kind::Ratio => f.write_str("a number from 0 to 1"),
            Kind::OneOf(choices) => write!(f, "one of {}", choices.join(", ")),
            Kind::ListOf(choices) => write!(f, "any of {}", choices.join(", ")),
            Kind::Replicas => {
                f.write_str("`*`, or pairs of `partition:broker` with commas between them")
            }
            Kind::Text => f.write_str("any text"),
        }
    }
}

#[derive(Clone, Copy)]
pub(super) enum DefaultValue {
    Fixed(&'static str),
    ByReplicas { rule: fn(usize) -> usize, doc: &'static str },
}

impl DefaultValue {
    pub(super) fn value(self, replicas: usize) -> String {
        match self {
            DefaultValue::Fixed(value) => value.to_owned(),
            DefaultValue::ByReplicas { rule, .. } => rule(replicas).to_string(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Support {
    Full,
    /// Kafka's other values would change behaviour in a way that is not implemented.
    Only(&'static [&'static str]),
    /// Checked and stored, with a warning.
    NoEffect,
}

/// Cluster keys of Kafka's that share one fate, whatever their values.
pub(super) struct Family {
    /// A key that ends in `*` stands for all that start that way.
    pub keys: &'static [&'static str],
    pub accepted: bool,
    pub reason: &'static str,
}

impl Family {
    pub(super) fn contains(&self, key: &str) -> bool {
        self.keys.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => key.starts_with(prefix),
            None => key == *pattern,
        })
    }
}
