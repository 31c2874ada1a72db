//! How a mirror's Secret becomes a client's settings.

use std::collections::BTreeMap;

use super::MirrorSource;
use crate::properties;

/// They share the brokers' Secret with those of the other mirrors.
const MAX_BYTES: usize = 256 << 10;

/// The client properties that the Secret of `source.secretRef` stands for. They name no file, and an
/// error quotes no secret.
pub fn source_properties(
    source: &MirrorSource,
    data: &BTreeMap<String, Vec<u8>>,
) -> Result<String, String> {
    let text = |key: &str| {
        let found = data.get(key).filter(|it| !it.is_empty()).map(|it| str::from_utf8(it));
        found.transpose().map_err(|_| format!("its {key} is not UTF-8"))
    };
    let line = |key: &str| match text(key)?.map(|it| it.trim_end_matches(['\r', '\n'])) {
        Some(it) if it.contains(char::is_control) => {
            Err(format!("its {key} is not one line of text"))
        }
        found => Ok(found),
    };
    let pair = |first: &str, second: &str| match (text(first)?, text(second)?) {
        (Some(_), None) | (None, Some(_)) => {
            Err(format!("it must have both {first} and {second}, or neither"))
        }
        (one, other) => Ok(one.zip(other)),
    };
    let (identity, authority) = (pair("tls.crt", "tls.key")?, text("ca.crt")?);
    // A certificate's holder has a name too, and no password.
    let has_login = (identity.is_none() || text("password")?.is_some())
        && pair("username", "password")?.is_some();
    let mechanism = line("sasl.mechanism")?.unwrap_or("SCRAM-SHA-512").trim().to_uppercase();
    if !["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"].contains(&&*mechanism) {
        return Err("its sasl.mechanism must be SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN".to_owned());
    }
    let has_tls = identity.is_some() || authority.is_some() || mechanism == "PLAIN";
    let implied = match (has_login, has_tls) {
        (true, true) => Some("SASL_SSL"),
        (true, false) => Some("SASL_PLAINTEXT"),
        (false, true) => Some("SSL"),
        (false, false) => None,
    };
    // A StreamUser's Secret has the CA even for a listener without TLS, and says so only here.
    let of_user = text("client.properties")?.into_iter().flat_map(str::lines);
    let of_user = of_user.filter_map(|it| it.strip_prefix("security.protocol=")).next();
    let protocol = line("security.protocol")?.or(of_user).or(implied);
    let protocol =
        protocol.ok_or("it has none of username and password, ca.crt, and tls.crt and tls.key")?;
    let protocol = protocol.trim().to_uppercase();
    match &*protocol {
        "SASL_SSL" | "SASL_PLAINTEXT" if !has_login => {
            return Err(format!("{protocol} needs a username and a password"));
        }
        "SASL_SSL" | "SASL_PLAINTEXT" | "SSL" | "PLAINTEXT" => {}
        _ => {
            return Err("its security.protocol must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL"
                .to_owned());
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
    settings.extend(authority.map(|it| ("ssl.ca.pem", it.to_owned())));
    if let Some((certificate, key)) = identity {
        settings.extend([("ssl.certificate.pem", certificate.into()), ("ssl.key.pem", key.into())]);
    }
    let fitting = Some(properties::java(settings)).filter(|it| it.len() <= MAX_BYTES);
    fitting.ok_or_else(|| format!("it is larger than {} KiB", MAX_BYTES >> 10))
}
