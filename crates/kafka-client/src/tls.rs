//! A client's TLS, from PEM text.

use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme,
};

type Chain = Vec<CertificateDer<'static>>;

pub(crate) fn certificates(text: &str) -> Result<Chain, &'static str> {
    let all =
        CertificateDer::pem_slice_iter(with_lines(text).as_bytes()).collect::<Result<Vec<_>, _>>();
    all.ok()
        .filter(|it| !it.is_empty())
        .ok_or("holds no certificate in PEM form; JKS and PKCS #12 are not read")
}

pub(crate) fn key(text: &str) -> Result<PrivateKeyDer<'static>, &'static str> {
    PrivateKeyDer::from_pem_slice(with_lines(text).as_bytes())
        .map_err(|_| "holds no unencrypted private key in PEM form")
}

/// PEM in a properties file has mostly lost its line breaks.
fn with_lines(text: &str) -> String {
    let parts = text.split("-----").map(|part| {
        match part.starts_with("BEGIN ") || part.starts_with("END ") {
            true => format!("\n-----{part}-----\n"),
            false => part.split_whitespace().collect(),
        }
    });
    parts.collect()
}

/// Without `trusted`, the system's authorities are.
pub(crate) fn config(
    trusted: Option<Chain>,
    identity: Option<(Chain, PrivateKeyDer<'static>)>,
    checks_name: bool,
) -> Result<Arc<ClientConfig>, String> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(
        trusted.unwrap_or_else(|| rustls_native_certs::load_native_certs().certs),
    );
    let chains =
        WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone()).build();
    let chains = chains.map_err(|_| "no usable authority is trusted: set ssl.ca.location")?;
    let builder = ClientConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring supports TLS 1.2 and 1.3");
    let builder = match checks_name {
        true => builder.with_webpki_verifier(chains),
        false => builder.dangerous().with_custom_certificate_verifier(Arc::new(AnyName(chains))),
    };
    Ok(Arc::new(match identity {
        None => builder.with_no_client_auth(),
        Some((chain, key)) => builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| format!("the client's certificate and key are unusable: {error}"))?,
    }))
}

/// Checks all but the name, which is checked last.
#[derive(Debug)]
struct AnyName(Arc<WebPkiServerVerifier>);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        rest: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        match self.0.verify_server_cert(leaf, rest, name, ocsp, now) {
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
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls12_signature(message, leaf, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        self.0.verify_tls13_signature(message, leaf, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_verify_schemes()
    }
}
