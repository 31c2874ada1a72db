//! Builds the library's client for one set of credentials, and maps keys and versions to its own.

use std::str::FromStr;
use std::time::Duration;

use millrace_bucket::{BucketError, BucketResult, Version};
use object_store::aws::{AmazonS3Builder, S3ConditionalPut};
use object_store::azure::MicrosoftAzureBuilder;
use object_store::gcp::GoogleCloudStorageBuilder;
use object_store::path::Path;
use object_store::{BackoffConfig, ClientOptions, ObjectStore, RetryConfig};

use super::http::Connector;
use super::settings::{Cloud, Settings};
use crate::{check_key, invalid_key};

/// Callers have their own retry loops. These retries only hide a closed connection or a single 503.
const RETRIES: RetryConfig = RetryConfig {
    backoff: BackoffConfig {
        init_backoff: Duration::from_millis(50),
        max_backoff: Duration::from_millis(500),
        base: 3.0,
    },
    max_retries: 2,
    retry_timeout: Duration::from_secs(3),
};

pub(super) struct Store {
    pub(super) client: Box<dyn ObjectStore>,
    cloud: Cloud,
    prefix: String,
}

impl Store {
    /// This blocks, because it reads files.
    pub(super) fn build(settings: &Settings) -> BucketResult<Store> {
        let connector = Connector::new(settings.ca_certificates.as_deref())?;
        // The library's errors can quote the value that it could not parse.
        let client = build_client(settings, connector).map_err(|_| {
            let text = match settings.cloud {
                Cloud::Aws => "one of the AWS_* values is malformed or incomplete",
                Cloud::Google => "the service account's key is unreadable, or is not a JSON key",
                Cloud::Azure => "one of the AZURE_* values is malformed or incomplete",
            };
            BucketError::AccessDenied(text.to_owned())
        })?;
        Ok(Store { client, cloud: settings.cloud, prefix: settings.prefix.clone() })
    }

    pub(super) fn path(&self, key: &str) -> BucketResult<Path> {
        check_key(key)?;
        Path::parse(format!("{}{key}", self.prefix)).map_err(|_| invalid_key(key))
    }

    pub(super) fn key(&self, path: &Path) -> BucketResult<String> {
        match path.as_ref().strip_prefix(&self.prefix) {
            Some(key) => Ok(key.to_owned()),
            None => {
                Err(BucketError::Misconfigured("the store ignores a listing's prefix".to_owned()))
            }
        }
    }

    /// Keeps only the field that the store's conditions use. Stores do not report the other field in
    /// the same way for a read and for a write.
    pub(super) fn version(&self, e_tag: Option<String>, version: Option<String>) -> Version {
        match self.cloud {
            Cloud::Aws | Cloud::Azure => Version { e_tag, version: None },
            Cloud::Google => Version { e_tag: None, version },
        }
    }
}

fn build_client(
    settings: &Settings,
    connector: Connector,
) -> object_store::Result<Box<dyn ObjectStore>> {
    // Every default endpoint uses HTTPS, so plain HTTP is always an administrator's choice.
    let options = ClientOptions::new().with_allow_http(true);
    Ok(match settings.cloud {
        Cloud::Aws => Box::new(
            configure(settings, AmazonS3Builder::with_config)
                .with_bucket_name(&settings.bucket)
                .with_conditional_put(S3ConditionalPut::ETagMatch)
                .with_client_options(options)
                .with_http_connector(connector)
                .with_retry(RETRIES)
                .build()?,
        ),
        Cloud::Google => Box::new(
            configure(settings, GoogleCloudStorageBuilder::with_config)
                .with_bucket_name(&settings.bucket)
                .with_client_options(options)
                .with_http_connector(connector)
                .with_retry(RETRIES)
                .build()?,
        ),
        Cloud::Azure => Box::new(
            configure(settings, MicrosoftAzureBuilder::with_config)
                .with_container_name(&settings.bucket)
                .with_client_options(options)
                .with_http_connector(connector)
                .with_retry(RETRIES)
                .build()?,
        ),
    })
}

/// Returns a builder that has each variable which the library knows.
fn configure<Builder: Default, Key: FromStr>(
    settings: &Settings,
    with_config: fn(Builder, Key, String) -> Builder,
) -> Builder {
    let mut builder = Builder::default();
    for (name, value) in &settings.variables {
        if let Ok(key) = name.to_ascii_lowercase().parse() {
            builder = with_config(builder, key, value.clone());
        }
    }
    builder
}
