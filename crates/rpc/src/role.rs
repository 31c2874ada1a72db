//! The roles that a peer's certificate proves, and authorization by role.

use std::fmt;

use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::ParsedCertificate;
use tonic::{Request, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PeerRole {
    Broker,
    Coordinator,
    Operator,
}

impl PeerRole {
    pub(crate) const ALL: [PeerRole; 3] =
        [PeerRole::Broker, PeerRole::Coordinator, PeerRole::Operator];

    /// The subject alternative name by which a certificate names this role.
    pub const fn dns_name(self) -> &'static str {
        match self {
            PeerRole::Broker => "broker.millrace",
            PeerRole::Coordinator => "coordinator.millrace",
            PeerRole::Operator => "operator.millrace",
        }
    }

    pub(crate) fn server_name(self) -> ServerName<'static> {
        ServerName::try_from(self.dns_name()).expect("a role's name is a DNS name")
    }
}

impl fmt::Display for PeerRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.dns_name().trim_end_matches(".millrace"))
    }
}

/// Succeeds if the caller has one of the `allowed` roles, or if the listener is insecure.
///
/// A request that did not come through a [`crate::GrpcListener`] has no role.
pub fn authorize<T>(request: &Request<T>, allowed: &[PeerRole]) -> Result<(), Status> {
    let roles = request.extensions().get::<PeerRoles>().copied().unwrap_or_default();
    if allowed.iter().any(|&role| roles.contains(role)) {
        return Ok(());
    }
    let names: Vec<_> = allowed.iter().map(|role| role.dns_name()).collect();
    Err(Status::permission_denied(format!("this needs a certificate for {}", names.join(" or "))))
}

/// The roles that one end of a connection has. A listener puts them in each request's extensions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PeerRoles([bool; PeerRole::ALL.len()]);

impl PeerRoles {
    pub(crate) const ALL: PeerRoles = PeerRoles([true; PeerRole::ALL.len()]);

    pub fn only(role: PeerRole) -> PeerRoles {
        PeerRoles(PeerRole::ALL.map(|other| other == role))
    }

    /// Reads the roles from a certificate's DNS names. The caller must have verified the
    /// certificate.
    pub(crate) fn from_certificate(certificate: &CertificateDer<'_>) -> PeerRoles {
        let Ok(parsed) = ParsedCertificate::try_from(certificate) else {
            return PeerRoles::default();
        };
        let is_named =
            |role: PeerRole| rustls::client::verify_server_name(&parsed, &role.server_name());
        PeerRoles(PeerRole::ALL.map(|role| is_named(role).is_ok()))
    }

    pub(crate) fn contains(self, role: PeerRole) -> bool {
        self.0[role as usize]
    }
}
