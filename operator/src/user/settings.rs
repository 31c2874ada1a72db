//! The files of settings for Java's client and for librdkafka.

use millrace_crds::{ListenerStatus, StreamCluster, properties};

use super::login::Login;
use crate::objects::secret::{CA, TLS};

const MECHANISM: &str = "SCRAM-SHA-512";

/// Where a client goes, and whom it trusts.
pub(super) struct Destination<'a> {
    pub listener: &'a ListenerStatus,
    /// For every listener that the user could use, so that only the address need be changed.
    pub authorities: String,
}

impl<'a> Destination<'a> {
    /// `authorities` is the cluster's own bundle.
    pub(super) fn new(
        cluster: &StreamCluster,
        listener: &'a ListenerStatus,
        mut authorities: String,
    ) -> Self {
        let all = cluster.status.iter().flat_map(|it| &it.listeners);
        let usable = all.filter(|it| it.authentication == listener.authentication);
        for own in usable.filter_map(|it| it.own_ca.as_ref()) {
            if !authorities.contains(own) {
                authorities += own;
            }
        }
        Self { listener, authorities }
    }

    /// Otherwise there is no certificate, or the system's roots vouch for it.
    fn needs_authorities(&self) -> bool {
        self.listener.tls && self.listener.own_ca.as_deref() != Some("")
    }

    fn shared_settings(&self, login: &Login) -> Vec<(&'static str, String)> {
        let protocol = match (login, self.listener.tls) {
            (Login::Password(_), true) => "SASL_SSL",
            (Login::Password(_), false) => "SASL_PLAINTEXT",
            (Login::Certificate { .. }, _) => "SSL",
        };
        vec![
            ("bootstrap.servers", self.listener.bootstrap_servers.clone()),
            ("security.protocol", protocol.into()),
        ]
    }
}

/// It names no other file.
pub(super) fn java(user: &str, login: &Login, destination: &Destination) -> String {
    let mut settings = destination.shared_settings(login);
    match login {
        Login::Password(password) => {
            let jaas = properties::jaas(user, password);
            settings.extend([("sasl.mechanism", MECHANISM.into()), ("sasl.jaas.config", jaas)]);
        }
        Login::Certificate { leaf, .. } => settings.extend([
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

/// A value cannot span lines here, so certificates are named by file, in `folder`.
pub(super) fn librdkafka(
    user: &str,
    login: &Login,
    destination: &Destination,
    folder: Option<&str>,
) -> String {
    let folder = folder.map(|it| format!("{}/", it.trim_end_matches('/'))).unwrap_or_default();
    let mut settings = destination.shared_settings(login);
    match login {
        Login::Password(password) => settings.extend([
            ("sasl.mechanism", MECHANISM.into()),
            ("sasl.username", user.into()),
            ("sasl.password", password.clone()),
        ]),
        Login::Certificate { .. } => settings.extend([
            ("ssl.certificate.location", format!("{folder}{TLS}.crt")),
            ("ssl.key.location", format!("{folder}{TLS}.key")),
        ]),
    }
    if destination.needs_authorities() {
        settings.push(("ssl.ca.location", format!("{folder}{CA}")));
    }
    settings.iter().map(|(key, value)| format!("{key}={value}\n")).collect()
}
