//! The syntax of Kafka's `bootstrap.servers`, which clients and StreamMirrors share.

/// From a value of `bootstrap.servers`. The port is 9092 unless given.
pub fn parse_servers(text: &str) -> Result<Vec<String>, String> {
    let named = text.split([',', ' ']).map(str::trim).filter(|it| !it.is_empty());
    let servers = named.map(|server| {
        let server = server.split_once("://").map_or(server, |(_, rest)| rest);
        let (host, port) = match server.rsplit_once(':') {
            Some(split) if !server.ends_with(']') => split,
            _ => (server, "9092"),
        };
        let is_host = host.chars().all(|it| it.is_ascii_alphanumeric() || "._-[]:".contains(it));
        match port.parse::<u16>() {
            Ok(1..) if is_host && !host.is_empty() => Ok(format!("{host}:{port}")),
            _ => Err(format!("must be HOST:PORT, with commas between several, not {server:?}")),
        }
    });
    let servers = servers.collect::<Result<Vec<_>, _>>()?;
    if servers.is_empty() { Err("names no broker".into()) } else { Ok(servers) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn schemes_are_dropped_and_the_port_defaults_to_9092() {
        let servers = parse_servers("a, SSL://b:9094 [::1]").expect("the list is valid");
        assert_eq!(servers, ["a:9092", "b:9094", "[::1]:9092"]);
    }

    #[test]
    fn an_empty_list_and_a_bad_host_or_port_are_rejected() {
        for text in ["", ",", ":9092", "a:0", "a:65536", "a/b:9092"] {
            assert!(parse_servers(text).is_err(), "{text:?}");
        }
    }
}
