//! The client's side of a SCRAM exchange.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_credentials::ScramMechanism;

use crate::SaslError;
use crate::credential::{ITERATIONS, hash, salt_password, sign, xor};
use crate::server::attribute_value;

/// Bounds the time that a server can make the client spend on hashing a password.
const MAX_ITERATIONS: u32 = 1 << 20;

#[derive(Debug)]
pub struct ScramClient {
    mechanism: ScramMechanism,
    nonce: String,
    /// The RFC's `client-first-message-client_first_bare`.
    client_first_bare: String,
}

/// The client's final message, and the only response that proves that the server knows the
/// password.
#[derive(Debug)]
pub struct ClientFinalMessage {
    pub message: String,
    pub expected_server_final: String,
}

impl ScramClient {
    /// `random` is the client's nonce. It must never repeat, and may hold only letters and digits.
    pub fn new(mechanism: ScramMechanism, user: &str, random: &str) -> ScramClient {
        let client_first_bare =
            format!("n={},r={random}", user.replace('=', "=3D").replace(',', "=2C"));
        ScramClient { mechanism, nonce: random.to_owned(), client_first_bare }
    }

    pub fn first_message(&self) -> String {
        format!("n,,{}", self.client_first_bare)
    }

    /// Computes the client's proof from the server's first message, `challenge`.
    pub fn final_message(
        &self,
        password: &str,
        challenge: &[u8],
    ) -> Result<ClientFinalMessage, SaslError> {
        let challenge = str::from_utf8(challenge).map_err(|_| SaslError::Malformed)?;
        let mechanism = self.mechanism;
        let mut attributes = challenge.split(',');
        let nonce = attribute_value(attributes.next(), "r=")?;
        let salt = attribute_value(attributes.next(), "s=")?;
        let salt = BASE64.decode(salt).map_err(|_| SaslError::Malformed)?;
        let iterations =
            attribute_value(attributes.next(), "i=")?.parse().map_err(|_| SaslError::Malformed)?;
        if !nonce.starts_with(&self.nonce)
            || !(*ITERATIONS.start()..=MAX_ITERATIONS).contains(&iterations)
        {
            return Err(SaslError::Malformed);
        }
        let salted_password = salt_password(mechanism, password.as_bytes(), &salt, iterations);
        let without_proof = format!("c=biws,r={nonce}");
        let auth_message = format!("{},{challenge},{without_proof}", self.client_first_bare);
        let signature = |key: &[u8]| sign(mechanism, key, auth_message.as_bytes());
        let client_key = sign(mechanism, &salted_password, b"Client Key");
        let client_signature = signature(&hash(mechanism, &client_key));
        let proof = xor(&client_signature, &client_key);
        let server_signature = signature(&sign(mechanism, &salted_password, b"Server Key"));
        Ok(ClientFinalMessage {
            message: format!("{without_proof},p={}", BASE64.encode(proof)),
            expected_server_final: format!("v={}", BASE64.encode(server_signature)),
        })
    }
}
