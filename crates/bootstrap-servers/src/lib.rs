//! The syntax of Kafka's `bootstrap.servers`, which clients and StreamMirrors share.

/// Parses a value of `bootstrap.servers` into `HOST:PORT` addresses. The port defaults to 9092.
///
/// An error message has no subject, so that the caller can put the name of the flag or field before
/// it.
pub fn parse_servers(text: &str) -> Result<Vec<String>, String> {
    let entries = text.split([',', ' ']).map(str::trim).filter(|entry| !entry.is_empty());
    let servers = entries.map(parse_server).collect::<Result<Vec<_>, _>>()?;
    if servers.is_empty() {
        return Err("names no broker".into());
    }
    Ok(servers)
}

/// Parses one entry of the list. A scheme such as `SSL://` is ignored, as in Kafka.
fn parse_server(entry: &str) -> Result<String, String> {
    let server = entry.split_once("://").map_or(entry, |(_scheme, server)| server);
    let (host, port) = match server.rsplit_once(':') {
        // In an IPv6 address without a port, the last colon is inside the brackets.
        Some(host_and_port) if !server.ends_with(']') => host_and_port,
        _ => (server, "9092"),
    };
    let is_host_character =
        |character: char| character.is_ascii_alphanumeric() || "._-[]:".contains(character);
    let is_valid_host = !host.is_empty() && host.chars().all(is_host_character);
    match port.parse::<u16>() {
        Ok(1..) if is_valid_host => Ok(format!("{host}:{port}")),
        _ => Err(format!("must be HOST:PORT, with commas between several, not {server:?}")),
    }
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
