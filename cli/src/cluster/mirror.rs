//! `millrace cluster mirror`, which applies a StreamMirror as the operator would, and the part of
//! the status that shows mirrors.

use std::path::PathBuf;

use millrace_crds::manifest::{self, Loaded};
use millrace_metadata::mirror::{Mirror, Phase, Progress};
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use crate::admin::AdminClient;
use crate::failure::Failure;

#[derive(Debug, clap::Args)]
#[group(id = "change", required = true, multiple = false)]
pub(super) struct Arguments {
    /// Manifests, of which only the StreamMirrors are applied. May be repeated
    #[arg(short, long, value_name = "FILE|DIR")]
    file: Vec<PathBuf>,
    /// Stop and remove this mirror. Its topics stay, and reject producers unless it was promoted
    #[arg(long, value_name = "NAME")]
    remove: Option<String>,
}

pub(super) async fn run(
    Arguments { file, remove }: Arguments,
    admin: &AdminClient,
) -> Result<(), Failure> {
    if let Some(name) = remove {
        if !mirrors(&admin.describe().await?).any(|(mirror, _)| mirror.name == name) {
            return Err(Failure::Other(format!("there is no mirror {name:?}")));
        }
        return admin.remove_mirror(name).await;
    }
    let loaded = manifest::load(&file)?.mirrors;
    if loaded.is_empty() {
        return Err(Failure::Other("the manifests hold no StreamMirror".to_owned()));
    }
    for Loaded { origin, resource } in loaded {
        admin
            .apply_mirror(
                &resource.declared().expect("loading has validated the resource"),
                &origin,
            )
            .await?;
    }
    Ok(())
}

pub(super) fn lines(description: &DescribeResponse) -> impl Iterator<Item = String> {
    mirrors(description).flat_map(|(mirror, progress)| {
        let mut line = format!("Mirror:      {}, {}", mirror.name, mirror.phase().name());
        if let Some(Progress { topics, groups, lag_records, .. }) = progress {
            let lag = lag_records.map_or("unknown".to_owned(), |lag| lag.to_string());
            line += &format!(", {topics} topics, {groups} groups, lag {lag}");
        }
        let problems =
            problems(mirror, progress).into_iter().map(|problem| format!("             {problem}"));
        [line].into_iter().chain(problems)
    })
}

pub(super) fn to_json(description: &DescribeResponse) -> Value {
    let entries = mirrors(description).map(|(mirror, progress)| {
        json!({
            "name": mirror.name,
            "state": mirror.phase().name(),
            "topics": progress.map(|progress| progress.topics),
            "partitions": progress.map(|progress| progress.partitions),
            "groups": progress.map(|progress| progress.groups),
            "lagRecords": progress.and_then(|progress| progress.lag_records),
            "problems": problems(mirror, progress),
        })
    });
    entries.collect()
}

fn mirrors(description: &DescribeResponse) -> impl Iterator<Item = (&Mirror, Option<&Progress>)> {
    description
        .mirrors
        .iter()
        .filter_map(|entry| Some((entry.mirror.as_ref()?, entry.progress.as_ref())))
}

fn problems<'a>(mirror: &'a Mirror, progress: Option<&'a Progress>) -> Vec<&'a String> {
    match mirror.phase() {
        Phase::Promoted => mirror.shortfalls.iter().collect(),
        _ => progress
            .iter()
            .flat_map(|progress| &progress.problems)
            .map(|problem| &problem.message)
            .collect(),
    }
}
