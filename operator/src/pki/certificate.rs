//! Issues certificates, and reads them back.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use millrace_metadata::access::{Fingerprint, fingerprint};
use millrace_rpc::{PeerRole, SecurityError};
use rcgen::ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, date_time_ymd,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use x509_parser::extensions::GeneralName;
use x509_parser::parse_x509_certificate;

use super::CaPurpose;
use crate::clock::Time;

pub(super) const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const AUTHORITY_LIFETIME: Duration = DAY.saturating_mul(10 * 365);
const LEAF_LIFETIME: Duration = DAY.saturating_mul(365);
/// Renewing this early lets the operator be down for eight months before a certificate expires.
const RENEW_AFTER: Duration = DAY.saturating_mul(120);
/// Certificates are backdated for nodes whose clocks are behind.
const BACKDATE: Duration = DAY;

/// A certificate and its key, in PEM. This type has no `Debug`, so that no key can reach a log.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Credential {
    pub certificate: String,
    pub key: String,
}

/// No message quotes the input, which may contain a key.
#[derive(Debug, thiserror::Error)]
pub(crate) enum CertificateError {
    #[error("it holds no certificate in PEM form")]
    NoCertificate,
    #[error("it holds no usable private key in PEM form")]
    NoKey,
    #[error("the key does not match the certificate")]
    WrongKey,
    #[error("it cannot sign")]
    Issue(#[from] rcgen::Error),
    #[error(transparent)]
    Use(#[from] SecurityError),
}

#[derive(Clone, Copy)]
pub(crate) enum Subject<'a> {
    /// Valid as both a server and a client certificate.
    Component(PeerRole),
    /// Valid only as a server certificate, for these names and addresses.
    Listener(&'a BTreeSet<String>),
    /// Valid only as a client certificate, so that no user can pose as a broker.
    User(&'a str),
}

impl Subject<'_> {
    fn common_name(&self) -> &str {
        match self {
            Self::Component(role) => role.dns_name(),
            Self::Listener(_) => "Millrace brokers",
            Self::User(name) => name,
        }
    }

    fn hosts(&self) -> BTreeSet<String> {
        match self {
            Self::Component(role) => [role.dns_name().to_owned()].into(),
            Self::Listener(hosts) => (*hosts).clone(),
            Self::User(_) => BTreeSet::new(),
        }
    }
}

/// The fields of the first certificate in a PEM text.
#[derive(Debug)]
pub(crate) struct CertificateInfo {
    pub issued: Timestamp,
    pub expires: Timestamp,
    pub hosts: BTreeSet<String>,
    pub fingerprint: Fingerprint,
    common_name: Option<String>,
}

impl CertificateInfo {
    pub(crate) fn of(pem: &str) -> Result<Self, CertificateError> {
        Self::read(pem).ok_or(CertificateError::NoCertificate)
    }

    pub(super) fn is_valid_by_every_clock(&self, now: Time) -> bool {
        self.issued <= now.earliest + BACKDATE && now.latest < self.expires
    }

    /// Whether the certificate needs renewal. That is always so if no clock accepts it. If it is
    /// merely old, or lives too long because it was issued while clocks disagreed, the time must be
    /// confirmed.
    fn is_due(&self, now: Time) -> bool {
        let is_invalid = self.expires <= now.earliest || now.latest + BACKDATE < self.issued;
        let is_old = self.issued < now.earliest - RENEW_AFTER;
        let lives_too_long = now.latest + LEAF_LIFETIME + BACKDATE < self.expires;
        is_invalid || (now.is_confirmed() && (is_old || lives_too_long))
    }

    fn read(pem: &str) -> Option<Self> {
        let der = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
        let (_, parsed) = parse_x509_certificate(&der).ok()?;
        let host = |name: &GeneralName| match *name {
            GeneralName::DNSName(name) => Some(name.to_owned()),
            GeneralName::IPAddress(bytes) => {
                let short = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
                Some(short.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
            }
            _ => None,
        };
        let names = parsed.subject_alternative_name().ok()?;
        let common_name = parsed.subject().iter_common_name().next();
        let at = |second| Timestamp::from_second(second).unwrap_or(Timestamp::MAX);
        Some(Self {
            issued: at(parsed.validity().not_before.timestamp() + BACKDATE.as_secs() as i64),
            expires: at(parsed.validity().not_after.timestamp()),
            hosts: names
                .iter()
                .flat_map(|extension| &extension.value.general_names)
                .filter_map(host)
                .collect(),
            fingerprint: fingerprint(&der),
            common_name: common_name.and_then(|name| name.as_str().ok()).map(str::to_owned),
        })
    }
}

pub(crate) fn new_authority(
    cluster: &str,
    purpose: CaPurpose,
    now: Time,
) -> Result<Credential, CertificateError> {
    // Each CA gets a unique name. Some clients look for an issuer by name alone, and would pick its
    // predecessor.
    let name = format!("Millrace {} CA {:016x}", purpose.as_str(), millrace_runtime::random_u64());
    let mut params = parameters(&name, now.earliest, now.latest + AUTHORITY_LIFETIME);
    params.distinguished_name.push(DnType::OrganizationName, cluster);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let key = KeyPair::generate()?;
    Ok(Credential { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
}

impl Credential {
    /// Signs a certificate with this CA. It is valid by every clock, but does not outlive the CA.
    pub(crate) fn issue(&self, subject: Subject, now: Time) -> Result<Self, CertificateError> {
        let expires = self.check()?.expires.min(now.latest + LEAF_LIFETIME);
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let mut params = parameters(subject.common_name(), now.earliest, expires);
        params.subject_alt_names =
            CertificateParams::new(Vec::from_iter(subject.hosts()))?.subject_alt_names;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = match subject {
            Subject::Component(_) => vec![ServerAuth, ClientAuth],
            Subject::Listener(_) => vec![ServerAuth],
            Subject::User(_) => vec![ClientAuth],
        };
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        Ok(Self { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }

    /// Whether this certificate can stay: it is intact, is for that subject, has that signer, and
    /// is not due.
    pub(crate) fn is_usable_for(&self, subject: Subject, signer: &Credential, now: Time) -> bool {
        self.check().is_ok_and(|info| {
            !info.is_due(now)
                && info.common_name.as_deref() == Some(subject.common_name())
                && info.hosts.is_superset(&subject.hosts())
                && self.verify(signer).is_some()
        })
    }

    /// Checks that a TLS server could be started with this certificate and key.
    pub(crate) fn check(&self) -> Result<CertificateInfo, CertificateError> {
        let info = CertificateInfo::of(&self.certificate)?;
        let chain = CertificateDer::pem_slice_iter(self.certificate.as_bytes());
        let chain = chain.collect::<Result<_, _>>().map_err(|_| CertificateError::NoCertificate)?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes());
        let key = key.map_err(|_| CertificateError::NoKey)?;
        match CertifiedKey::from_der(chain, key, &millrace_rpc::pem::provider()) {
            Ok(_) => Ok(info),
            Err(rustls::Error::InconsistentKeys(_)) => Err(CertificateError::WrongKey),
            Err(rustls::Error::InvalidCertificate(_)) => Err(CertificateError::NoCertificate),
            Err(_) => Err(CertificateError::NoKey),
        }
    }

    fn verify(&self, signer: &Credential) -> Option<()> {
        let der = |credential: &Credential| {
            CertificateDer::from_pem_slice(credential.certificate.as_bytes()).ok()
        };
        let (leaf, signer) = (der(self)?, der(signer)?);
        let (_, signer) = parse_x509_certificate(&signer).ok()?;
        parse_x509_certificate(&leaf).ok()?.1.verify_signature(Some(signer.public_key())).ok()
    }
}

/// Drops everything else that a user's PEM text holds, such as a key.
pub(crate) fn only_certificates(pem: &str) -> String {
    const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
    const END: &str = "-----END CERTIFICATE-----";
    let bodies = pem.split(BEGIN).skip(1).filter_map(|rest| Some(rest.split_once(END)?.0));
    let blocks =
        bodies.filter(|body| !body.contains('-')).map(|body| format!("{BEGIN}{body}{END}\n"));
    blocks.filter(|block| CertificateInfo::of(block).is_ok()).collect()
}

fn parameters(name: &str, now: Timestamp, expires: Timestamp) -> CertificateParams {
    let date = |at: Timestamp| date_time_ymd(1970, 1, 1) + at.as_duration().unsigned_abs();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (date(now) - BACKDATE, date(expires));
    params
}
