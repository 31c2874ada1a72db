//! The mirrors' credentials, which reach the brokers in the Secret of their certificates.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamMirror, source_properties};
use millrace_metadata::mirror::credentials_file;

use super::is_promoted;
use crate::attachment::is_attached;
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::named_secrets;
use crate::objects::secret::Files;

/// A Secret holds 1 MiB, and the brokers' certificates must always fit.
const MAX_TOTAL_BYTES: usize = 768 << 10;

/// Reads the file that each of the cluster's mirrors wants on the brokers, the oldest mirror first.
/// A mirror that is paused, or whose Secret is missing or unusable, keeps its `stored` file.
pub(crate) async fn observe(
    cluster: &StreamCluster,
    context: &Context,
    stored: &Files,
) -> kube::Result<Vec<(String, String)>> {
    let namespace = cluster.namespace().unwrap_or_default();
    let mut mirrors = match context.mirrors.has_listed(&namespace) {
        true => context.mirrors.filter(|mirror| mirror.namespace() == cluster.namespace()),
        false => {
            let listed =
                context.api_beside::<StreamMirror>(cluster).list(&Default::default()).await?;
            listed.into_iter().map(Arc::new).collect()
        }
    };
    mirrors.retain(|mirror| {
        is_attached(&**mirror, cluster) && !mirror.status.as_ref().is_some_and(is_promoted)
    });
    mirrors.sort_by_key(|mirror| (mirror.creation_timestamp(), mirror.name_any()));
    let mut wanted = Vec::new();
    for mirror in mirrors {
        let name = credentials_file(&mirror.name_any());
        let fresh = match Condition::paused(&*mirror) {
            Some(paused) => Err(paused.into()),
            None => properties(&mirror, context).await,
        };
        let text = match fresh {
            Ok(text) => text,
            Err(ReconcileError::Condition(_)) => stored.get(&name).map(str::to_owned),
            Err(ReconcileError::Kubernetes(error)) => return Err(*error),
        };
        wanted.extend(text.map(|text| (name, text)));
    }
    Ok(wanted)
}

/// Fails if the current contents of the mirror's Secret cannot reach the brokers.
pub(super) async fn check(
    mirror: &StreamMirror,
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(), ReconcileError> {
    if properties(mirror, context).await?.is_some() {
        check_room(&mirror.name_any(), &context.memory(cluster).lock().credentials_left_out)?;
    }
    Ok(())
}

fn check_room(mirror: &str, left_out: &BTreeSet<String>) -> Result<(), Condition> {
    if !left_out.contains(&credentials_file(mirror)) {
        return Ok(());
    }
    let message = format!(
        "The brokers do not get what the Secret of spec.source.secretRef now holds: the \
         credentials of a cluster's mirrors may take {} KiB together. Shorten a ca.crt, or promote \
         or delete another mirror.",
        MAX_TOTAL_BYTES >> 10
    );
    Err(Condition::stalled("NoRoomForCredentials", message))
}

#[derive(Default)]
pub(crate) struct Packing {
    pub files: BTreeMap<String, String>,
    /// The files that did not fit, and are therefore missing or outdated.
    pub left_out: BTreeSet<String>,
}

/// Fits the files into the size limit. A `stored` file always keeps its space. The remaining space
/// goes first to changes of stored files, and then to new files in the order of `wanted`.
pub(crate) fn pack(mut wanted: Vec<(String, String)>, stored: &Files) -> Packing {
    let mut packing = Packing::default();
    for (name, _) in &wanted {
        if let Some(text) = stored.get(name) {
            packing.put(name, text);
        }
    }
    // Files that shrink go first, since they free space.
    wanted.sort_by_key(|(name, text)| {
        let held = stored.get(name);
        (held.is_none(), held.is_some_and(|held| held.len() < text.len()))
    });
    for (name, text) in wanted {
        if !packing.put(&name, &text) {
            packing.left_out.insert(name);
        }
    }
    packing
}

impl Packing {
    /// Adds or replaces the file, and returns whether it fitted.
    fn put(&mut self, name: &str, text: &str) -> bool {
        let others = self.files.iter().filter(|(other, _)| *other != name);
        let fits = others.map(|(_, contents)| contents.len()).sum::<usize>() + text.len()
            <= MAX_TOTAL_BYTES;
        if fits {
            self.files.insert(name.to_owned(), text.to_owned());
        }
        fits
    }
}

async fn properties(
    mirror: &StreamMirror,
    context: &Context,
) -> Result<Option<String>, ReconcileError> {
    let Some(named) = &mirror.spec.source.secret_ref else { return Ok(None) };
    let unusable = |cause: &str| {
        let name = &named.name;
        Condition::stalled(
            "InvalidSecret",
            format!("spec.source.secretRef names {name:?}, and {cause}."),
        )
    };
    let secret = named_secrets::read(mirror, context, "spec.source.secretRef", &named.name).await?;
    let data =
        secret.ok_or_else(|| unusable("there is no such Secret"))?.data.into_iter().flatten();
    let data = data.map(|(key, value)| (key, value.0)).collect();
    Ok(Some(source_properties(&mirror.spec.source, &data).map_err(|cause| unusable(&cause))?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::condition::State;

    /// Mirrors, the oldest first, each with the KiB of its file.
    type Sizes<'a> = &'a [(&'a str, usize)];

    #[track_caller]
    fn assert_packs(stored: Sizes, wanted: Sizes, packed: Sizes, stalled: &[&str]) {
        let file = |&(name, kib): &(&str, usize)| (credentials_file(name), "x".repeat(kib << 10));
        let mut held = Files::default();
        stored.iter().map(file).for_each(|(name, text)| held.set(&name, text));
        let Packing { files, left_out } = pack(wanted.iter().map(file).collect(), &held);
        let size = |(name, text): (String, String)| (name, text.len() >> 10);
        assert_eq!(
            BTreeMap::from_iter(files.into_iter().map(size)),
            BTreeMap::from_iter(packed.iter().map(file).map(size))
        );
        let names = wanted.iter().map(|&(name, _)| name);
        assert_eq!(
            Vec::from_iter(names.filter(|name| check_room(name, &left_out).is_err())),
            stalled
        );
    }

    const THREE: Sizes = &[("b", 250), ("c", 250), ("d", 250)];

    #[test]
    fn a_mirror_that_is_left_out_stalls_and_is_told_why() {
        assert_packs(&[], &[THREE, &[("e", 19)]].concat(), THREE, &["e"]);
        let condition = check_room("e", &[credentials_file("e")].into()).unwrap_err();
        assert_eq!((condition.state, condition.reason), (State::Stalled, "NoRoomForCredentials"));
        assert!(condition.message.contains("768 KiB together"), "{}", condition.message);
    }

    #[test]
    fn one_that_is_left_out_takes_no_room() {
        let wanted = [THREE, &[("e", 19), ("f", 18)]].concat();
        assert_packs(&[], &wanted, &[THREE, &[("f", 18)]].concat(), &["e"]);
    }

    #[test]
    fn no_mirror_pushes_out_one_that_works() {
        assert_packs(THREE, &[&[("a", 250)], THREE].concat(), THREE, &["a"]);
        let stored = [&[("a", 1)], THREE].concat();
        assert_packs(&stored, &[&[("a", 250)], THREE].concat(), &stored, &["a"]);
    }

    #[test]
    fn room_that_is_freed_goes_first_to_a_mirror_that_works() {
        let stored = [&[("a", 1)], THREE].concat();
        let kept = [("a", 250), ("b", 250), ("c", 250), ("d", 1)];
        assert_packs(&stored, &[&[("new", 100)], &kept[..]].concat(), &kept, &["new"]);
        let wanted = [("a", 250), ("b", 250), ("c", 250)];
        assert_packs(THREE, &wanted, &wanted, &[]);
    }
}
