//! Whose a client's certificate is. That is settled in the handshake, where a refusal reaches the
//! client as an alert: a connection that merely closed would have it try for ever.

use std::sync::{Arc, OnceLock};

use millrace_metadata::ClusterState;
use millrace_metadata::access::{check_user_name, fingerprint};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::caller::{Identity, Proof};

/// For one connection.
#[derive(Debug)]
pub(super) struct Examiner {
    authorities: Arc<dyn ClientCertVerifier>,
    /// With it, a certificate must be one that its user holds there.
    declared: Option<Arc<ClusterState>>,
    /// It counts only once the handshake has succeeded, which proves the key.
    pub(super) outcome: OnceLock<Result<Identity, Refusal>>,
}

#[derive(Debug)]
pub(super) struct Refusal {
    pub(super) user: String,
    pub(super) reason: String,
}

impl Examiner {
    pub(super) fn new(
        authorities: Arc<dyn ClientCertVerifier>,
        declared: Option<Arc<ClusterState>>,
    ) -> Examiner {
        Examiner { authorities, declared, outcome: OnceLock::new() }
    }

    fn identify(&self, certificate: &[u8]) -> Result<Identity, Refusal> {
        let user =
            user_of(certificate).map_err(|reason| Refusal { user: String::new(), reason })?;
        let Some(state) = &self.declared else { return Ok(Identity { user, proof: Proof::Final }) };
        let identity = Identity { user, proof: Proof::Certificate(fingerprint(certificate)) };
        if !identity.holds(state) {
            let reason = "the certificate is not one that its user holds now".to_owned();
            return Err(Refusal { user: identity.user, reason });
        }
        Ok(identity)
    }
}

fn user_of(certificate: &[u8]) -> Result<String, String> {
    let parsed = x509_parser::parse_x509_certificate(certificate);
    let (_, parsed) = parsed.map_err(|_| "the certificate cannot be read")?;
    let names: Vec<_> = parsed.subject().iter_common_name().map(|it| it.as_str()).collect();
    let [Ok(name)] = names[..] else {
        return Err("the certificate must have one common name".into());
    };
    check_user_name(name).map(|()| name.to_owned()).map_err(|error| error.to_string())
}

impl ClientCertVerifier for Examiner {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.authorities.verify_client_cert(leaf, chain, now)?;
        match self.outcome.get_or_init(|| self.identify(leaf)) {
            Ok(_) => Ok(verified),
            Err(Refusal { user, .. }) if user.is_empty() => {
                Err(CertificateError::BadEncoding.into())
            }
            Err(_) => Err(CertificateError::Revoked.into()),
        }
    }

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        self.authorities.root_hint_subjects()
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.authorities.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.authorities.supported_verify_schemes()
    }
}
