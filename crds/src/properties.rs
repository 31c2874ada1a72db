//! Writing the settings of a Kafka client, in Java's format.

use std::fmt::Display;

/// The keys must need no escapes.
pub fn java(settings: impl IntoIterator<Item = (impl Display, String)>) -> String {
    settings.into_iter().map(|(key, value)| format!("{key}={}\n", escape(&value))).collect()
}

/// The value of `sasl.jaas.config`.
pub fn jaas(user: &str, password: &str) -> String {
    let [user, password] = [user, password].map(|it| it.replace('\\', "\\\\").replace('"', "\\\""));
    let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
    format!("{module} required username=\"{user}\" password=\"{password}\";")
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
