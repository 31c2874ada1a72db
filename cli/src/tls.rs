//! The flags that secure gRPC.

use std::path::PathBuf;

use millrace_rpc::{PeerRole, Security};

use crate::failure::Failure;

#[derive(Debug, clap::Args)]
pub(crate) struct TlsFlags {
    /// Folder of ca.crt, tls.crt and tls.key, for mutual TLS among brokers and coordinators
    #[arg(long, value_name = "DIR")]
    pub(crate) tls_dir: Option<PathBuf>,
    /// Allow gRPC off loopback without TLS: whoever can reach it controls the cluster
    #[arg(long, conflicts_with = "tls_dir")]
    insecure: bool,
}

impl TlsFlags {
    /// `exposed` is the first flag, if any, that puts gRPC off loopback.
    pub(crate) fn security(
        &self,
        role: PeerRole,
        exposed: Option<&str>,
    ) -> Result<Security, Failure> {
        match (&self.tls_dir, exposed) {
            (Some(folder), _) => Some(Security::from_dir(folder)?)
                .filter(|security| security.has_role(role))
                .ok_or(Failure::WrongRole(role)),
            (None, Some(flag)) if !self.insecure => Err(Failure::Usage(format!(
                "{flag} is not on loopback: pass --tls-dir, or --insecure on a trusted network"
            ))),
            (None, _) => Ok(Security::insecure()),
        }
    }
}
