//! Parsers for the values of flags. Clap prints their errors after the flag's name and value.

use std::net::{IpAddr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::num::NonZeroU64;
use std::time::Duration;

use clap::builder::RangedI64ValueParser;
use millrace_crds::Balancing;
use millrace_ids::BrokerId;
use millrace_metadata::access::{ANONYMOUS, check_user_name};
use tracing::Level;

/// `HOST:PORT`, where the host is a name or an IP address. A name is resolved each time it is used.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostPort {
    /// An IPv6 address is stored without brackets.
    pub host: String,
    pub port: u16,
}

impl HostPort {
    /// Formats the address as resolvers expect it.
    pub(crate) fn joined(&self) -> String {
        let HostPort { host, port } = self;
        if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
    }

    /// Decides by the text alone, because the address that another name resolves to can change.
    pub(crate) fn is_loopback(&self) -> bool {
        self.host.eq_ignore_ascii_case("localhost") || self.host.parse().is_ok_and(is_loopback)
    }
}

pub(crate) fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

/// Splits `HOST:PORT`. An IPv6 address needs no brackets, because Kubernetes expands `$(POD_IP)`
/// without them.
fn split(text: &str) -> Result<HostPort, String> {
    let (host, port) = text.rsplit_once(':').ok_or("expected HOST:PORT")?;
    let port = port.parse().map_err(|_| "the port must be a number up to 65535")?;
    let host = host.strip_prefix('[').and_then(|host| host.strip_suffix(']')).unwrap_or(host);
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    if host.is_empty() || host.len() > 253 || !(is_name || host.parse::<Ipv6Addr>().is_ok()) {
        return Err("expected HOST:PORT, where HOST is a name or an IP address".into());
    }
    Ok(HostPort { host: host.to_owned(), port })
}

/// Parses an address to connect to.
pub(crate) fn host_port(text: &str) -> Result<HostPort, String> {
    let address = split(text)?;
    if address.port == 0 || address.host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()) {
        return Err("this address cannot be connected to: it needs a specific host and port".into());
    }
    Ok(address)
}

/// Parses an address to listen on. A name stands for the first address that it resolves to.
pub(crate) fn listen_address(text: &str) -> Result<SocketAddr, String> {
    let HostPort { host, port } = split(text)?;
    let resolved = (host.as_str(), port).to_socket_addrs().map(|mut addresses| addresses.next());
    resolved.ok().flatten().ok_or_else(|| format!("{host:?} does not resolve"))
}

/// Parses an address to listen on that is also advertised to brokers and coordinators.
pub(crate) fn advertised_listen_address(text: &str) -> Result<SocketAddr, String> {
    let address = listen_address(text)?;
    if address.ip().is_unspecified() {
        return Err(
            "brokers and coordinators connect to exactly this address, so it must name one IP"
                .into(),
        );
    }
    Ok(address)
}

/// Parses a broker id: a number, or the name of a StatefulSet's pod.
pub(crate) fn broker_id(text: &str) -> Result<BrokerId, String> {
    let ordinal = match text.rsplit_once('-') {
        Some((name, ordinal)) if name.starts_with(|c: char| c.is_ascii_lowercase()) => ordinal,
        _ => text,
    };
    let id = ordinal.parse().ok().filter(|&id| id >= 0).map(BrokerId);
    id.ok_or_else(|| "expected a number from 0 up, or a pod's name such as events-broker-2".into())
}

/// Accepts the same range as a StreamCluster's `replicas`.
pub(crate) fn broker_count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=1000)
}

pub(crate) fn setting(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

pub(crate) fn user_name(text: &str) -> Result<String, String> {
    match check_user_name(text) {
        _ if text.starts_with("User:") => Err("give the name alone, without \"User:\"".into()),
        checked => checked.map(|()| text.to_owned()).map_err(|error| error.to_string()),
    }
}

pub(crate) fn super_user(text: &str) -> Result<String, String> {
    if text == ANONYMOUS { Ok(text.to_owned()) } else { user_name(text) }
}

/// Parses a whole number of milliseconds or seconds.
pub(crate) fn short_duration(text: &str) -> Result<Duration, String> {
    let (count, unit_ms) = match text.strip_suffix("ms") {
        Some(count) => (Some(count), 1),
        None => (text.strip_suffix('s'), 1000),
    };
    let ms = count.and_then(|count| count.parse::<u64>().ok()?.checked_mul(unit_ms));
    ms.map(Duration::from_millis).ok_or_else(|| "expected a time such as 500ms or 2s".into())
}

/// Like [`short_duration`], but also accepts minutes, hours and days.
pub(crate) fn duration(text: &str) -> Result<Duration, String> {
    let in_long_unit =
        [('m', 60), ('h', 3600), ('d', 86_400)].into_iter().find_map(|(unit, seconds)| {
            let count: u32 = text.strip_suffix(unit)?.parse().ok()?;
            Some(Duration::from_secs(u64::from(count) * seconds))
        });
    let parsed = in_long_unit.or(short_duration(text).ok());
    let bounded = parsed.filter(|parsed| parsed.as_secs() <= u64::from(u32::MAX));
    bounded.ok_or_else(|| "expected a time such as 500ms, 30s, 5m, 2h or 7d".into())
}

pub(crate) fn separator(text: &str) -> Result<String, String> {
    match text {
        "" => Err("a separator cannot be empty".into()),
        "\\t" => Ok("\t".into()),
        _ => Ok(text.to_owned()),
    }
}

/// Parses bytes per second, in the syntax of a StreamCluster's `balancing.throttle`.
pub(crate) fn throttle(text: &str) -> Result<NonZeroU64, String> {
    let balancing = Balancing { throttle: Some(text.into()), ..Balancing::default() };
    let bytes = balancing.declared().ok().and_then(|declared| declared.throttle_bytes_per_second);
    bytes.ok_or_else(|| "expected a number of bytes above zero, such as 20Mi".into())
}

/// An empty value means the default, because an unset variable in a manifest expands to nothing.
pub(crate) fn log_level(text: &str) -> Result<Level, String> {
    let level = if text.is_empty() { Ok(Level::INFO) } else { text.parse() };
    level.map_err(|_| "expected error, warn, info, debug or trace".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses() {
        for (text, expected) in
            [("10.0.0.1:1", "10.0.0.1:1"), ("[::1]:2", "[::1]:2"), ("fd00::5:93", "[fd00::5]:93")]
        {
            assert_eq!(listen_address(text).unwrap().to_string(), expected);
            assert_eq!(host_port(text).unwrap().joined(), expected);
        }
        assert_eq!(host_port("a-0.b.svc:9").unwrap().host, "a-0.b.svc");
        for text in
            ["", "h", ":1", "h:", "h:0", "h:65536", "::1", "0.0.0.0:1", "http://h:1", "a b:1"]
        {
            assert!(host_port(text).is_err(), "{text}");
        }
    }

    #[test]
    fn broker_ids() {
        for (text, id) in [("0", 0), ("12", 12), ("events-broker-2", 2), ("a-1-broker-10", 10)] {
            assert_eq!(broker_id(text), Ok(BrokerId(id)));
        }
        for text in ["", "-1", "1-2", "events", "events-", "2147483648"] {
            assert!(broker_id(text).is_err(), "{text}");
        }
    }

    #[test]
    fn short_durations() {
        assert_eq!(short_duration("500ms"), Ok(Duration::from_millis(500)));
        assert_eq!(short_duration("2s"), Ok(Duration::from_secs(2)));
        for text in ["500", "1m", "s", "18446744073709551615s"] {
            assert!(short_duration(text).is_err(), "{text}");
        }
    }
}
