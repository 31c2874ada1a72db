//! Where a broker finds the credentials with which mirrors authenticate to their sources.

use std::fmt::Debug;
use std::io;

use millrace_kafka_client::{Config, ConfigError};

/// Holds one client properties file for each mirror that has credentials. Both methods may block.
pub trait MirrorCredentials: Debug + Send + Sync {
    /// Returns the content of the mirror's file, which shows whether the credentials have changed.
    /// An error names the file.
    fn read(&self, mirror: &str) -> io::Result<Vec<u8>>;

    /// Parses the mirror's file, and loads any certificates that it names.
    fn load(&self, mirror: &str) -> Result<Config, ConfigError>;
}
