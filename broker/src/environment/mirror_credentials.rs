//! The directory of the files with which mirrors authenticate to their sources.

use std::path::PathBuf;
use std::{fs, io};

use millrace_broker_runtime::MirrorCredentials;
use millrace_kafka_client::{Config, ConfigError};
use millrace_metadata::mirror::credentials_file;

#[derive(Debug)]
pub(crate) struct CredentialsDirectory(pub(crate) PathBuf);

impl MirrorCredentials for CredentialsDirectory {
    fn read(&self, mirror: &str) -> io::Result<Vec<u8>> {
        let path = self.0.join(credentials_file(mirror));
        fs::read(&path).map_err(|cause| io::Error::new(cause.kind(), format!("{path:?}: {cause}")))
    }

    fn load(&self, mirror: &str) -> Result<Config, ConfigError> {
        Config::read(&self.0.join(credentials_file(mirror)))
    }
}
