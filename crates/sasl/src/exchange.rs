//! The server's side of a SCRAM exchange.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_credentials::{ScramCredential, ScramMechanism};
use subtle::ConstantTimeEq;

use crate::SaslError;
use crate::credential::{hash, sign};

/// A client's first message.
#[derive(Debug)]
pub struct ClientFirstMessage {
    pub user: String,
    header: String,
    bare: String,
    nonce: String,
}

/// An exchange that waits for the client's proof.
#[derive(Debug)]
pub struct Challenge {
    greeting: ClientFirstMessage,
    mechanism: ScramMechanism,
    credential: ScramCredential,
    nonce: String,
    message: String,
}

impl ClientFirstMessage {
    pub fn parse(message: &[u8]) -> Result<ClientFirstMessage, SaslError> {
        let message = str::from_utf8(message).map_err(|_| SaslError::Malformed)?;
        let (binding, rest) = message.split_once(',').ok_or(SaslError::Malformed)?;
        let (acting_as, bare) = rest.split_once(',').ok_or(SaslError::Malformed)?;
        match binding {
            "n" | "y" => {}
            _ if binding.starts_with("p=") => return Err(SaslError::ChannelBinding),
            _ => return Err(SaslError::Malformed),
        }
        let mut attributes = bare.split(',');
        let (user, nonce) = (value(attributes.next(), "n=")?, value(attributes.next(), "r=")?);
        if !nonce.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(SaslError::Malformed);
        } else if !acting_as.is_empty() && value(Some(acting_as), "a=")? != user {
            return Err(SaslError::Impersonation);
        } else if attributes.any(|it| it == "tokenauth=true") {
            // There are no delegation tokens.
            return Err(SaslError::InvalidCredentials);
        }
        Ok(ClientFirstMessage {
            user: unescape(user)?,
            header: format!("{binding},{acting_as},"),
            bare: bare.to_owned(),
            nonce: nonce.to_owned(),
        })
    }

    /// `random` must never repeat, and holds only letters and digits.
    pub fn challenge(
        self,
        mechanism: ScramMechanism,
        credential: ScramCredential,
        random: &str,
    ) -> Challenge {
        let nonce = format!("{}{random}", self.nonce);
        let ScramCredential { salt, iterations, .. } = &credential;
        let message = format!("r={nonce},s={},i={iterations}", BASE64.encode(salt));
        Challenge { greeting: self, mechanism, credential, nonce, message }
    }
}

impl Challenge {
    pub fn message(&self) -> &str {
        &self.message
    }

    /// Takes the client's final message, and gives the server's.
    pub fn verify(&self, message: &[u8]) -> Result<String, SaslError> {
        let message = str::from_utf8(message).map_err(|_| SaslError::Malformed)?;
        let (signed, proof) = message.rsplit_once(",p=").ok_or(SaslError::Malformed)?;
        let proof = BASE64.decode(proof).map_err(|_| SaslError::Malformed)?;
        let mut attributes = signed.split(',');
        let (header, nonce) = (value(attributes.next(), "c=")?, value(attributes.next(), "r=")?);
        // librdkafka before 2.6.1 puts its own nonce in front once more.
        let is_ours = nonce == self.nonce
            || nonce.strip_prefix(&self.greeting.nonce) == Some(self.nonce.as_str());
        if !is_ours || header != BASE64.encode(&self.greeting.header) {
            return Err(SaslError::Malformed);
        }

        let Challenge {
            mechanism, credential: ScramCredential { stored_key, server_key, .. }, ..
        } = self;
        let transcript = format!("{},{},{signed}", self.greeting.bare, self.message);
        let signature = sign(*mechanism, stored_key, transcript.as_bytes());
        let client_key: Vec<u8> = proof.iter().zip(&signature).map(|(a, b)| a ^ b).collect();
        let fits = bool::from(hash(*mechanism, &client_key).ct_eq(stored_key));
        if !fits || proof.len() != signature.len() {
            return Err(SaslError::InvalidCredentials);
        }
        Ok(format!("v={}", BASE64.encode(sign(*mechanism, server_key, transcript.as_bytes()))))
    }
}

pub(crate) fn value<'a>(attribute: Option<&'a str>, key: &str) -> Result<&'a str, SaslError> {
    let value = attribute.and_then(|it| it.strip_prefix(key));
    value.filter(|it| !it.is_empty()).ok_or(SaslError::Malformed)
}

fn unescape(name: &str) -> Result<String, SaslError> {
    let mut parts = name.split('=');
    let mut plain = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        match part.split_at_checked(2) {
            Some(("2C", rest)) => plain.extend([",", rest]),
            Some(("3D", rest)) => plain.extend(["=", rest]),
            _ => return Err(SaslError::Malformed),
        }
    }
    Ok(plain)
}
