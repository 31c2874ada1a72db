//! The types with which the catalog declares a setting.

use std::fmt;

use crate::FormatLevel;

pub(super) struct Setting {
    pub topic_key: Option<&'static str>,
    pub cluster_key: Option<&'static str>,
    /// The keys that are tried, in order, when `cluster_key` is not set.
    pub aliases: &'static [Alias],
    pub kind: Kind,
    pub default: DefaultValue,
    pub support: Support,
    /// The format level that a cluster needs before it may store the setting.
    pub min_level: FormatLevel,
    /// The changes of value that must not result from merely omitting the setting.
    pub risk: Risk,
    /// A description in one line. For a setting without effect, it is the reason.
    pub doc: &'static str,
}

/// Which changes of a value can lose records, or weaken durability or access control. The manual
/// calls a setting that has such changes a guarded setting.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Risk {
    None,
    /// A change to a lower number is risky. -1 counts as the highest, because it means no limit.
    Lower,
    /// A change to a higher number is risky. 0 counts as the highest, because it means never.
    Higher,
    /// Any change to the set of items is risky.
    Any,
    /// Any change away from this value is risky.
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
    /// A list of throttled replicas (KIP-73).
    Replicas,
    Text,
}

impl Kind {
    /// Returns the canonical form of the value, or `None` if the value is not of this kind. Parsing
    /// is as lenient as Kafka's.
    pub(super) fn normalize(self, text: &str) -> Option<String> {
        let text = text.trim();
        match self {
            Kind::Integer { min, max } => {
                let number: i64 = text.parse().ok()?;
                (min..=max).contains(&number).then(|| number.to_string())
            }
            Kind::Boolean => {
                let flag: bool = text.to_ascii_lowercase().parse().ok()?;
                Some(flag.to_string())
            }
            Kind::Ratio => {
                let ratio: f64 = text.parse().ok()?;
                (0.0..=1.0).contains(&ratio).then(|| ratio.to_string())
            }
            Kind::OneOf(choices) => choices.contains(&text).then(|| text.to_owned()),
            Kind::ListOf(choices) => {
                let items: Vec<_> =
                    text.split(',').map(str::trim).filter(|_| !text.is_empty()).collect();
                items.iter().all(|item| choices.contains(item)).then(|| items.join(","))
            }
            Kind::Replicas => {
                let is_pair = |item: &str| item.trim().is_empty() || parse_replica(item).is_some();
                (text == "*" || text.split(',').all(is_pair)).then(|| text.to_owned())
            }
            Kind::Text => Some(text.to_owned()),
        }
    }
}

/// Parses `partition:broker` into a partition index and a broker id.
pub(super) fn parse_replica(item: &str) -> Option<(i32, i32)> {
    let (partition, broker) = item.trim().split_once(':')?;
    let partition: i32 = partition.parse().ok()?;
    let broker: i32 = broker.parse().ok()?;
    (partition >= 0 && broker >= 0).then_some((partition, broker))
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
    /// Only these values are supported. Kafka's other values need behaviour that is not
    /// implemented.
    Only(&'static [&'static str]),
    /// The value is validated and stored with a warning, but has no effect.
    NoEffect,
}

/// Kafka cluster keys that are all ignored or all rejected for one reason, whatever their values.
pub(super) struct KeyFamily {
    /// The keys. A key that ends in `*` matches every key with that prefix.
    pub keys: &'static [&'static str],
    /// Whether the keys are accepted with a warning. If not, they are rejected.
    pub is_accepted: bool,
    pub reason: &'static str,
}

impl KeyFamily {
    pub(super) fn contains(&self, key: &str) -> bool {
        self.keys.iter().any(|pattern| match pattern.strip_suffix('*') {
            Some(prefix) => key.starts_with(prefix),
            None => key == *pattern,
        })
    }
}
