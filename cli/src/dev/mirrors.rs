//! Does for the manifests' mirrors what the operator does for resources.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use millrace_crds::manifest::{Loaded, Manifests, Origin};
use millrace_metadata::ClusterState;
use millrace_metadata::mirror::{Mirror, credentials_file};

use crate::failure::Failure;
use crate::link::Link;

/// A folder in the data folder.
pub(super) const CREDENTIALS: &str = "mirrors";

pub(super) struct PlannedMirror {
    declared: Mirror,
    credentials: Option<String>,
    origin: Origin,
}

impl std::fmt::Debug for PlannedMirror {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.declared.fmt(f)
    }
}

pub(super) fn plan(manifests: &Manifests) -> Result<Vec<PlannedMirror>, Failure> {
    let ours = manifests.clusters.first().and_then(|it| it.resource.metadata.name.as_ref());
    let planned = manifests.mirrors.iter().map(|Loaded { origin, resource }| {
        let declared = resource.declared().expect("loading has checked it");
        let credentials = manifests.source_properties(resource).transpose()?;
        let named = &resource.spec.cluster_ref.name;
        if let Some(ours) = ours.filter(|ours| *ours != named) {
            return Err(origin
                .diagnostic(format!("spec.clusterRef names {named:?}, and dev runs {ours:?}")));
        } else if declared.has_credentials && credentials.is_none() {
            return Err(origin
                .diagnostic("spec.source.secretRef names a Secret that is in none of the files"));
        }
        Ok(PlannedMirror { declared, credentials, origin: origin.clone() })
    });
    Ok(planned.collect::<Result<_, _>>()?)
}

impl PlannedMirror {
    pub(super) fn check_against(&self, stored: &ClusterState) -> Result<(), Failure> {
        if stored.mirror(&self.declared.name).is_some_and(|it| it.has_begun_promotion())
            && !self.declared.has_begun_promotion()
        {
            return Err(self
                .origin
                .diagnostic("spec.state must stay Promoted: a promotion cannot be undone")
                .into());
        }
        Ok(())
    }
}

/// Only their owner can read them, and those of earlier runs go.
pub(super) fn write_credentials(data: &Path, mirrors: &[PlannedMirror]) -> Result<(), Failure> {
    let folder = data.join(CREDENTIALS);
    let write = || -> io::Result<()> {
        if folder.exists() {
            fs::remove_dir_all(&folder)?;
        }
        for (name, text) in
            mirrors.iter().filter_map(|it| Some((&it.declared.name, it.credentials.as_ref()?)))
        {
            fs::create_dir_all(&folder)?;
            let mut options = fs::OpenOptions::new();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(folder.join(credentials_file(name)))?;
            file.write_all(text.as_bytes())?;
        }
        Ok(())
    };
    write().map_err(Failure::system("write the mirrors' credentials"))
}

/// Also removes the mirrors whose resources are no longer given. Their topics stay.
pub(super) async fn apply(link: &Link, mirrors: &[PlannedMirror]) -> Result<(), Failure> {
    let known = link.describe().await?.mirrors.into_iter().filter_map(|it| it.mirror);
    for Mirror { name, .. } in
        known.filter(|it| mirrors.iter().all(|own| own.declared.name != it.name))
    {
        link.remove_mirror(name).await?;
    }
    for PlannedMirror { declared, origin, .. } in mirrors {
        link.apply_mirror(declared, origin).await?;
    }
    Ok(())
}
