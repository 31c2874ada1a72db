//! Parses PEM files into the types of rustls, with errors that name the file.

use std::sync::Arc;

use encoding_rs::UTF_8;
use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::SecurityError;

pub const CERTIFICATE_FILE: &str = "tls.crt";
pub const KEY_FILE: &str = "tls.key";

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Returns the certificates in `pem`, of which there must be at least one.
pub fn certificates(
    file: &'static str,
    pem: &[u8],
) -> Result<Vec<CertificateDer<'static>>, SecurityError> {
    let (text, ..) = UTF_8.decode(pem);
    match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err(invalid_file(file, "it holds no certificate in PEM form")),
    }
}

pub fn roots(file: &'static str, pem: &[u8]) -> Result<Arc<RootCertStore>, SecurityError> {
    let mut roots = RootCertStore::empty();
    for root in certificates(file, pem)? {
        roots.add(root).map_err(|error| invalid_file(file, error))?;
    }
    Ok(Arc::new(roots))
}

pub fn key(pem: &[u8]) -> Result<PrivateKeyDer<'static>, SecurityError> {
    let (text, ..) = UTF_8.decode(pem);
    PrivateKeyDer::from_pem_slice(text.as_bytes())
        .map_err(|_| invalid_file(KEY_FILE, "it holds no private key in PEM form"))
}

/// Explains why rustls rejected a certificate and its key.
pub fn key_error(error: rustls::Error) -> SecurityError {
    match error {
        rustls::Error::InconsistentKeys(_) => {
            invalid_file(KEY_FILE, format!("it is not the key of {CERTIFICATE_FILE}"))
        }
        other => invalid_file(KEY_FILE, other),
    }
}

pub fn invalid_file(file: &'static str, reason: impl ToString) -> SecurityError {
    SecurityError::Invalid { file, reason: reason.to_string() }
}
