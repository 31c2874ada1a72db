//! Writes the settings of a Kafka client as a Java properties file.

use std::fmt::Display;

/// Formats settings as a properties file. Only the values are escaped, so the keys must not need
/// escaping.
pub fn java(settings: impl IntoIterator<Item = (impl Display, String)>) -> String {
    settings.into_iter().map(|(key, value)| format!("{key}={}\n", escape(&value))).collect()
}

/// Returns the value of `sasl.jaas.config` for a SCRAM user.
pub fn jaas(user: &str, password: &str) -> String {
    let [user, password] =
        [user, password].map(|text| text.replace('\\', "\\\\").replace('"', "\\\""));
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    format!("{module} required username=\"{user}\" password=\"{password}\";")
}

/// Escapes a value for `java.util.Properties`, which reads Latin-1.
fn escape(value: &str) -> String {
    let escape_unit = |unit: u16| match u8::try_from(unit) {
        Ok(b'\\') => "\\\\".to_owned(),
        Ok(b'\n') => "\\n".to_owned(),
        Ok(byte @ b' '..=b'~') => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    value.encode_utf16().map(escape_unit).collect()
}
