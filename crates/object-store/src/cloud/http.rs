//! The HTTP client that the library sends its requests through.
//!
//! It turns every failure into a [`BucketError`] before the library sees it. The library would report a
//! missing bucket as a missing object, and would log responses, which can echo a credential.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use millrace_bucket::{BucketError, BucketResult};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};

use super::errors::{from_response, from_transport};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// S3 closes a connection that has been idle for about 20 seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_IDLE_CONNECTIONS: usize = 32;
/// An error's code is near the start of its response.
const MAX_ERROR_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Connector(ClientConfig);

impl Connector {
    /// Trusts the public roots that are compiled in, the system's roots, and `ca_certificates`.
    pub(super) fn new(ca_certificates: Option<&str>) -> BucketResult<Connector> {
        let mut roots = RootCertStore { roots: webpki_roots::TLS_SERVER_ROOTS.to_vec() };
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        if let Some(pem) = ca_certificates {
            let certificates = CertificateDer::pem_slice_iter(pem.as_bytes()).map_while(Result::ok);
            let (added_count, _) = roots.add_parsable_certificates(certificates);
            if added_count == 0 {
                let text = "ca.crt holds no certificate in PEM form";
                return Err(BucketError::Misconfigured(text.to_owned()));
            }
        }
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .expect("ring supports TLS 1.2 and 1.3");
        Ok(Connector(builder.with_root_certificates(roots).with_no_client_auth()))
    }
}

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let allows_http = options.get_config_value(&ClientConfigKey::AllowHttp);
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(self.0.clone())
            .https_only(allows_http.as_deref() != Some("true"))
            // Large transfers are faster on a connection each than multiplexed on one.
            .http1_only()
            // A redirect would carry a session token to another host.
            .redirect(reqwest::redirect::Policy::none())
            .connect_timeout(CONNECT_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .user_agent(concat!("millrace/", env!("CARGO_PKG_VERSION")))
            .build()
            .map_err(|error| object_store::Error::Generic {
                store: "HTTP",
                source: error.into(),
            })?;
        Ok(HttpClient::new(Service(client)))
    }
}

#[derive(Debug)]
struct Service(reqwest::Client);

#[async_trait::async_trait]
impl HttpService for Service {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let method = request.method().clone();
        let error = match self.0.call(request).await {
            Ok(response) if response.status().is_success() => return Ok(response),
            Ok(response) => {
                let (head, body) = response.into_parts();
                match read_start(body).await {
                    Ok(body) => from_response(&method, head.status, &head.headers, &body),
                    Err(error) => from_transport(&error),
                }
            }
            Err(error) => from_transport(&error),
        };
        // The library retries the first kind, and not the second. If a conditional write has taken
        // effect, its retry fails the condition, which callers must expect of any write.
        let kind = match error {
            BucketError::Unavailable(_) => HttpErrorKind::Request,
            _ => HttpErrorKind::Unknown,
        };
        Err(HttpError::new(kind, error))
    }
}

async fn read_start(body: HttpResponseBody) -> Result<String, HttpError> {
    let (mut chunks, mut start) = (body.bytes_stream(), Vec::new());
    while start.len() < MAX_ERROR_BYTES
        && let Some(chunk) = chunks.next().await
    {
        start.extend_from_slice(&chunk?);
    }
    Ok(String::from_utf8_lossy(&start).into_owned())
}
