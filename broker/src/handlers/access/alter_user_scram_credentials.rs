//! AlterUserScramCredentials (KIP-554).

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::alter_user_scram_credentials_request::ScramCredentialUpsertion;
use kafka_protocol::messages::alter_user_scram_credentials_response::AlterUserScramCredentialsResult;
use kafka_protocol::messages::{
    AlterUserScramCredentialsRequest, AlterUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;
use millrace_credentials::{ScramCredential, ScramMechanism};
use millrace_metadata::access::{Operation, check_user_name};
use millrace_rpc::proto::alter_access_request::Credentials;
use millrace_rpc::proto::alter_access_request::edit::Kind;
use millrace_sasl::{ITERATIONS, from_salted_password};

use super::handlers::{AccessHandlers, duplicate_user_error};
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;

const MAX_SALT_BYTES: usize = 1024;

struct Alteration<'a> {
    user: &'a StrBytes,
    mechanism: i8,
    /// `None` deletes the credential.
    upsertion: Option<&'a ScramCredentialUpsertion>,
}

impl AccessHandlers {
    pub(crate) async fn alter_user_scram_credentials(
        &self,
        call: Call<'_>,
        request: AlterUserScramCredentialsRequest,
    ) -> AlterUserScramCredentialsResponse {
        let authorization = call.caller.authorize_cluster(Operation::Alter);
        let deletions = request.deletions.iter().map(|deletion| Alteration {
            user: &deletion.name,
            mechanism: deletion.mechanism,
            upsertion: None,
        });
        let upsertions = request.upsertions.iter().map(|upsertion| Alteration {
            user: &upsertion.name,
            mechanism: upsertion.mechanism,
            upsertion: Some(upsertion),
        });
        let alterations =
            deduplicate(deletions.chain(upsertions).collect(), |alteration| alteration.user);
        let edits = alterations.iter().map(|(alteration, is_duplicate)| {
            authorization?;
            let edit = parse_alteration(alteration)?;
            if *is_duplicate { Err(duplicate_user_error()) } else { Ok(Kind::Credentials(edit)) }
        });
        let results = self.alter_access(edits.collect(), false).await;
        let results = alterations.into_iter().zip(results).map(|((alteration, _), result)| {
            let verb = if alteration.upsertion.is_some() { "set" } else { "removed" };
            let user = alteration.user.as_str();
            call.caller
                .audit_change(&result, format_args!("{verb} a credential of the user {user:?}"));
            let (error_code, error_message) = code_and_message(&result);
            AlterUserScramCredentialsResult::default()
                .with_user(alteration.user.clone())
                .with_error_code(error_code)
                .with_error_message(error_message)
        });
        AlterUserScramCredentialsResponse::default().with_results(results.collect())
    }
}

fn parse_alteration(alteration: &Alteration<'_>) -> Result<Credentials, ApiError> {
    check_user_name(alteration.user).map_err(unacceptable)?;
    let Some(mechanism) = ScramMechanism::from_code(alteration.mechanism) else {
        return Err(ApiError::new(Code::UnsupportedSaslMechanism, "the mechanism is unknown"));
    };
    let mut edit = Credentials { user: alteration.user.to_string(), ..Credentials::default() };
    match alteration.upsertion {
        None => edit.remove.push(mechanism as i32),
        Some(upsertion) => {
            edit.set.push((mechanism, parse_credential(mechanism, upsertion)?).into())
        }
    }
    Ok(edit)
}

fn parse_credential(
    mechanism: ScramMechanism,
    upsertion: &ScramCredentialUpsertion,
) -> Result<ScramCredential, ApiError> {
    let iterations = u32::try_from(upsertion.iterations).ok();
    let Some(iterations) = iterations.filter(|iterations| ITERATIONS.contains(iterations)) else {
        let (min, max) = (ITERATIONS.start(), ITERATIONS.end());
        return Err(unacceptable(format!("the iterations must be from {min} to {max}")));
    };
    if upsertion.salt.len() > MAX_SALT_BYTES {
        return Err(unacceptable(format!("a salt has at most {MAX_SALT_BYTES} bytes")));
    }
    if upsertion.salted_password.is_empty() {
        return Err(unacceptable("the salted password is empty"));
    }
    Ok(from_salted_password(
        mechanism,
        &upsertion.salted_password,
        upsertion.salt.to_vec(),
        iterations,
    ))
}

fn unacceptable(message: impl ToString) -> ApiError {
    ApiError::new(Code::UnacceptableCredential, message)
}
