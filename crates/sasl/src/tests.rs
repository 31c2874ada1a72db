use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use millrace_credentials::CredentialShape;
use millrace_credentials::ScramMechanism::{ScramSha256, ScramSha512};

use crate::credential::derive;
use crate::*;

/// The example of RFC 7677.
const NONCE: &str = "rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0";
const PROOF: &str = "dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";

fn challenge(password: &str) -> Challenge {
    let salt = BASE64.decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap();
    let client_first =
        ClientFirstMessage::parse(format!("n,,n=user,r={}", &NONCE[..20]).as_bytes()).unwrap();
    client_first.challenge(
        ScramSha256,
        derive(ScramSha256, password.as_bytes(), salt, 4096),
        &NONCE[20..],
    )
}

#[test]
fn the_exchange_of_rfc_7677_passes_and_no_change_to_it_does() {
    let right = challenge("pencil");
    assert_eq!(right.message(), format!("r={NONCE},s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096"));
    let client_final = format!("c=biws,r={NONCE},p={PROOF}");
    let signature = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";
    assert_eq!(right.verify(client_final.as_bytes()).unwrap(), signature);
    let client = ScramClient::new(ScramSha256, "user", &NONCE[..20]);
    let proof = client.final_message("pencil", right.message().as_bytes()).unwrap();
    assert_eq!((&*proof.message, &*proof.expected_server_final), (&*client_final, signature));
    assert_eq!(
        challenge("pen").verify(client_final.as_bytes()),
        Err(SaslError::InvalidCredentials)
    );
    for index in 0..client_final.len() {
        let mut changed = client_final.clone().into_bytes();
        changed[index] ^= 1;
        assert!(right.verify(&changed).is_err(), "byte {index}");
        assert!(right.verify(&client_final.as_bytes()[..index]).is_err(), "cut at {index}");
    }
}

#[test]
fn a_client_first_message_gives_its_user_or_an_error() {
    for (message, expected) in [
        ("n,,n=a=2Cb=3Dé,r=x", Ok("a,b=é")),
        ("y,a=u,n=u,r=x,other=1", Ok("u")),
        ("n,a=root,n=u,r=x", Err(SaslError::Impersonation)),
        ("p=tls-unique,,n=u,r=x", Err(SaslError::ChannelBinding)),
        ("n,,n=u,r=x,tokenauth=true", Err(SaslError::InvalidCredentials)),
        ("n,,m=must,n=u,r=x", Err(SaslError::Malformed)),
        ("n,,n=a=é,r=x", Err(SaslError::Malformed)),
        ("n,,n=,r=x", Err(SaslError::Malformed)),
        ("n,,n=u,r=\n", Err(SaslError::Malformed)),
        ("", Err(SaslError::Malformed)),
    ] {
        let user = ClientFirstMessage::parse(message.as_bytes()).map(|first| first.user);
        assert_eq!(user, expected.map(str::to_owned), "{message}");
    }
}

#[test]
fn plain_is_checked_against_either_credential() {
    for (mechanism, stored) in derive_credentials(b"secret", b"seed") {
        let matches = |message: &[u8]| {
            PlainMessage::parse(message).map(|message| message.matches(mechanism, &stored))
        };
        assert_eq!([matches(b"\0u\0secret"), matches(b"u\0u\0secret")], [Ok(true), Ok(true)]);
        assert_eq!(matches(b"\0u\0Secret"), Ok(false));
        assert_eq!(matches(b"root\0u\0secret"), Err(SaslError::Impersonation));
        assert_eq!([matches(b"\0u\0"), matches(b"\0u\0a\0b")], [Err(SaslError::Malformed); 2]);
    }
}

#[test]
fn a_decoy_has_a_stable_salt_of_its_own() {
    let salt = |mechanism, key, user| decoy_credential(mechanism, key, [], user).salt;
    let one = salt(ScramSha256, 1, "a");
    assert_eq!(one, salt(ScramSha256, 1, "a"));
    for other in [salt(ScramSha512, 1, "a"), salt(ScramSha256, 2, "a"), salt(ScramSha256, 1, "b")] {
        assert_ne!(one, other);
    }
}

#[test]
fn decoys_take_every_shape_that_users_have_and_no_other() {
    let ours = derive_credentials(b"p", b"seed").remove(&ScramSha256).unwrap();
    let real = [derive(ScramSha256, b"p", vec![200; 64], 8192), ours];
    let decoy_shapes = |shapes: &[CredentialShape]| {
        let shape_of =
            |n| decoy_credential(ScramSha256, 1, shapes.iter().copied(), &format!("u{n}")).shape();
        BTreeSet::from_iter((0..50).map(shape_of))
    };
    let shapes = [real[0].shape(), real[1].shape()];
    assert_eq!(decoy_shapes(&shapes), shapes.into());
    assert_eq!(
        decoy_shapes(&shapes[1..]),
        [CredentialShape { iterations: 4096, salt_bytes: None }].into()
    );
}
