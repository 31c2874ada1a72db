//! The configuration files for the Java client and for librdkafka.

use millrace_crds::{ListenerStatus, StreamCluster, properties};

use super::credentials::Credentials;
use crate::objects::secret::{CA, TLS};

const MECHANISM: &str = "SCRAM-SHA-512";

/// The listener that a client connects to, and the CAs that it trusts.
pub(super) struct Destination<'a> {
    pub listener: &'a ListenerStatus,
    /// The CAs of every listener that the user could use, so that switching needs only another
    /// address.
    pub authorities: String,
}

impl<'a> Destination<'a> {
    /// `authorities` is the cluster's own bundle.
    pub(super) fn new(
        cluster: &StreamCluster,
        listener: &'a ListenerStatus,
        mut authorities: String,
    ) -> Self {
        let all = cluster.status.iter().flat_map(|status| &status.listeners);
        let usable = all.filter(|other| other.authentication == listener.authentication);
        for own in usable.filter_map(|other| other.own_ca.as_ref()) {
            if !authorities.contains(own) {
                authorities += own;
            }
        }
        Self { listener, authorities }
    }

    /// No CA is needed without TLS, or if the system's root certificates apply.
    fn needs_authorities(&self) -> bool {
        self.listener.tls && self.listener.own_ca.as_deref() != Some("")
    }

    fn shared_settings(&self, credentials: &Credentials) -> Vec<(&'static str, String)> {
        let protocol = match (credentials, self.listener.tls) {
            (Credentials::Password(_), true) => "SASL_SSL",
            (Credentials::Password(_), false) => "SASL_PLAINTEXT",
            (Credentials::Certificate { .. }, _) => "SSL",
        };
        vec![
            ("bootstrap.servers", self.listener.bootstrap_servers.clone()),
            ("security.protocol", protocol.into()),
        ]
    }
}

/// The Java properties are self-contained: they name no other file.
pub(super) fn java(user: &str, credentials: &Credentials, destination: &Destination) -> String {
    let mut settings = destination.shared_settings(credentials);
    match credentials {
        Credentials::Password(password) => {
            let jaas = properties::jaas(user, password);
            settings.extend([("sasl.mechanism", MECHANISM.into()), ("sasl.jaas.config", jaas)]);
        }
        Credentials::Certificate { leaf, .. } => settings.extend([
            ("ssl.keystore.type", "PEM".into()),
            ("ssl.keystore.certificate.chain", leaf.certificate.clone()),
            ("ssl.keystore.key", leaf.key.clone()),
        ]),
    }
    if destination.needs_authorities() {
        settings.push(("ssl.truststore.type", "PEM".into()));
        settings.push(("ssl.truststore.certificates", destination.authorities.clone()));
    }
    properties::java(settings)
}

/// A value cannot span lines here, so certificates are named by file, in `directory`.
pub(super) fn librdkafka(
    user: &str,
    credentials: &Credentials,
    destination: &Destination,
    directory: Option<&str>,
) -> String {
    let directory =
        directory.map(|path| format!("{}/", path.trim_end_matches('/'))).unwrap_or_default();
    let mut settings = destination.shared_settings(credentials);
    match credentials {
        Credentials::Password(password) => settings.extend([
            ("sasl.mechanism", MECHANISM.into()),
            ("sasl.username", user.into()),
            ("sasl.password", password.clone()),
        ]),
        Credentials::Certificate { .. } => settings.extend([
            ("ssl.certificate.location", format!("{directory}{TLS}.crt")),
            ("ssl.key.location", format!("{directory}{TLS}.key")),
        ]),
    }
    if destination.needs_authorities() {
        settings.push(("ssl.ca.location", format!("{directory}{CA}")));
    }
    settings.iter().map(|(key, value)| format!("{key}={value}\n")).collect()
}
