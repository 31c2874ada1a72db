//! `spec.objectStorage`, `spec.restore` and `status.objectStorage`.

use millrace_metadata::object_storage::{self as declared, BucketLocation, parse_bucket_url};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::SecretRef;
use crate::duration::parse_duration;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "has(self.credentialsSecretRef) != (has(self.ambientCredentials) && self.ambientCredentials)",
    "message": "set exactly one of credentialsSecretRef and ambientCredentials: true"
}]))]
pub struct ObjectStorage {
    /// The bucket and an optional prefix, which no other cluster may use: `s3://BUCKET/PREFIX`,
    /// `gs://BUCKET/PREFIX` or `az://CONTAINER/PREFIX`.
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^(s3|gs|az)://[-A-Za-z0-9_.=]+(/[-A-Za-z0-9_.=]+)*/?$')",
        "message": "url must be s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX, with only letters, digits and - _ . = in each part"
    }]))]
    pub url: String,
    /// The URL of the store's API, such as `https://minio.storage.svc:9000`. Defaults to the
    /// provider's public endpoint.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512), extend("x-kubernetes-validations" = [{
        "rule": "self.matches('^https?://([-A-Za-z0-9_.]+|\\\\[[0-9A-Fa-f:.]+\\\\])(:[0-9]{1,5})?(/[-A-Za-z0-9_.~/]*)?$')",
        "message": "endpoint must be an http:// or https:// URL without a user, a password or a query"
    }]))]
    pub endpoint: Option<String>,
    /// The region of an S3 bucket, such as `eu-west-1`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^[-A-Za-z0-9_.]{1,64}$"))]
    pub region: Option<String>,
    /// A Secret whose keys are the provider's usual variables: `AWS_ACCESS_KEY_ID`,
    /// `AWS_SECRET_ACCESS_KEY` and optionally `AWS_SESSION_TOKEN`; or `GOOGLE_SERVICE_ACCOUNT_KEY`;
    /// or `AZURE_STORAGE_ACCOUNT_NAME` and `AZURE_STORAGE_ACCOUNT_KEY`. A change of the Secret needs
    /// no restart.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credentials_secret_ref: Option<SecretRef>,
    /// With `true`, the pods get their credentials from the platform, as with workload identity.
    /// Both brokers and coordinators need access to the bucket, so name their service accounts in
    /// `podTemplate` and in `coordinator.podTemplate`.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub ambient_credentials: bool,
    /// A Secret whose `ca.crt` holds the CA of the endpoint's certificate, if that is not a public CA.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_secret_ref: Option<SecretRef>,
    /// The time between backups, which is about how much a restore loses: `1s` to `999s`, `1m` to
    /// `60m`, or `1h`.
    #[serde(default = "default_backup_interval")]
    #[schemars(regex(pattern = "^([1-9][0-9]{0,2}s|([1-9]|[1-5][0-9]|60)m|1h)$"))]
    pub backup_interval: String,
}

fn default_backup_interval() -> String {
    format!("{}s", declared::DEFAULT_BACKUP_INTERVAL.as_secs())
}

impl ObjectStorage {
    /// Converts the field to the coordinator's type.
    pub fn declared(
        &self,
        restore: Option<Restore>,
    ) -> Result<declared::ObjectStorageSpec, String> {
        let location = BucketLocation {
            url: parse_bucket_url(&self.url)?,
            endpoint: self.endpoint.as_deref().unwrap_or_default().trim_end_matches('/').to_owned(),
            region: self.region.clone().unwrap_or_default(),
            uses_ambient_credentials: self.ambient_credentials,
        };
        let interval = parse_duration(&self.backup_interval)
            .ok_or("backupInterval must be a whole number followed by s, m or h")?;
        let restore = match restore.map(|restore| restore.mode) {
            None => declared::RestoreMode::None,
            Some(RestoreMode::TakeOver) => declared::RestoreMode::TakeOver,
            Some(RestoreMode::ReadOnly) => declared::RestoreMode::ReadOnly,
        };
        let spec = declared::ObjectStorageSpec {
            location: Some(location),
            backup_interval_ms: interval.as_millis() as u64,
            restore: restore.into(),
        };
        spec.check()?;
        Ok(spec)
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub struct Restore {
    /// `TakeOver` replaces a lost cluster, and continues its backups. It has no effect once the
    /// cluster has data, so it may stay in the manifest. `ReadOnly` is a drill, which never writes
    /// to the bucket and rejects producers. It lasts for the cluster's life.
    pub mode: RestoreMode,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, PartialEq, Eq)]
pub enum RestoreMode {
    TakeOver,
    ReadOnly,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct ObjectStorageStatus {
    /// The bucket that the cluster uses. It differs from the spec's until a change is safe.
    pub url: String,
    /// Increases whenever a cluster takes the bucket over. It is 0 until the cluster uses the bucket.
    pub generation: i64,
    /// Whether the cluster is a drill, which never writes to the bucket and rejects producers.
    pub read_only: bool,
    /// The time up to which a restore would have every record. While backups succeed, this field
    /// is refreshed only about once a minute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_backup_time: Option<String>,
    /// The first 100 topics that the last complete backup lacks, in whole or in part.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub topics_not_backed_up: Vec<String>,
    /// The number of topics that the last complete backup lacks.
    pub topics_not_backed_up_count: i64,
    /// The number of partitions whose leaders are still loading their records from the bucket.
    pub restoring_partitions: i64,
    /// The time of the backup from which this cluster was restored, if it was.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restored_backup_time: Option<String>,
    /// The approximate size of the remote segments, which hold the topics' history.
    pub history_bytes: i64,
    /// The approximate size of the backup objects, which hold the newest records.
    pub backup_bytes: i64,
    /// What is wrong with object storage now.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<ObjectStorageProblemStatus>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(default)]
pub struct ObjectStorageProblemStatus {
    /// The reason, as conditions and metrics name it.
    pub reason: String,
    /// The cause and the remedies, the least destructive one first.
    pub message: String,
    /// The value of the annotation `millrace.dev/confirm` that confirms the remedy which gives up
    /// data or takes the bucket over. Absent if there is no such remedy.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub confirmation: Option<String>,
}
