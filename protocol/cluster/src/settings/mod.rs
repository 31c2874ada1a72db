//! Settings, under Kafka's names.

/// Settings as their owner gave them.
pub type Config = std::collections::BTreeMap<String, String>;
