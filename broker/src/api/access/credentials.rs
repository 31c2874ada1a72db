//! DescribeUserScramCredentials and AlterUserScramCredentials (KIP-554).

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_metadata::access::{Operation, check_user_name};
use millrace_rpc::proto::alter_access_request::Credentials;
use millrace_rpc::proto::alter_access_request::edit::Kind;
use millrace_sasl::{ITERATIONS, from_salted_password};

use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::repeats::distinct;
use crate::node::Node;

const MAX_SALT_BYTES: usize = 1024;

pub(in crate::api) fn describe(
    node: &Node,
    caller: &Caller,
    request: DescribeUserScramCredentialsRequest,
) -> DescribeUserScramCredentialsResponse {
    let (state, asked) = (node.state(), request.users.unwrap_or_default());
    let response = DescribeUserScramCredentialsResponse::default().with_error_message(None);
    if let Err(code) = caller.on_cluster(Operation::Describe) {
        let refused = DescribeUserScramCredentialsResult::default().with_error_code(code.code());
        return response.with_error_code(code.code()).with_results(vec![refused; asked.len()]);
    }
    let names: Vec<StrBytes> = if asked.is_empty() {
        let all = state.access().users().filter(|(_, user)| !user.credentials.is_empty());
        all.map(|(name, _)| name.to_owned().into()).collect()
    } else {
        asked.into_iter().map(|it| it.name).collect()
    };
    let results = distinct(names, Clone::clone).into_iter().map(|(name, is_repeated)| {
        let found = match state.access().user(&name).filter(|it| !it.credentials.is_empty()) {
            _ if is_repeated => Err(repeated()),
            None => Err(Failure::new(Code::ResourceNotFound, "the user has no credential")),
            Some(user) => Ok(&user.credentials),
        };
        let (code, message) = error_of(&found);
        let infos = found.into_iter().flatten().map(|(&mechanism, credential)| {
            CredentialInfo::default()
                .with_mechanism(mechanism as i8)
                .with_iterations(credential.iterations as i32)
        });
        DescribeUserScramCredentialsResult::default()
            .with_user(name)
            .with_error_code(code)
            .with_error_message(message)
            .with_credential_infos(infos.collect())
    });
    response.with_results(results.collect())
}

pub(in crate::api) async fn alter(
    node: &Node,
    caller: &Caller,
    request: AlterUserScramCredentialsRequest,
) -> AlterUserScramCredentialsResponse {
    let admitted = caller.on_cluster(Operation::Alter);
    let deletions = request.deletions.iter().map(|it| (&it.name, it.mechanism, None));
    let upsertions = request.upsertions.iter().map(|it| (&it.name, it.mechanism, Some(it)));
    let edits = distinct(deletions.chain(upsertions).collect(), |(name, ..)| *name);
    let asked = edits.iter().map(|&((name, mechanism, new), is_repeated)| {
        admitted?;
        check_user_name(name).map_err(|error| Failure::new(Code::UnacceptableCredential, error))?;
        let unknown = || Failure::new(Code::UnsupportedSaslMechanism, "the mechanism is unknown");
        let mechanism = ScramMechanism::from_code(mechanism).ok_or_else(unknown)?;
        let mut edit = Credentials { user: name.to_string(), ..Credentials::default() };
        match new {
            None => edit.remove.push(mechanism as i32),
            Some(new) => edit.set.push((mechanism, credential(mechanism, new)?).into()),
        }
        if is_repeated { Err(repeated()) } else { Ok(Kind::Credentials(edit)) }
    });
    let outcomes = super::alter(node, asked.collect::<Vec<_>>().into_iter(), false).await;
    let results = edits.into_iter().zip(outcomes).map(|(((name, _, new), _), outcome)| {
        let verb = if new.is_some() { "set" } else { "removed" };
        caller.note_change(&outcome, format_args!("{verb} a credential of the user {:?}", &**name));
        let (code, message) = error_of(&outcome);
        AlterUserScramCredentialsResult::default()
            .with_user(name.clone())
            .with_error_code(code)
            .with_error_message(message)
    });
    AlterUserScramCredentialsResponse::default().with_results(results.collect())
}

fn credential(
    mechanism: ScramMechanism,
    new: &ScramCredentialUpsertion,
) -> Result<ScramCredential, Failure> {
    let fault = match u32::try_from(new.iterations).ok().filter(|it| ITERATIONS.contains(it)) {
        None => {
            format!("the iterations must be from {} to {}", ITERATIONS.start(), ITERATIONS.end())
        }
        Some(_) if new.salt.len() > MAX_SALT_BYTES => {
            format!("a salt has at most {MAX_SALT_BYTES} bytes")
        }
        Some(_) if new.salted_password.is_empty() => "the salted password is empty".to_owned(),
        Some(iterations) => {
            let salt = new.salt.to_vec();
            return Ok(from_salted_password(mechanism, &new.salted_password, salt, iterations));
        }
    };
    Err(Failure::new(Code::UnacceptableCredential, fault))
}

fn repeated() -> Failure {
    Failure::new(Code::DuplicateResource, "the request names this user more than once")
}
