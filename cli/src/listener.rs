//! Parses the value of `--listener`.

use std::collections::BTreeMap;

use millrace_broker::{Advertise, Authentication, ListenerOptions};
use millrace_metadata::Address;

use crate::values::{self, HostPort};

const KEYS: [&str; 7] = ["name", "listen", "advertise", "tls", "auth", "client-ca", "certificates"];

pub(crate) fn parse(text: &str) -> Result<ListenerOptions, String> {
    let mut fields = BTreeMap::new();
    for field in text.split(',') {
        let (key, value) =
            field.split_once('=').ok_or("expected KEY=VALUE, with commas between")?;
        if !KEYS.contains(&key) {
            return Err(format!("{key:?} is not one of {}", KEYS.join(", ")));
        } else if value.is_empty() || fields.insert(key, value).is_some() {
            return Err(format!("{key} needs exactly one value"));
        }
    }
    let mut take = |key| fields.remove(key);
    let name = take("name").ok_or("name is missing")?;
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    if name.len() > 63 || !name.bytes().all(is_allowed) {
        return Err("name must have at most 63 letters, digits, '-' and '_'".into());
    }
    let listen = values::listen_address(take("listen").ok_or("listen is missing")?);
    let listen = listen.map_err(|error| format!("listen: {error}"))?;
    let advertise = match take("advertise") {
        None if listen.ip().is_unspecified() => {
            return Err(format!(
                "clients cannot be told to connect to {listen}: add advertise=HOST:PORT"
            ));
        }
        None => Advertise::BoundAddress,
        Some("declared") => Advertise::FromSpec,
        Some(text) => explicit_address(
            values::host_port(text).map_err(|error| format!("advertise: {error}"))?,
        ),
    };
    let tls = take("tls").map(Into::into);
    let authentication = match take("auth").unwrap_or("none") {
        "none" => Authentication::None,
        "scram" => Authentication::Scram,
        "mutual-tls" => Authentication::MutualTls {
            client_ca: (take("client-ca").filter(|_| tls.is_some()))
                .ok_or("auth=mutual-tls needs tls=DIR and client-ca=FILE")?
                .into(),
            only_declared: match take("certificates").unwrap_or("any") {
                "any" => false,
                "declared" => true,
                _ => return Err("certificates must be any or declared".into()),
            },
        },
        _ => return Err("auth must be none, scram or mutual-tls".into()),
    };
    match fields.keys().next() {
        Some(key) => Err(format!("{key} needs auth=mutual-tls")),
        None => {
            Ok(ListenerOptions { name: name.to_owned(), listen, advertise, tls, authentication })
        }
    }
}

pub(crate) fn explicit_address(HostPort { host, port }: HostPort) -> Advertise {
    Advertise::Explicit(Address { host, port })
}
