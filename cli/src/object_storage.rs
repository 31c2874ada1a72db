//! The flags that give a cluster a bucket. `dev` and `coordinator` share them.

use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use millrace_metadata::object_storage::{
    BACKUP_INTERVALS, BucketLocation, ObjectStorageSpec, RestoreMode, parse_bucket_url,
};

use crate::failure::Failure;
use crate::values;

#[derive(Debug, clap::Args)]
#[group(id = "object_storage_flags")]
pub(crate) struct ObjectStorageFlags {
    /// The bucket for history and backups: s3://BUCKET/PREFIX, gs://BUCKET/PREFIX,
    /// az://CONTAINER/PREFIX or file:///DIR
    ///
    /// The credentials and the endpoint come from the AWS_*, GOOGLE_* or AZURE_* variables of each
    /// process.
    // Clap does not parse the URL, because its error would quote a URL that may hold a secret.
    #[arg(long, value_name = "URL")]
    object_storage: Option<String>,
    /// Start a new cluster from the bucket's last complete backup
    #[arg(long, value_name = "MODE", requires = "object_storage")]
    restore: Option<Restore>,
    /// The time between backups, from 1s to 1h [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = backup_interval, requires = "object_storage")]
    backup_interval: Option<Duration>,
    /// Ask the platform for the bucket's credentials, as with an instance profile
    #[arg(long, requires = "object_storage")]
    ambient_credentials: bool,
    /// Confirm a takeover of the bucket, or a loss of its data, with the value that the cluster
    /// reports
    #[arg(long, value_name = "VALUE")]
    confirm: Option<String>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Restore {
    /// Replace the cluster that wrote the backup, and go on writing to its bucket
    TakeOver,
    /// Serve the backup beside that cluster, write nothing to the bucket, and reject producers
    ReadOnly,
}

impl ObjectStorageFlags {
    /// Returns the declared object storage of a process that keeps its data in `data_dir`.
    pub(crate) fn spec(&self, data_dir: &Path) -> Result<Option<ObjectStorageSpec>, Failure> {
        let Some(text) = &self.object_storage else { return Ok(None) };
        let invalid = |cause: String| Failure::Usage(format!("--object-storage: {cause}"));
        let url = parse_bucket_url(text).map_err(invalid)?;
        if let Some(directory) = url.strip_prefix("file://")
            && resolve(Path::new(directory))?.starts_with(resolve(data_dir)?)
        {
            return Err(invalid(
                "the bucket is inside --data-dir, so it would be lost with the data that it backs \
                 up. Choose another directory"
                    .to_owned(),
            ));
        }
        let restore = match self.restore {
            None => RestoreMode::None,
            Some(Restore::TakeOver) => RestoreMode::TakeOver,
            Some(Restore::ReadOnly) => RestoreMode::ReadOnly,
        };
        let spec = ObjectStorageSpec {
            location: Some(BucketLocation {
                url,
                uses_ambient_credentials: self.ambient_credentials,
                ..BucketLocation::default()
            }),
            backup_interval_ms: self.backup_interval.unwrap_or_default().as_millis() as u64,
            restore: restore.into(),
        };
        spec.check().map_err(invalid)?;
        Ok(Some(spec))
    }

    /// Returns the confirmed value, which is empty if there is none.
    pub(crate) fn confirmation(&self) -> String {
        self.confirm.as_deref().unwrap_or_default().trim().to_owned()
    }
}

fn backup_interval(text: &str) -> Result<Duration, String> {
    let interval = values::duration(text)?;
    if !BACKUP_INTERVALS.contains(&interval) {
        return Err("expected a time from 1s to 1h".to_owned());
    }
    Ok(interval)
}

/// Returns the absolute form of a path, without symbolic links. The path does not have to exist.
fn resolve(path: &Path) -> Result<PathBuf, Failure> {
    let absolute = std::path::absolute(path).map_err(Failure::system("resolve a directory"))?;
    let mut resolved = PathBuf::new();
    for component in absolute.components() {
        match component {
            Component::ParentDir => _ = resolved.pop(),
            _ => resolved.push(component),
        }
        if let Ok(target) = resolved.canonicalize() {
            resolved = target;
        }
    }
    Ok(resolved)
}
