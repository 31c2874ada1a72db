//! Renders the catalog as a page of the manual.

use super::catalog::{KEY_FAMILIES, SETTINGS};
use super::check::cluster_keys;
use super::setting::{DefaultValue, Risk, Setting, Support};
use crate::FormatLevel;

const INTRODUCTION: &str = "\
<!-- Generated from crates/metadata/src/settings/catalog.rs by
     `UPDATE_DOCS=1 cargo test -p millrace-metadata`. -->
# Settings

A setting has Kafka's name if Kafka has the setting. A topic takes each value from its own `config`, or else from the cluster's
config, or else from the default. Set cluster settings in a StreamCluster's `spec.config` or with `--set KEY=VALUE`. Set topic
settings in a StreamTopic's `spec.config` or through Kafka's admin APIs.

An unknown key is rejected, and the error suggests the nearest valid key. An invalid value is rejected, and the error gives the
allowed range. In both cases nothing changes. If a setting has several cluster keys, the first one that is set wins, as in Kafka.

A setting that you stop declaring returns to its default. The exception is a setting that is marked *guarded*: if its default would
give up records, durability or access control, the setting [keeps its value](../tasks/operating.md#changes-that-need-confirmation)
until you declare another one.
";

/// Returns the text of `docs/reference/settings.md`.
pub fn reference() -> String {
    let (without_effect, in_effect): (Vec<_>, Vec<_>) =
        SETTINGS.iter().partition(|setting| setting.support == Support::NoEffect);
    let rows_without_effect =
        without_effect.iter().map(|setting| format!("| {} | {} |\n", keys(setting), setting.doc));
    let family_rows = |is_accepted: bool, topic_cell: &str| -> String {
        let families = KEY_FAMILIES.iter().filter(|family| family.is_accepted == is_accepted);
        let row = |keys, reason| format!("{topic_cell}| {keys} | {reason} |\n");
        families.map(|family| row(code_spans(family.keys.iter().copied()), family.reason)).collect()
    };
    [
        INTRODUCTION,
        "\n## In effect\n\n\
         A value that Kafka allows but this table does not list is rejected as not supported yet.\n\n\
         | Topic key | Cluster key | Values | Default | Meaning |\n|---|---|---|---|---|\n",
        &in_effect.into_iter().map(row).collect::<String>(),
        "\n## Accepted with a warning\n\n\
         These settings have no effect. They are accepted so that a configuration written for Kafka can be reused.\n\n\
         | Topic key | Cluster key | Why it has no effect |\n|---|---|---|\n",
        &rows_without_effect.collect::<String>(),
        &family_rows(true, "|  "),
        "\n## Not supported yet\n\n\
         These settings are rejected, because the cluster would not behave as they ask if it ignored them.\n\n\
         | Cluster key | Why |\n|---|---|\n",
        &family_rows(false, ""),
    ]
    .concat()
}

fn row(setting: &Setting) -> String {
    let values = match setting.support {
        Support::Only(values) => code_spans(values.iter().copied()),
        Support::Full | Support::NoEffect => setting.kind.to_string(),
    };
    let default = match setting.default {
        DefaultValue::Fixed(value) => code_spans([value]),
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
    format!(
        "{} | {}",
        code_spans(setting.topic_key),
        code_spans(cluster_keys(setting).map(|(key, _)| key))
    )
}

fn code_spans<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    let code_span =
        |word: &str| if word.is_empty() { "empty".to_owned() } else { format!("`{word}`") };
    words.into_iter().map(code_span).collect::<Vec<_>>().join(", ")
}
