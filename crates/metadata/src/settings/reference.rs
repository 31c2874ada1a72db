//! Writes the catalog as a page of the manual.

use super::catalog::{FAMILIES, SETTINGS};
use super::check::cluster_keys;
use super::setting::{DefaultValue, Risk, Setting, Support};
use crate::FormatLevel;

const INTRODUCTION: &str = "\
<!-- Generated from crates/metadata/src/settings/catalog.rs by
     `UPDATE_DOCS=1 cargo test -p millrace-metadata`. -->
# Settings

Settings have Kafka's names, where Kafka has them. A topic takes each from its own `config`, or else from the cluster's, or
else the default. Set the cluster's in a StreamCluster's `spec.config` or with `--set KEY=VALUE`, and a
topic's in a StreamTopic's `spec.config` or through Kafka's admin APIs.

An unknown key is refused with the nearest valid one, and a bad value with the allowed range; nothing
changes. Where a setting has several cluster keys, the first one that is set wins, as in Kafka.

A setting that you stop declaring returns to its default, unless it is marked *guarded* and that change would give up records,
durability or access control. It then [keeps its value](../tasks/operating.md#changes-that-need-confirmation) until you state another.
";

/// The text of `docs/reference/settings.md`.
pub fn reference() -> String {
    let (idle, working): (Vec<_>, Vec<_>) =
        SETTINGS.iter().partition(|setting| setting.support == Support::NoEffect);
    let idle_rows = idle.iter().map(|s| format!("| {} | {} |\n", keys(s), s.doc));
    let family_rows = |accepted: bool, topic_cell: &str| -> String {
        let families = FAMILIES.iter().filter(|family| family.accepted == accepted);
        let row = |keys, reason| format!("{topic_cell}| {keys} | {reason} |\n");
        families.map(|family| row(code(family.keys.iter().copied()), family.reason)).collect()
    };
    [
        INTRODUCTION,
        "\n## In effect\n\n\
         A value that Kafka allows and this table does not is refused as not supported yet.\n\n\
         | Topic key | Cluster key | Values | Default | Meaning |\n|---|---|---|---|---|\n",
        &working.into_iter().map(row).collect::<String>(),
        "\n## Accepted with a warning\n\n\
         These have no effect, so that a configuration written for Kafka can be reused.\n\n\
         | Topic key | Cluster key | Why it has no effect |\n|---|---|---|\n",
        &idle_rows.collect::<String>(),
        &family_rows(true, "|  "),
        "\n## Not supported yet\n\n\
         These are refused, because ignoring them would leave the cluster behaving other than asked.\n\n\
         | Cluster key | Why |\n|---|---|\n",
        &family_rows(false, ""),
    ]
    .concat()
}

fn row(setting: &Setting) -> String {
    let values = match setting.support {
        Support::Only(values) => code(values.iter().copied()),
        Support::Full | Support::NoEffect => setting.kind.to_string(),
    };
    let default = match setting.default {
        DefaultValue::Fixed(value) => code([value]),
        DefaultValue::ByReplicas { doc, .. } => doc.to_owned(),
    };
    let level = match setting.min_level {
        FormatLevel::V1 => String::new(),
        level => {
            format!(" It needs [format level](../internals/coordinator.md#format-levels) {level}.")
        }
    };
    let guard = if setting.risk == Risk::None { "" } else { " *Guarded.*" };
    format!("| {} | {values} | {default} | {}{level}{guard} |\n", keys(setting), setting.doc)
}

fn keys(setting: &Setting) -> String {
    format!("{} | {}", code(setting.topic_key), code(cluster_keys(setting).map(|(key, _)| key)))
}

fn code<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let spell = |word: &str| if word.is_empty() { "empty".to_owned() } else { format!("`{word}`") };
    words.into_iter().map(spell).collect::<Vec<_>>().join(", ")
}
