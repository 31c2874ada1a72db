//! A cluster's internal certificate authority, and the certificates by which its parts know each
//! other.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use millrace_rpc::{Role, Security, SecurityError};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose, date_time_ymd,
};

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
/// Nothing rotates an authority, so its expiry must never be what stops a cluster.
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(100 * 365);
const LEAF_LIFETIME: Duration = DAY.saturating_mul(365);
/// Leaves the operator eight months in which it may be away.
const RENEW_AFTER: Duration = DAY.saturating_mul(120);
/// For nodes whose clocks are behind.
const BACKDATE: Duration = DAY;

/// A certificate and its key, in PEM.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Credential {
    pub certificate: String,
    pub key: String,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum CertificateError {
    #[error(transparent)]
    Issue(#[from] rcgen::Error),
    #[error(transparent)]
    Use(#[from] SecurityError),
}

pub(crate) fn new_authority(cluster: &str, now: Timestamp) -> Result<Credential, CertificateError> {
    let mut params = parameters(&format!("Millrace {cluster} internal"), now, AUTHORITY_LIFETIME);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let key = KeyPair::generate()?;
    Ok(Credential { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
}

/// A leaf that serves for both ends of a connection.
pub(crate) fn issue(
    authority: &Credential,
    role: Role,
    now: Timestamp,
) -> Result<Credential, CertificateError> {
    let issuer =
        Issuer::from_ca_cert_pem(&authority.certificate, KeyPair::from_pem(&authority.key)?)?;
    let mut params = parameters(role.dns_name(), now, LEAF_LIFETIME);
    params.subject_alt_names = vec![rcgen::SanType::DnsName(role.dns_name().try_into()?)];
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params.use_authority_key_identifier_extension = true;
    let key = KeyPair::generate()?;
    Ok(Credential { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
}

/// Whether a leaf is due for renewal, or was issued by a clock that was far ahead.
pub(crate) fn is_due(issued: Timestamp, now: Timestamp) -> bool {
    issued < now - RENEW_AFTER || issued > now + BACKDATE
}

fn parameters(name: &str, now: Timestamp, lifetime: Duration) -> CertificateParams {
    let now = date_time_ymd(1970, 1, 1) + now.as_duration().unsigned_abs();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (now - BACKDATE, now + lifetime);
    params
}

/// The operator's own leaf for one cluster. It is never stored.
pub(crate) struct Identity {
    pub security: Security,
    authority: Credential,
    issued: Timestamp,
}

impl Identity {
    pub(crate) fn new(authority: &Credential, now: Timestamp) -> Result<Self, CertificateError> {
        let leaf = issue(authority, Role::Operator, now)?;
        let security = Security::from_pem(&authority.certificate, leaf.certificate, leaf.key)?;
        Ok(Self { security, authority: authority.clone(), issued: now })
    }

    pub(crate) fn is_current(&self, authority: &Credential, now: Timestamp) -> bool {
        self.authority == *authority && !is_due(self.issued, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_leaf_has_its_role_and_no_other() {
        let now = Timestamp::now();
        let authority = new_authority("events", now).unwrap();
        let leaf = issue(&authority, Role::Broker, now).unwrap();
        let security =
            Security::from_pem(authority.certificate, leaf.certificate, leaf.key).unwrap();
        assert!(security.has_role(Role::Broker));
        assert!(!security.has_role(Role::Operator));
    }

    #[test]
    fn the_operators_leaf_follows_the_authority_and_the_calendar() {
        let now = Timestamp::now();
        let authority = new_authority("events", now).unwrap();
        let identity = Identity::new(&authority, now).unwrap();
        assert!(identity.is_current(&authority, now + DAY));
        assert!(!identity.is_current(&authority, now + LEAF_LIFETIME / 2));
        assert!(!identity.is_current(&new_authority("events", now).unwrap(), now));
    }
}
