//! The bucket that a cluster uses, and what that means for each topic.

use std::ops::RangeInclusive;
use std::time::Duration;

use sha2::{Digest, Sha256};

pub use crate::proto::attached_bucket::Mode as BucketMode;
pub use crate::proto::object_storage_problem::Reason as ProblemReason;
pub use crate::proto::{
    AttachedBucket, BackupObjectId, BucketLocation, ObjectStorageProblem, ObjectStorageReport,
    ObjectStorageSpec, ObjectStorageStatus, RestoreMode, RestorePoint, RestoreState,
};
use crate::settings::{RemoteStorage, is_internal_topic, remote_storage};
use crate::{ClusterState, FormatLevel, Topic};

/// The format level that a cluster needs before it may use object storage.
pub const OBJECT_STORAGE_LEVEL: FormatLevel = FormatLevel::V2;
pub const DEFAULT_BACKUP_INTERVAL: Duration = Duration::from_secs(10);
/// Each backup rewrites the owner record, and GCS allows about one write a second to a key.
pub const BACKUP_INTERVALS: RangeInclusive<Duration> =
    Duration::from_secs(1)..=Duration::from_secs(3600);
const MAX_URL_BYTES: usize = 512;

/// What the replicas of one topic do with the bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tiering {
    /// The cluster has no bucket.
    #[default]
    Off,
    /// Records are uploaded and backed up, and replicas may drop those that the bucket has.
    Active,
    /// Nothing more is uploaded. The history in the bucket stays readable until it expires.
    Frozen,
    /// The history that only the bucket has is deleted.
    Discarding,
}

impl Tiering {
    /// Whether the cluster has a bucket, and uploads nothing of the topic.
    pub fn is_opted_out(self) -> bool {
        matches!(self, Tiering::Frozen | Tiering::Discarding)
    }
}

impl ClusterState {
    pub fn bucket(&self) -> Option<&AttachedBucket> {
        self.bucket.as_deref()
    }

    pub fn restore_state(&self) -> RestoreState {
        self.restore
    }

    /// Whether the cluster is a drill, which rejects producers.
    pub fn is_read_only(&self) -> bool {
        self.bucket().is_some_and(|bucket| bucket.mode() == BucketMode::ReadOnly)
    }

    pub fn tiering(&self, topic: &Topic) -> Tiering {
        let Some(bucket) = self.bucket() else { return Tiering::Off };
        match bucket.mode() {
            BucketMode::Discarding => Tiering::Discarding,
            BucketMode::ReadOnly | BucketMode::Draining => Tiering::Frozen,
            // A restore needs the state of all transactions to keep any of them whole.
            BucketMode::ReadWrite if is_internal_topic(&topic.name) => Tiering::Active,
            BucketMode::ReadWrite => match remote_storage(&self.spec.config, &topic.config) {
                RemoteStorage::Enabled => Tiering::Active,
                RemoteStorage::Disabled => Tiering::Frozen,
                RemoteStorage::Deleted => Tiering::Discarding,
            },
        }
    }
}

impl AttachedBucket {
    pub fn url(&self) -> &str {
        self.location.as_ref().map_or("", |location| &location.url)
    }
}

impl ObjectStorageSpec {
    pub fn url(&self) -> &str {
        self.location.as_ref().map_or("", |location| &location.url)
    }

    pub fn backup_interval(&self) -> Duration {
        match self.backup_interval_ms {
            0 => DEFAULT_BACKUP_INTERVAL,
            interval_ms => Duration::from_millis(interval_ms),
        }
    }

    pub fn check(&self) -> Result<(), String> {
        if parse_bucket_url(self.url())? != self.url() {
            return Err("a bucket's URL must not end in a slash".to_owned());
        }
        if !BACKUP_INTERVALS.contains(&self.backup_interval()) {
            return Err("the backup interval must be from 1s to 1h".to_owned());
        }
        Ok(())
    }
}

/// Checks a bucket's URL as an administrator typed it, and returns the form that identifies the
/// bucket. No error quotes the URL, which may hold a secret by mistake.
pub fn parse_bucket_url(text: &str) -> Result<String, String> {
    let expected = "a bucket's URL is s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, \
                    az://CONTAINER/PREFIX or file:///DIRECTORY";
    let (scheme, rest) = text.trim().split_once("://").ok_or(expected)?;
    let (scheme, rest) = (scheme.to_ascii_lowercase(), rest.trim_end_matches('/'));
    if rest.len() > MAX_URL_BYTES {
        return Err(format!("a bucket's URL has at most {MAX_URL_BYTES} bytes"));
    }
    let path = match scheme.as_str() {
        "file" => rest.strip_prefix('/').ok_or("a file:// URL needs an absolute path")?,
        "s3" | "gs" | "az" => {
            let is_allowed =
                |letter: char| letter.is_ascii_alphanumeric() || "-_.=/".contains(letter);
            if !rest.chars().all(is_allowed) {
                return Err(
                    "a bucket's name and prefix may have only letters, digits and - _ . = /. \
                            Credentials, the endpoint and the region are not part of its URL"
                        .to_owned(),
                );
            }
            rest
        }
        _ => return Err(expected.to_owned()),
    };
    if path.split('/').any(|part| matches!(part, "" | "." | "..")) {
        return Err("no part of a bucket's URL may be empty, \".\" or \"..\"".to_owned());
    }
    Ok(format!("{scheme}://{rest}"))
}

/// Returns the name of the file that holds a bucket's credentials, as a JSON object of strings. It
/// depends on the URL, so that the attached bucket keeps its credentials while another is declared.
pub fn credentials_file(url: &str) -> String {
    format!("object-storage-{}.json", url_digest(url))
}

/// Returns 16 hexadecimal digits that stand for a bucket's URL.
pub fn url_digest(url: &str) -> String {
    let digest = Sha256::digest(url);
    format!("{:016x}", u64::from_be_bytes(*digest.first_chunk().expect("a digest has 32 bytes")))
}

impl ObjectStorageProblem {
    pub fn new(reason: ProblemReason, message: impl Into<String>) -> ObjectStorageProblem {
        let (reason, message) = (reason.into(), message.into());
        ObjectStorageProblem { reason, message, confirmation: String::new() }
    }

    /// Returns the message together with any value that confirms the way out, as for a log.
    pub fn describe(&self) -> String {
        match self.confirmation.as_str() {
            "" => self.message.clone(),
            value => format!("{}. The confirmation is {value}", self.message),
        }
    }

    pub fn confirmed_by(self, confirmation: String) -> ObjectStorageProblem {
        ObjectStorageProblem { confirmation, ..self }
    }
}

impl ProblemReason {
    /// Returns the reason as status conditions name it, such as `BucketInUse`.
    pub fn camel_case_name(self) -> String {
        let capitalize = |word: &str| word[..1].to_owned() + &word[1..].to_ascii_lowercase();
        self.as_str_name().split('_').map(capitalize).collect()
    }

    /// Whether the problem lasts until an administrator acts.
    pub fn needs_administrator(self) -> bool {
        use ProblemReason::{
            AwaitingUpgrade, BackupIncomplete, BucketUnavailable, Detaching, WatchingOwner,
        };
        !matches!(
            self,
            BucketUnavailable | WatchingOwner | BackupIncomplete | AwaitingUpgrade | Detaching
        )
    }
}
