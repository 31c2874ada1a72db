//! The flags that secure gRPC.

use std::path::PathBuf;

use millrace_rpc::{PeerRole, Security};

use crate::failure::Failure;

#[derive(Debug, clap::Args)]
pub(crate) struct TlsFlags {
    /// The directory with ca.crt, tls.crt and tls.key, for mutual TLS between brokers and
    /// coordinators
    #[arg(long, value_name = "DIR")]
    pub(crate) tls_dir: Option<PathBuf>,
    /// Allow gRPC without TLS on other addresses than loopback. Anyone who can reach it controls
    /// the cluster
    #[arg(long, conflicts_with = "tls_dir")]
    insecure: bool,
}

impl TlsFlags {
    /// `exposed` names the first flag, if any, that has a gRPC address other than loopback.
    pub(crate) fn security(
        &self,
        role: PeerRole,
        exposed: Option<&str>,
    ) -> Result<Security, Failure> {
        match (&self.tls_dir, exposed) {
            (Some(directory), _) => {
                let security = Security::from_dir(directory)?;
                if !security.has_role(role) {
                    return Err(Failure::WrongRole(role));
                }
                Ok(security)
            }
            (None, Some(flag)) if !self.insecure => Err(Failure::Usage(format!(
                "{flag} is not on loopback: pass --tls-dir, or --insecure on a trusted network"
            ))),
            (None, _) => Ok(Security::insecure()),
        }
    }
}
