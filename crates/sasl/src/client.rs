//! The client's side of a SCRAM exchange.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_credentials::ScramMechanism;

use crate::SaslError;
use crate::credential::{ITERATIONS, hash, salt_password, sign};
use crate::exchange::value;

/// A server cannot have a client spend longer on a password than this.
const MAX_ITERATIONS: u32 = 1 << 20;

#[derive(Debug)]
pub struct ScramClient {
    mechanism: ScramMechanism,
    nonce: String,
    bare: String,
}

/// The client's last message, and the one answer that shows the server to know the password too.
#[derive(Debug)]
pub struct ClientFinalMessage {
    pub message: String,
    pub expected_server_final: String,
}

impl ScramClient {
    /// `random` must never repeat, and holds only letters and digits.
    pub fn new(mechanism: ScramMechanism, user: &str, random: &str) -> ScramClient {
        let bare = format!("n={},r={random}", user.replace('=', "=3D").replace(',', "=2C"));
        ScramClient { mechanism, nonce: random.to_owned(), bare }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.bare)
    }

    pub fn final_message(
        &self,
        password: &str,
        challenge: &[u8],
    ) -> Result<ClientFinalMessage, SaslError> {
        let challenge = str::from_utf8(challenge).map_err(|_| SaslError::Malformed)?;
        let (mut attributes, mechanism) = (challenge.split(','), self.mechanism);
        let nonce = value(attributes.next(), "r=")?;
        let salt =
            BASE64.decode(value(attributes.next(), "s=")?).map_err(|_| SaslError::Malformed)?;
        let iterations =
            value(attributes.next(), "i=")?.parse().map_err(|_| SaslError::Malformed)?;
        if !nonce.starts_with(&self.nonce)
            || !(*ITERATIONS.start()..=MAX_ITERATIONS).contains(&iterations)
        {
            return Err(SaslError::Malformed);
        }
        let salted = salt_password(mechanism, password.as_bytes(), &salt, iterations);
        let signed = format!("c=biws,r={nonce}");
        let transcript = format!("{},{challenge},{signed}", self.bare);
        let signature = |key: &[u8]| sign(mechanism, key, transcript.as_bytes());
        let key = sign(mechanism, &salted, b"Client Key");
        let proof: Vec<u8> =
            signature(&hash(mechanism, &key)).iter().zip(&key).map(|(a, b)| a ^ b).collect();
        let expected = signature(&sign(mechanism, &salted, b"Server Key"));
        Ok(ClientFinalMessage {
            message: format!("{signed},p={}", BASE64.encode(proof)),
            expected_server_final: format!("v={}", BASE64.encode(expected)),
        })
    }
}
