//! Applies the StreamMirrors in the manifests, as the operator would.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use millrace_crds::manifest::{Loaded, Manifests, Origin};
use millrace_metadata::ClusterState;
use millrace_metadata::mirror::{Mirror, credentials_file};

use crate::admin::AdminClient;
use crate::failure::Failure;

/// The subdirectory of the data directory that holds the mirrors' credentials.
pub(super) const CREDENTIALS_DIR: &str = "mirrors";

pub(super) struct PlannedMirror {
    declared: Mirror,
    credentials: Option<String>,
    origin: Origin,
}

/// Leaves out the credentials.
impl std::fmt::Debug for PlannedMirror {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.declared.fmt(f)
    }
}

pub(super) fn plan(manifests: &Manifests) -> Result<Vec<PlannedMirror>, Failure> {
    let cluster_name =
        manifests.clusters.first().and_then(|cluster| cluster.resource.metadata.name.as_ref());
    let mut mirrors = Vec::new();
    for Loaded { origin, resource } in &manifests.mirrors {
        let declared = resource.declared().expect("loading has validated the resource");
        let credentials = manifests.source_properties(resource).transpose()?;
        let referenced = &resource.spec.cluster_ref.name;
        if let Some(running) = cluster_name
            && running != referenced
        {
            let cause = format!("spec.clusterRef names {referenced:?}, and dev runs {running:?}");
            return Err(origin.diagnostic(cause).into());
        }
        if declared.has_credentials && credentials.is_none() {
            let cause = "spec.source.secretRef names a Secret that is in none of the files";
            return Err(origin.diagnostic(cause).into());
        }
        mirrors.push(PlannedMirror { declared, credentials, origin: origin.clone() });
    }
    Ok(mirrors)
}

impl PlannedMirror {
    pub(super) fn check_against(&self, stored: &ClusterState) -> Result<(), Failure> {
        if stored.mirror(&self.declared.name).is_some_and(|mirror| mirror.has_begun_promotion())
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

/// Replaces the credentials files of earlier runs. Only the files' owner can read them.
pub(super) fn write_credentials(data_dir: &Path, mirrors: &[PlannedMirror]) -> Result<(), Failure> {
    let directory = data_dir.join(CREDENTIALS_DIR);
    let write = || -> io::Result<()> {
        if directory.exists() {
            fs::remove_dir_all(&directory)?;
        }
        for PlannedMirror { declared, credentials, .. } in mirrors {
            let Some(text) = credentials else { continue };
            fs::create_dir_all(&directory)?;
            let mut options = fs::OpenOptions::new();
            let mut file = options
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(directory.join(credentials_file(&declared.name)))?;
            file.write_all(text.as_bytes())?;
        }
        Ok(())
    };
    write().map_err(Failure::system("write the mirrors' credentials"))
}

/// Applies the mirrors, and removes those that are no longer in the manifests. Their topics stay.
pub(super) async fn apply(admin: &AdminClient, mirrors: &[PlannedMirror]) -> Result<(), Failure> {
    let existing = admin.describe().await?.mirrors.into_iter().filter_map(|entry| entry.mirror);
    for Mirror { name, .. } in existing {
        if !mirrors.iter().any(|mirror| mirror.declared.name == name) {
            admin.remove_mirror(name).await?;
        }
    }
    for PlannedMirror { declared, origin, .. } in mirrors {
        admin.apply_mirror(declared, origin).await?;
    }
    Ok(())
}
