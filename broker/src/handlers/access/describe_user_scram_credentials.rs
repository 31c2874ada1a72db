//! DescribeUserScramCredentials (KIP-554).

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_user_scram_credentials_response::{
    CredentialInfo, DescribeUserScramCredentialsResult,
};
use kafka_protocol::messages::{
    DescribeUserScramCredentialsRequest, DescribeUserScramCredentialsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;

use super::handlers::{AccessHandlers, duplicate_user_error};
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;

impl AccessHandlers {
    pub(crate) fn describe_user_scram_credentials(
        &self,
        call: Call<'_>,
        request: DescribeUserScramCredentialsRequest,
    ) -> DescribeUserScramCredentialsResponse {
        let requested = request.users.unwrap_or_default();
        let response = DescribeUserScramCredentialsResponse::default().with_error_message(None);
        if let Err(code) = call.caller.authorize_cluster(Operation::Describe) {
            let denied = DescribeUserScramCredentialsResult::default().with_error_code(code.code());
            return response
                .with_error_code(code.code())
                .with_results(vec![denied; requested.len()]);
        }
        let image = self.metadata.image();
        let names: Vec<StrBytes> = if requested.is_empty() {
            let users = image.access().users().filter(|(_, user)| !user.credentials.is_empty());
            users.map(|(name, _)| name.to_owned().into()).collect()
        } else {
            requested.into_iter().map(|user| user.name).collect()
        };
        let results = deduplicate(names, Clone::clone).into_iter().map(|(name, is_duplicate)| {
            let result = if is_duplicate {
                Err(duplicate_user_error())
            } else {
                credentials_of(&image, &name)
            };
            let (error_code, error_message) = code_and_message(&result);
            DescribeUserScramCredentialsResult::default()
                .with_user(name)
                .with_error_code(error_code)
                .with_error_message(error_message)
                .with_credential_infos(result.unwrap_or_default())
        });
        response.with_results(results.collect())
    }
}

fn credentials_of(image: &ClusterState, name: &str) -> Result<Vec<CredentialInfo>, ApiError> {
    let Some(user) = image.access().user(name).filter(|user| !user.credentials.is_empty()) else {
        return Err(ApiError::new(Code::ResourceNotFound, "the user has no credential"));
    };
    let credentials = user.credentials.iter().map(|(&mechanism, credential)| {
        CredentialInfo::default()
            .with_mechanism(mechanism as i8)
            .with_iterations(credential.iterations as i32)
    });
    Ok(credentials.collect())
}
