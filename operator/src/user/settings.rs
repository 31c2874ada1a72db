//! The files of settings for Java's client and for librdkafka.

use std::fmt::Display;

use millrace_crds::{ListenerStatus, StreamCluster};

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
            let [user, password] =
                [user, password].map(|it| it.replace('\\', "\\\\").replace('"', "\\\""));
            let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
            let jaas = format!("{module} required username=\"{user}\" password=\"{password}\";");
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
    properties(settings)
}

/// The text of a file for `java.util.Properties`. The keys must need no escapes.
pub(crate) fn properties(settings: impl IntoIterator<Item = (impl Display, String)>) -> String {
    settings.into_iter().map(|(key, value)| format!("{key}={}\n", escape(&value))).collect()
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

/// For `java.util.Properties`, which reads Latin-1.
fn escape(value: &str) -> String {
    let one = |unit: u16| match u8::try_from(unit) {
        Ok(b'\\') => "\\\\".to_owned(),
        Ok(b'\n') => "\\n".to_owned(),
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.encode_utf16().map(one).collect()
}
