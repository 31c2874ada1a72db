//! Converts a mirror's Secret to the properties of a Kafka client.

use std::collections::BTreeMap;

use super::MirrorSource;
use crate::properties;

/// The limit on one mirror's properties. The properties of all mirrors share one Secret, which the
/// brokers mount.
const MAX_BYTES: usize = 256 << 10;

/// Converts the Secret that `source.secretRef` names to client properties. The properties refer to
/// no file, and an error never quotes a secret value.
pub fn source_properties(
    source: &MirrorSource,
    data: &BTreeMap<String, Vec<u8>>,
) -> Result<String, String> {
    let text = |key: &str| match data.get(key) {
        Some(bytes) if !bytes.is_empty() => {
            str::from_utf8(bytes).map(Some).map_err(|_| format!("the Secret's {key} is not UTF-8"))
        }
        _ => Ok(None),
    };
    let line = |key: &str| match text(key)?.map(|value| value.trim_end_matches(['\r', '\n'])) {
        Some(value) if value.contains(char::is_control) => {
            Err(format!("the Secret's {key} is not one line of text"))
        }
        value => Ok(value),
    };
    let pair = |first: &str, second: &str| match (text(first)?, text(second)?) {
        (Some(_), None) | (None, Some(_)) => {
            Err(format!("the Secret must have both {first} and {second}, or neither"))
        }
        (first_value, second_value) => Ok(first_value.zip(second_value)),
    };
    let identity = pair("tls.crt", "tls.key")?;
    let ca = text("ca.crt")?;
    // The Secret of a user with a client certificate has a username but no password.
    let has_login = (identity.is_none() || text("password")?.is_some())
        && pair("username", "password")?.is_some();
    let mechanism = line("sasl.mechanism")?.unwrap_or("SCRAM-SHA-512").trim().to_uppercase();
    if !["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"].contains(&&*mechanism) {
        return Err(
            "the Secret's sasl.mechanism must be SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN".to_owned()
        );
    }
    let has_tls = identity.is_some() || ca.is_some() || mechanism == "PLAIN";
    let implied_protocol = match (has_login, has_tls) {
        (true, true) => Some("SASL_SSL"),
        (true, false) => Some("SASL_PLAINTEXT"),
        (false, true) => Some("SSL"),
        (false, false) => None,
    };
    // A StreamUser's Secret has `ca.crt` even if the listener has no TLS. Only its
    // `client.properties` states the protocol.
    let client_properties = text("client.properties")?.unwrap_or_default();
    let user_protocol =
        client_properties.lines().find_map(|line| line.strip_prefix("security.protocol="));
    let protocol = line("security.protocol")?.or(user_protocol).or(implied_protocol);
    let protocol = protocol
        .ok_or("the Secret has none of username and password, ca.crt, and tls.crt and tls.key")?;
    let protocol = protocol.trim().to_uppercase();
    match &*protocol {
        "SASL_SSL" | "SASL_PLAINTEXT" if !has_login => {
            return Err(format!("{protocol} needs a username and a password"));
        }
        "SASL_SSL" | "SASL_PLAINTEXT" | "SSL" | "PLAINTEXT" => {}
        _ => {
            return Err(
                "the Secret's security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
                    .to_owned(),
            );
        }
    }

    let mut settings = vec![
        ("bootstrap.servers", source.bootstrap_servers.clone()),
        ("security.protocol", protocol),
    ];
    if let Some((user, password)) = line("username")?.zip(line("password")?) {
        let jaas = properties::jaas(user, password);
        settings.extend([("sasl.mechanism", mechanism), ("sasl.jaas.config", jaas)]);
    }
    settings.extend(ca.map(|pem| ("ssl.ca.pem", pem.to_owned())));
    if let Some((certificate, key)) = identity {
        settings.extend([("ssl.certificate.pem", certificate.into()), ("ssl.key.pem", key.into())]);
    }
    let properties = properties::java(settings);
    if properties.len() > MAX_BYTES {
        return Err(format!("the Secret is larger than {} KiB", MAX_BYTES >> 10));
    }
    Ok(properties)
}
