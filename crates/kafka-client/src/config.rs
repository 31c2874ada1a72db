//! How to reach a cluster, from a Java or a librdkafka properties file.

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
const KEYS: [&str; 25] = [
    "bootstrap.servers", "metadata.broker.list", "client.id", "security.protocol",
    "sasl.mechanism", "sasl.mechanisms", "sasl.jaas.config", "sasl.username", "sasl.password",
    "ssl.truststore.type", "ssl.truststore.location", "ssl.truststore.certificates",
    "ssl.keystore.type", "ssl.keystore.location", "ssl.keystore.certificate.chain", "ssl.keystore.key",
    "ssl.ca.location", "ssl.ca.pem", "ssl.certificate.location", "ssl.certificate.pem",
    "ssl.key.location", "ssl.key.pem", "ssl.endpoint.identification.algorithm",
    // Other clients' own, and no typos of ours.
    "ssl.crl.location", "ssl.ca.certificate.stores",
];

#[derive(Clone, Debug)]
pub struct Config {
    /// Each `host:port`.
    pub bootstrap_servers: Vec<String>,
    pub client_id: String,
    pub(crate) tls: Option<Arc<ClientConfig>>,
    pub(crate) sasl: Option<Sasl>,
}

#[derive(Clone)]
pub(crate) struct Sasl {
    /// `None` is PLAIN.
    pub(crate) scram: Option<ScramMechanism>,
    pub(crate) user: String,
    pub(crate) password: String,
}

impl fmt::Debug for Sasl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sasl").field("user", &self.user).finish_non_exhaustive()
    }
}

/// It never quotes a secret.
#[derive(Debug, thiserror::Error)]
#[error("{file:?}{}: {cause}", .line.map(|it| format!(", line {it}")).unwrap_or_default())]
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
    /// Settings that do not concern connecting are passed over, unless they look like a typo.
    pub fn read(path: &Path) -> Result<Config, ConfigError> {
        let file = File::open(path)?;
        let protocol = file.get(&["security.protocol"]);
        let (has_sasl, has_tls) = match protocol.map(|it| (it, it.value.trim().to_lowercase())) {
            None => (false, false),
            Some((entry, name)) => match &*name {
                "plaintext" => (false, false),
                "ssl" => (false, true),
                "sasl_plaintext" => (true, false),
                "sasl_ssl" => (true, true),
                _ => {
                    return Err(
                        file.fault(entry, "must be PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")
                    );
                }
            },
        };
        let servers = file.get(&["bootstrap.servers", "metadata.broker.list"]);
        let bootstrap =
            servers.map(|it| parse_servers(&it.value).map_err(|why| file.fault(it, why)));
        let client_id = file.get(&["client.id"]).map(|it| it.value.trim().to_owned());
        Ok(Config {
            bootstrap_servers: bootstrap.transpose()?.unwrap_or_default(),
            client_id: client_id.unwrap_or(Config::default().client_id),
            tls: has_tls.then(|| file.tls()).transpose()?,
            sasl: has_sasl.then(|| file.sasl()).transpose()?,
        })
    }
}

struct File<'a> {
    path: &'a Path,
    entries: BTreeMap<String, Entry>,
}

impl File<'_> {
    fn open(path: &Path) -> Result<File<'_>, ConfigError> {
        let fault = |line, cause| ConfigError { file: path.to_owned(), line, cause };
        let bytes = read_bytes(path).map_err(|cause| fault(None, cause))?;
        let text = UTF_8.decode(&bytes).0;
        let entries = properties::parse(&text)
            .map_err(|line| fault(Some(line), "expected KEY=VALUE".into()))?;
        let is_garbled = |it: &&Entry| it.value.contains(char::REPLACEMENT_CHARACTER);
        if let Some(Entry { line, .. }) = entries.iter().find(is_garbled) {
            return Err(fault(Some(*line), "save it as UTF-8".into()));
        }
        for Entry { line, key, .. } in entries.iter().filter(|it| !KEYS.contains(&&*it.key)) {
            let folded = key.to_lowercase().replace(['_', '-'], ".");
            let nearest =
                KEYS.iter().map(|known| (strsim::damerau_levenshtein(&folded, known), known)).min();
            if let Some((..=2, known)) = nearest {
                return Err(fault(
                    Some(*line),
                    format!("{key:?} is no setting: did you mean {known}?"),
                ));
            }
        }
        Ok(File { path, entries: entries.into_iter().map(|it| (it.key.clone(), it)).collect() })
    }

    /// The first that is set.
    fn get(&self, keys: &[&str]) -> Option<&Entry> {
        keys.iter().filter_map(|&key| self.entries.get(key)).find(|it| !it.value.trim().is_empty())
    }

    fn fault(&self, entry: &Entry, cause: impl fmt::Display) -> ConfigError {
        ConfigError {
            file: self.path.to_owned(),
            line: Some(entry.line),
            cause: format!("{} {cause}", entry.key),
        }
    }

    fn lack(&self, cause: impl ToString) -> ConfigError {
        ConfigError { file: self.path.to_owned(), line: None, cause: cause.to_string() }
    }

    fn sasl(&self) -> Result<Sasl, ConfigError> {
        const CHOICES: &str = "SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN";
        let entry = self.get(&["sasl.mechanism", "sasl.mechanisms"]);
        let entry =
            entry.ok_or_else(|| self.lack(format!("SASL needs sasl.mechanism: {CHOICES}")))?;
        let name = entry.value.trim().to_uppercase();
        let scram = ScramMechanism::ALL.iter().copied().find(|it| it.name() == name);
        if scram.is_none() && name != "PLAIN" {
            return Err(self.fault(entry, format!("must be {CHOICES}")));
        }
        let option = |key: &str, name| match (self.get(&[key]), self.get(&["sasl.jaas.config"])) {
            (Some(entry), _) => Ok(entry.value.clone()),
            (None, Some(jaas)) => jaas_option(&jaas.value, name)
                .ok_or_else(|| self.fault(jaas, format!("has no {name}"))),
            (None, None) => Err(self.lack(format!("SASL needs {key}, or sasl.jaas.config"))),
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
            tls::certificates,
        )?;
        let chain = self.pem(
            &[
                "ssl.certificate.pem",
                "ssl.keystore.certificate.chain",
                "ssl.certificate.location",
                "ssl.keystore.location",
            ],
            tls::certificates,
        )?;
        let key = self.pem(
            &["ssl.key.pem", "ssl.keystore.key", "ssl.key.location", "ssl.keystore.location"],
            tls::key,
        )?;
        if chain.is_some() != key.is_some() {
            return Err(self.lack("a client's certificate and its key go together"));
        }
        let algorithm = self.entries.get("ssl.endpoint.identification.algorithm");
        let checks_name = algorithm.is_none_or(|it| !["", "none"].contains(&it.value.trim()));
        tls::config(trusted, chain.zip(key), checks_name).map_err(|cause| self.lack(cause))
    }

    /// A relative path is looked for from the working folder, and then beside this file.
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
            let bytes = read_bytes(&path)
                .map_err(|cause| self.fault(entry, format!("names {named:?}: {cause}")))?;
            UTF_8.decode(&bytes).0.into_owned()
        } else {
            entry.value.clone()
        };
        parse(&text).map(Some).map_err(|cause| self.fault(entry, cause))
    }
}

fn read_bytes(path: &Path) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::new();
    let read =
        fs::File::open(path).and_then(|it| it.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(|error| error.to_string())? as u64 > MAX_FILE_BYTES {
        return Err(format!("it is larger than {} MiB", MAX_FILE_BYTES >> 20));
    }
    Ok(bytes)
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
        let marked = format!("\u{feff}{text}");
        let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
        let latin1: Vec<u8> = text.chars().map(|it| it as u8).collect();
        assert!(read(latin1).unwrap_err().ends_with("line 5: save it as UTF-8"));
        for bytes in [text.as_bytes(), marked.as_bytes(), &utf16] {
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
    fn a_fault_names_its_line_and_its_cause_and_no_secret() {
        for (text, expected) in [
            (
                "\nsasl.pasword=hunter2",
                "line 2: \"sasl.pasword\" is no setting: did you mean sasl.password?",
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
