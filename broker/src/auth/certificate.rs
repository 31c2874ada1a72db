//! Finds the user of a client's certificate.
//!
//! This happens in the TLS handshake, where a rejection reaches the client as an alert. If the connection
//! merely closed, the client would retry for ever.

use std::sync::{Arc, OnceLock};

use millrace_metadata::ClusterState;
use millrace_metadata::access::{check_user_name, fingerprint};
use rustls::client::danger::HandshakeSignatureValid;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::{CertificateError, DigitallySignedStruct, DistinguishedName, Error, SignatureScheme};

use super::identity::{Identity, Proof};

/// Each connection has its own verifier.
#[derive(Debug)]
pub(crate) struct CertificateVerifier {
    authorities: Arc<dyn ClientCertVerifier>,
    /// If this is present, a certificate must be one that its user has in this image.
    declared: Option<Arc<ClusterState>>,
    /// An identity counts only once the handshake has succeeded, which proves that the client has the key.
    pub(crate) outcome: OnceLock<Result<Identity, CertificateRejection>>,
}

#[derive(Debug)]
pub(crate) struct CertificateRejection {
    pub(crate) user: String,
    pub(crate) reason: String,
}

impl CertificateVerifier {
    pub(crate) fn new(
        authorities: Arc<dyn ClientCertVerifier>,
        declared: Option<Arc<ClusterState>>,
    ) -> CertificateVerifier {
        CertificateVerifier { authorities, declared, outcome: OnceLock::new() }
    }

    fn identify(&self, certificate: &[u8]) -> Result<Identity, CertificateRejection> {
        let user = user_of(certificate)
            .map_err(|reason| CertificateRejection { user: String::new(), reason })?;
        let Some(image) = &self.declared else {
            return Ok(Identity { user, proof: Proof::Irrevocable });
        };
        let identity = Identity { user, proof: Proof::Certificate(fingerprint(certificate)) };
        if !identity.is_valid_in(image) {
            let reason = "the certificate is not one that its user holds now".to_owned();
            return Err(CertificateRejection { user: identity.user, reason });
        }
        Ok(identity)
    }
}

fn user_of(certificate: &[u8]) -> Result<String, String> {
    let parsed = x509_parser::parse_x509_certificate(certificate);
    let (_, parsed) = parsed.map_err(|_| "the certificate cannot be read")?;
    let names: Vec<_> = parsed.subject().iter_common_name().map(|name| name.as_str()).collect();
    let [Ok(name)] = names[..] else {
        return Err("the certificate must have one common name".into());
    };
    check_user_name(name).map(|()| name.to_owned()).map_err(|error| error.to_string())
}

impl ClientCertVerifier for CertificateVerifier {
    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        let verified = self.authorities.verify_client_cert(leaf, chain, now)?;
        match self.outcome.get_or_init(|| self.identify(leaf)) {
            Ok(_) => Ok(verified),
            Err(CertificateRejection { user, .. }) if user.is_empty() => {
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
