//! `millrace cluster mirror`: what the operator does for a StreamMirror, and how one is shown.

use std::path::PathBuf;

use millrace_crds::manifest::{self, Loaded};
use millrace_metadata::mirror::{Mirror, Phase, Progress};
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::link::Link;

#[derive(Debug, clap::Args)]
#[group(id = "change", required = true, multiple = false)]
pub(super) struct Arguments {
    /// Manifests, of which only the StreamMirrors are applied. May be repeated
    #[arg(short, long, value_name = "FILE|DIR")]
    file: Vec<PathBuf>,
    /// Stop this mirror and forget it. Its topics stay, and refuse producers unless it was promoted
    #[arg(long, value_name = "NAME")]
    remove: Option<String>,
}

pub(super) async fn run(Arguments { file, remove }: Arguments, link: &Link) -> Result<(), Failure> {
    if let Some(name) = remove {
        if !described(&link.describe().await?).any(|(mirror, _)| mirror.name == name) {
            return Err(Failure::Unfinished(format!("there is no mirror {name:?}")));
        }
        return link.remove_mirror(name).await;
    }
    let mirrors = manifest::load(&file)?.mirrors;
    if mirrors.is_empty() {
        return Err(Failure::Unfinished("the manifests hold no StreamMirror".to_owned()));
    }
    for Loaded { origin, resource } in mirrors {
        link.apply_mirror(&resource.declared().expect("loading has checked it"), &origin).await?;
    }
    Ok(())
}

pub(super) fn lines(it: &DescribeResponse) -> impl Iterator<Item = String> {
    described(it).flat_map(|(mirror, progress)| {
        let mut line = format!("Mirror:      {}, {}", mirror.name, mirror.phase().name());
        if let Some(Progress { topics, groups, lag_records, .. }) = progress {
            let lag = lag_records.map_or("unknown".to_owned(), |it| it.to_string());
            line += &format!(", {topics} topics, {groups} groups, lag {lag}");
        }
        let problems =
            problems(mirror, progress).into_iter().map(|it| format!("             {it}"));
        [line].into_iter().chain(problems)
    })
}

pub(super) fn document(it: &DescribeResponse) -> Value {
    let each = described(it).map(|(mirror, progress)| {
        json!({
            "name": mirror.name,
            "state": mirror.phase().name(),
            "topics": progress.map(|it| it.topics),
            "partitions": progress.map(|it| it.partitions),
            "groups": progress.map(|it| it.groups),
            "lagRecords": progress.and_then(|it| it.lag_records),
            "problems": problems(mirror, progress),
        })
    });
    each.collect()
}

fn described(it: &DescribeResponse) -> impl Iterator<Item = (&Mirror, Option<&Progress>)> {
    it.mirrors.iter().filter_map(|it| Some((it.mirror.as_ref()?, it.progress.as_ref())))
}

fn problems<'a>(mirror: &'a Mirror, progress: Option<&'a Progress>) -> Vec<&'a String> {
    match mirror.phase() {
        Phase::Promoted => mirror.shortfalls.iter().collect(),
        _ => progress.iter().flat_map(|it| &it.problems).map(|it| &it.message).collect(),
    }
}
