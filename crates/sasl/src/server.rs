//! The server's side of a SCRAM exchange.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_credentials::{ScramCredential, ScramMechanism};
use subtle::ConstantTimeEq;

use crate::SaslError;
use crate::credential::{hash, sign, xor};

/// The client's first message, parsed.
#[derive(Debug)]
pub struct ClientFirstMessage {
    pub user: String,
    /// The RFC's `gs2-header`, which the client repeats in its final message.
    header: String,
    /// The RFC's `client-first-message-bare`.
    bare: String,
    nonce: String,
}

/// An exchange that waits for the client's proof.
#[derive(Debug)]
pub struct Challenge {
    client_first: ClientFirstMessage,
    mechanism: ScramMechanism,
    credential: ScramCredential,
    nonce: String,
    message: String,
}

impl ClientFirstMessage {
    pub fn parse(message: &[u8]) -> Result<ClientFirstMessage, SaslError> {
        let message = str::from_utf8(message).map_err(|_| SaslError::Malformed)?;
        let (channel_binding, rest) = message.split_once(',').ok_or(SaslError::Malformed)?;
        let (authzid, bare) = rest.split_once(',').ok_or(SaslError::Malformed)?;
        match channel_binding {
            "n" | "y" => {}
            _ if channel_binding.starts_with("p=") => return Err(SaslError::ChannelBinding),
            _ => return Err(SaslError::Malformed),
        }
        let mut attributes = bare.split(',');
        let user = attribute_value(attributes.next(), "n=")?;
        let nonce = attribute_value(attributes.next(), "r=")?;
        if !nonce.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(SaslError::Malformed);
        }
        if !authzid.is_empty() && attribute_value(Some(authzid), "a=")? != user {
            return Err(SaslError::Impersonation);
        }
        if attributes.any(|attribute| attribute == "tokenauth=true") {
            // Millrace has no delegation tokens.
            return Err(SaslError::InvalidCredentials);
        }
        Ok(ClientFirstMessage {
            user: unescape(user)?,
            header: format!("{channel_binding},{authzid},"),
            bare: bare.to_owned(),
            nonce: nonce.to_owned(),
        })
    }

    /// Creates the server's first message. `random` is the server's part of the nonce. It must
    /// never repeat, and may hold only letters and digits.
    pub fn challenge(
        self,
        mechanism: ScramMechanism,
        credential: ScramCredential,
        random: &str,
    ) -> Challenge {
        let nonce = format!("{}{random}", self.nonce);
        let ScramCredential { salt, iterations, .. } = &credential;
        let message = format!("r={nonce},s={},i={iterations}", BASE64.encode(salt));
        Challenge { client_first: self, mechanism, credential, nonce, message }
    }
}

impl Challenge {
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Verifies the proof in the client's final message, and returns the server's final message.
    pub fn verify(&self, message: &[u8]) -> Result<String, SaslError> {
        let message = str::from_utf8(message).map_err(|_| SaslError::Malformed)?;
        let (without_proof, proof) = message.rsplit_once(",p=").ok_or(SaslError::Malformed)?;
        let proof = BASE64.decode(proof).map_err(|_| SaslError::Malformed)?;
        let mut attributes = without_proof.split(',');
        let header = attribute_value(attributes.next(), "c=")?;
        let nonce = attribute_value(attributes.next(), "r=")?;
        // librdkafka before 2.6.1 prepends its own nonce a second time.
        let nonce_matches = nonce == self.nonce
            || nonce.strip_prefix(&self.client_first.nonce) == Some(self.nonce.as_str());
        if !nonce_matches || header != BASE64.encode(&self.client_first.header) {
            return Err(SaslError::Malformed);
        }

        let Challenge {
            mechanism, credential: ScramCredential { stored_key, server_key, .. }, ..
        } = self;
        let auth_message = format!("{},{},{without_proof}", self.client_first.bare, self.message);
        let signature = sign(*mechanism, stored_key, auth_message.as_bytes());
        let client_key = xor(&proof, &signature);
        let key_matches = bool::from(hash(*mechanism, &client_key).ct_eq(stored_key));
        if !key_matches || proof.len() != signature.len() {
            return Err(SaslError::InvalidCredentials);
        }
        Ok(format!("v={}", BASE64.encode(sign(*mechanism, server_key, auth_message.as_bytes()))))
    }
}

/// Returns the value of `attribute`, which must be present, start with `key`, and not be empty.
pub(crate) fn attribute_value<'a>(
    attribute: Option<&'a str>,
    key: &str,
) -> Result<&'a str, SaslError> {
    match attribute.and_then(|attribute| attribute.strip_prefix(key)) {
        None | Some("") => Err(SaslError::Malformed),
        Some(text) => Ok(text),
    }
}

fn unescape(name: &str) -> Result<String, SaslError> {
    let mut parts = name.split('=');
    let mut unescaped = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_at_checked(2) {
            Some(("2C", rest)) => unescaped.extend([",", rest]),
            Some(("3D", rest)) => unescaped.extend(["=", rest]),
            _ => return Err(SaslError::Malformed),
        }
    }
    Ok(unescaped)
}
