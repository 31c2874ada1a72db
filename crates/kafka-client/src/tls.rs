//! Builds a client's TLS configuration from PEM text.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

type Chain = Vec<CertificateDer<'static>>;

pub(crate) fn parse_certificates(text: &str) -> Result<Chain, &'static str> {
    let pem = restore_line_breaks(text);
    let parsed: Result<Chain, _> = CertificateDer::pem_slice_iter(pem.as_bytes()).collect();
    match parsed {
        Ok(certificates) if !certificates.is_empty() => Ok(certificates),
        _ => Err("holds no certificate in PEM form; JKS and PKCS #12 are not read"),
    }
}

pub(crate) fn parse_private_key(text: &str) -> Result<PrivateKeyDer<'static>, &'static str> {
    PrivateKeyDer::from_pem_slice(restore_line_breaks(text).as_bytes())
        .map_err(|_| "holds no unencrypted private key in PEM form")
}

/// Restores the line breaks around PEM's markers, which a value in a properties file usually lacks.
fn restore_line_breaks(text: &str) -> String {
    let parts = text.split("-----").map(|part| {
        match part.starts_with("BEGIN ") || part.starts_with("END ") {
            true => format!("\n-----{part}-----\n"),
            false => part.split_whitespace().collect(),
        }
    });
    parts.collect()
}

/// If `trusted` is `None`, the system's certificate authorities are trusted.
pub(crate) fn client_config(
    trusted: Option<Chain>,
    identity: Option<(Chain, PrivateKeyDer<'static>)>,
    verify_hostname: bool,
) -> Result<Arc<ClientConfig>, String> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    let trusted = trusted.unwrap_or_else(|| rustls_native_certs::load_native_certs().certs);
    roots.add_parsable_certificates(trusted);
    let verifier =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
    let verifier =
        verifier.map_err(|_| "no usable certificate authority is trusted: set ssl.ca.location")?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring supports TLS 1.2 and 1.3");
    let builder = match verify_hostname {
        true => builder.with_webpki_verifier(verifier),
        false => builder
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(AnyHostnameVerifier(verifier))),
    };
    Ok(Arc::new(match identity {
        None => builder.with_no_client_auth(),
        Some((chain, key)) => builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| format!("the client's certificate and key are unusable: {error}"))?,
    }))
}

/// Verifies everything but the host name. The inner verifier checks the name last, so an error
/// about the name means that all other checks passed.
#[derive(Debug)]
struct AnyHostnameVerifier(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyHostnameVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.0.verify_server_cert(leaf, intermediates, name, ocsp, now) {
            Err(rustls::Error::InvalidCertificate(
                CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
            )) => Ok(ServerCertVerified::assertion()),
            verified => verified,
        }
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, leaf, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, leaf, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
