//! A client's configuration, read from a Java or a librdkafka properties file.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs};

use encoding_rs::UTF_8;
use millrace_bootstrap_servers::parse_servers;
use millrace_credentials::ScramMechanism;
use rustls::ClientConfig;

use crate::properties::{self, Entry, jaas_option};
use crate::tls;

const MAX_FILE_BYTES: u64 = 4 << 20;

#[rustfmt::skip]
const KNOWN_KEYS: [&str; 25] = [
    "bootstrap.servers", "metadata.broker.list", "client.id", "security.protocol",
    "sasl.mechanism", "sasl.mechanisms", "sasl.jaas.config", "sasl.username", "sasl.password",
    "ssl.truststore.type", "ssl.truststore.location", "ssl.truststore.certificates",
    "ssl.keystore.type", "ssl.keystore.location", "ssl.keystore.certificate.chain", "ssl.keystore.key",
    "ssl.ca.location", "ssl.ca.pem", "ssl.certificate.location", "ssl.certificate.pem",
    "ssl.key.location", "ssl.key.pem", "ssl.endpoint.identification.algorithm",
    // Other clients have these keys. They are listed so that they are not mistaken for typos.
    "ssl.crl.location", "ssl.ca.certificate.stores",
];

#[derive(Clone, Debug)]
pub struct Config {
    /// Each address has the form `host:port`.
    pub bootstrap_servers: Vec<String>,
    pub client_id: String,
    pub(crate) tls: Option<Arc<ClientConfig>>,
    pub(crate) sasl: Option<Sasl>,
}

#[derive(Clone)]
pub(crate) struct Sasl {
    /// The SCRAM mechanism, or `None` for PLAIN.
    pub(crate) scram: Option<ScramMechanism>,
    pub(crate) user: String,
    pub(crate) password: String,
}

impl fmt::Debug for Sasl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sasl").field("user", &self.user).finish_non_exhaustive()
    }
}

/// An error in a properties file. It never quotes a secret.
#[derive(Debug, thiserror::Error)]
#[error("{file:?}{}: {cause}", .line.map(|line| format!(", line {line}")).unwrap_or_default())]
pub struct ConfigError {
    file: PathBuf,
    line: Option<usize>,
    cause: String,
}

impl Default for Config {
    fn default() -> Config {
        Config {
            bootstrap_servers: Vec::new(),
            client_id: "millrace".into(),
            tls: None,
            sasl: None,
        }
    }
}

impl Config {
    /// Reads a properties file. Settings that do not concern connections are ignored, unless they
    /// look like a misspelling of one that does.
    pub fn read(path: &Path) -> Result<Config, ConfigError> {
        let file = PropertiesFile::open(path)?;
        let (has_sasl, has_tls) = file.security_protocol()?;
        let mut config = Config::default();
        if let Some(entry) = file.get(&["bootstrap.servers", "metadata.broker.list"]) {
            config.bootstrap_servers =
                parse_servers(&entry.value).map_err(|cause| file.entry_error(entry, cause))?;
        }
        if let Some(entry) = file.get(&["client.id"]) {
            config.client_id = entry.value.trim().to_owned();
        }
        if has_tls {
            config.tls = Some(file.tls()?);
        }
        if has_sasl {
            config.sasl = Some(file.sasl()?);
        }
        Ok(config)
    }
}

struct PropertiesFile<'a> {
    path: &'a Path,
    entries: BTreeMap<String, Entry>,
}

impl PropertiesFile<'_> {
    fn open(path: &Path) -> Result<PropertiesFile<'_>, ConfigError> {
        let error_at = |line, cause| ConfigError { file: path.to_owned(), line, cause };
        let text = read_text(path).map_err(|cause| error_at(None, cause))?;
        let entries = properties::parse(&text)
            .map_err(|line| error_at(Some(line), "expected KEY=VALUE".into()))?;
        let is_malformed = |entry: &&Entry| entry.value.contains(char::REPLACEMENT_CHARACTER);
        if let Some(entry) = entries.iter().find(is_malformed) {
            return Err(error_at(
                Some(entry.line),
                "the file has another encoding: save it as UTF-8".into(),
            ));
        }
        for Entry { line, key, .. } in &entries {
            if let Some(known) = correct_spelling(key) {
                return Err(error_at(
                    Some(*line),
                    format!("{key:?} is not a setting: did you mean {known}?"),
                ));
            }
        }
        let entries = entries.into_iter().map(|entry| (entry.key.clone(), entry));
        Ok(PropertiesFile { path, entries: entries.collect() })
    }

    /// Returns the entry of the first of `keys` that has a value.
    fn get(&self, keys: &[&str]) -> Option<&Entry> {
        keys.iter()
            .filter_map(|&key| self.entries.get(key))
            .find(|entry| !entry.value.trim().is_empty())
    }

    fn entry_error(&self, entry: &Entry, cause: impl fmt::Display) -> ConfigError {
        ConfigError {
            file: self.path.to_owned(),
            line: Some(entry.line),
            cause: format!("{} {cause}", entry.key),
        }
    }

    fn file_error(&self, cause: impl ToString) -> ConfigError {
        ConfigError { file: self.path.to_owned(), line: None, cause: cause.to_string() }
    }

    /// Returns whether `security.protocol` selects SASL, and whether it selects TLS.
    fn security_protocol(&self) -> Result<(bool, bool), ConfigError> {
        let Some(entry) = self.get(&["security.protocol"]) else { return Ok((false, false)) };
        match entry.value.trim().to_lowercase().as_str() {
            "plaintext" => Ok((false, false)),
            "ssl" => Ok((false, true)),
            "sasl_plaintext" => Ok((true, false)),
            "sasl_ssl" => Ok((true, true)),
            _ => Err(self.entry_error(entry, "must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")),
        }
    }

    fn sasl(&self) -> Result<Sasl, ConfigError> {
        const CHOICES: &str = "SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN";
        let entry = self.get(&["sasl.mechanism", "sasl.mechanisms"]);
        let entry = entry
            .ok_or_else(|| self.file_error(format!("SASL needs sasl.mechanism: {CHOICES}")))?;
        let name = entry.value.trim().to_uppercase();
        let scram = ScramMechanism::ALL.iter().copied().find(|mechanism| mechanism.name() == name);
        if scram.is_none() && name != "PLAIN" {
            return Err(self.entry_error(entry, format!("must be {CHOICES}")));
        }
        let option = |key: &str, name| match (self.get(&[key]), self.get(&["sasl.jaas.config"])) {
            (Some(entry), _) => Ok(entry.value.clone()),
            (None, Some(jaas)) => jaas_option(&jaas.value, name)
                .ok_or_else(|| self.entry_error(jaas, format!("has no {name}"))),
            (None, None) => Err(self.file_error(format!("SASL needs {key}, or sasl.jaas.config"))),
        };
        let user = option("sasl.username", "username")?.trim_end().to_owned();
        Ok(Sasl { scram, user, password: option("sasl.password", "password")? })
    }

    fn tls(&self) -> Result<Arc<ClientConfig>, ConfigError> {
        let trusted = self.pem(
            &[
                "ssl.ca.pem",
                "ssl.truststore.certificates",
                "ssl.ca.location",
                "ssl.truststore.location",
            ],
            tls::parse_certificates,
        )?;
        let chain = self.pem(
            &[
                "ssl.certificate.pem",
                "ssl.keystore.certificate.chain",
                "ssl.certificate.location",
                "ssl.keystore.location",
            ],
            tls::parse_certificates,
        )?;
        let key = self.pem(
            &["ssl.key.pem", "ssl.keystore.key", "ssl.key.location", "ssl.keystore.location"],
            tls::parse_private_key,
        )?;
        if chain.is_some() != key.is_some() {
            return Err(
                self.file_error("a client certificate and its private key must both be set")
            );
        }
        let algorithm = self.entries.get("ssl.endpoint.identification.algorithm");
        let verify_hostname =
            algorithm.is_none_or(|entry| !["", "none"].contains(&entry.value.trim()));
        tls::client_config(trusted, chain.zip(key), verify_hostname)
            .map_err(|cause| self.file_error(cause))
    }

    /// Parses the PEM text that the first of `keys` holds, or names the file of. A relative path is
    /// resolved from the working directory first, and then from the directory of this file.
    fn pem<T>(
        &self,
        keys: &[&str],
        parse: fn(&str) -> Result<T, &'static str>,
    ) -> Result<Option<T>, ConfigError> {
        let Some(entry) = self.get(keys) else { return Ok(None) };
        let text = if entry.key.ends_with(".location") {
            let named = Path::new(entry.value.trim());
            let path =
                if named.exists() { named.to_owned() } else { self.path.with_file_name(named) };
            read_text(&path)
                .map_err(|cause| self.entry_error(entry, format!("names {named:?}: {cause}")))?
        } else {
            entry.value.clone()
        };
        parse(&text).map(Some).map_err(|cause| self.entry_error(entry, cause))
    }
}

/// Returns the known key that `key` seems to be a misspelling of.
fn correct_spelling(key: &str) -> Option<&'static str> {
    if KNOWN_KEYS.contains(&key) {
        return None;
    }
    let normalized = key.to_lowercase().replace(['_', '-'], ".");
    let distances =
        KNOWN_KEYS.map(|known| (strsim::damerau_levenshtein(&normalized, known), known));
    match distances.into_iter().min() {
        Some((..=2, known)) => Some(known),
        _ => None,
    }
}

/// Reads a file as UTF-8, or in the encoding that its byte order mark names. Malformed bytes become
/// replacement characters, which are harmless in a comment.
fn read_text(path: &Path) -> Result<String, String> {
    let file = fs::File::open(path).map_err(|error| error.to_string())?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    let (text, ..) = UTF_8.decode(&bytes);
    Ok(text.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, bytes).unwrap();
        Config::read(file.path()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_file_means_the_same_however_it_was_saved() {
        let text = "bootstrap.servers = a:1, SASL_SSL://[::1]\r\nsecurity.protocol=sasl_plaintext \r\n\
                    key.serializer=X\r\nsasl.mechanism=SCRAM-SHA-512\r\n\
                    sasl.jaas.config=M required \\\r\n username=\"é\" password=\"hunter2\";\r\n";
        let with_byte_order_mark = format!("\u{feff}{text}");
        let utf16: Vec<u8> =
            with_byte_order_mark.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1: Vec<u8> = text.chars().map(|character| character as u8).collect();
        assert!(
            read(latin1)
                .unwrap_err()
                .ends_with("line 5: the file has another encoding: save it as UTF-8")
        );
        for bytes in [text.as_bytes(), with_byte_order_mark.as_bytes(), &utf16] {
            let config = read(bytes).unwrap();
            assert!(!format!("{config:?}").contains("hunter2"));
            let Sasl { scram, user, password } = config.sasl.unwrap();
            assert_eq!(config.bootstrap_servers, ["a:1", "[::1]:9092"]);
            assert_eq!(
                (scram, &*user, &*password),
                (Some(ScramMechanism::ScramSha512), "é", "hunter2")
            );
        }
    }

    #[test]
    fn an_error_names_its_line_and_its_cause_but_no_secret() {
        for (text, expected) in [
            (
                "\nsasl.pasword=hunter2",
                "line 2: \"sasl.pasword\" is not a setting: did you mean sasl.password?",
            ),
            ("BOOTSTRAP_SERVERS=a", "did you mean bootstrap.servers?"),
            ("hunter2", "line 1: expected KEY=VALUE"),
            ("bootstrap.servers=a:b", "line 1: bootstrap.servers must be HOST:PORT"),
            ("security.protocol=TLS", "must be PLAINTEXT, SSL"),
            (
                "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=GSSAPI",
                "line 2: sasl.mechanism must be SCRAM",
            ),
            (
                "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config=password=\"hunter2\"",
                "has no username",
            ),
            (
                "security.protocol=SSL\nssl.ca.location=absent.pem",
                "line 2: ssl.ca.location names \"absent.pem\"",
            ),
            (
                "security.protocol=SSL\nssl.keystore.key=hunter2",
                "ssl.keystore.key holds no unencrypted private key",
            ),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
        }
    }
}
