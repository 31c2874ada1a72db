//! Maps failures to [`BucketError`]. Of a response, only the status and the error code reach a text.

use std::error::Error;
use std::io;

use millrace_bucket::BucketError;
use object_store::client::{HttpError, HttpErrorKind};
use reqwest::header::HeaderMap;
use reqwest::{Method, StatusCode};
use rustls::CertificateError;

const MAX_CODE_BYTES: usize = 64;

/// Maps a response whose status is not a success. It may come from a service that issues tokens.
pub(super) fn from_response(
    method: &Method,
    status: StatusCode,
    headers: &HeaderMap,
    body: &str,
) -> BucketError {
    let header = |name| headers.get(name)?.to_str().ok().filter(|value| is_code(value));
    let code = header("x-ms-error-code")
        .or_else(|| code_between(body, "<Code>", "<"))
        .or_else(|| code_between(body.split_once("\"error\"")?.1, "\"", "\""));
    let is_wrong_region = status.is_redirection() || code == Some("AuthorizationHeaderMalformed");
    if is_wrong_region && let Some(region) = header("x-amz-bucket-region") {
        return BucketError::Misconfigured(format!("the bucket is in the region {region}"));
    }
    classify(status, code, method == Method::PUT)
}

fn classify(status: StatusCode, code: Option<&str>, is_put: bool) -> BucketError {
    let cause = match code {
        Some(code) => format!("{} {code}", status.as_u16()),
        None => status.as_u16().to_string(),
    };
    let text = format!("the store responded with {cause}");
    match (status.as_u16(), code.unwrap_or_default()) {
        (_, "NoSuchBucket" | "ContainerNotFound" | "ContainerBeingDeleted") => {
            BucketError::Misconfigured(format!("the bucket does not exist ({cause})"))
        }
        // Any other 404 may come from a server that is not the store, and proves nothing.
        (404, "NoSuchKey" | "BlobNotFound") | (416, _) => BucketError::NotFound,
        (409, "BlobImmutableDueToPolicy" | "BlobImmutableDueToLegalHold" | "BlobArchived") => {
            BucketError::Misconfigured(text)
        }
        (304 | 409 | 412, _) if is_put => BucketError::ConditionFailed,
        (401 | 403, _)
        | (
            400,
            "ExpiredToken"
            | "ExpiredTokenException"
            | "InvalidAuthenticationInfo"
            | "InvalidIdentityToken"
            | "InvalidSecurity"
            | "InvalidToken"
            | "TokenRefreshRequired"
            | "invalid_client"
            | "invalid_grant"
            | "invalid_request"
            | "unauthorized_client",
        ) => BucketError::AccessDenied(text),
        (501, _) => BucketError::Misconfigured(text),
        (408 | 409 | 429 | 499.., _)
        | (
            400,
            "BadDigest"
            | "IDPCommunicationError"
            | "IncompleteBody"
            | "RequestTimeout"
            | "Throttling"
            | "XAmzContentSHA256Mismatch",
        ) => BucketError::Unavailable(text),
        _ => BucketError::Misconfigured(text),
    }
}

fn code_between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    let (code, _) = text.split_once(before)?.1.split_once(after)?;
    is_code(code).then_some(code)
}

fn is_code(text: &str) -> bool {
    (1..=MAX_CODE_BYTES).contains(&text.len())
        && text.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
}

/// Maps a request that got no response, or only a part of one.
pub(super) fn from_transport(error: &HttpError) -> BucketError {
    if let Some(error) = find::<rustls::Error>(error) {
        return from_tls(error);
    }
    let is_dns = causes(error).any(|cause| cause.to_string().starts_with("dns error"));
    let text = match (error.kind(), find::<io::Error>(error)) {
        (HttpErrorKind::InvalidRequest, _) => return invalid_request(),
        (HttpErrorKind::Timeout, _) => "the connection to the store timed out".to_owned(),
        (HttpErrorKind::Connect, _) if is_dns => {
            "the store's host name does not resolve".to_owned()
        }
        (HttpErrorKind::Connect, Some(cause)) => {
            format!("the store is unreachable: {}", cause.kind())
        }
        (HttpErrorKind::Connect, None) => "the store is unreachable".to_owned(),
        _ => "the connection to the store broke".to_owned(),
    };
    BucketError::Unavailable(text)
}

fn invalid_request() -> BucketError {
    BucketError::Misconfigured("the endpoint or a credential is not valid in a request".to_owned())
}

fn from_tls(error: &rustls::Error) -> BucketError {
    use CertificateError::{
        Expired, ExpiredContext, NotValidForName, NotValidForNameContext, UnknownIssuer,
    };
    let text = match error {
        rustls::Error::InvalidCertificate(UnknownIssuer) => {
            "the store's certificate is from an unknown authority: add that as ca.crt"
        }
        rustls::Error::InvalidCertificate(NotValidForName | NotValidForNameContext { .. }) => {
            "the store's certificate is not for the endpoint's host name"
        }
        rustls::Error::InvalidCertificate(Expired | ExpiredContext { .. }) => {
            "the store's certificate has expired"
        }
        rustls::Error::InvalidCertificate(_) => "the store's certificate is invalid",
        rustls::Error::InvalidMessage(_) => "the endpoint does not use TLS",
        _ => return BucketError::Unavailable("the TLS connection to the store failed".to_owned()),
    };
    BucketError::Misconfigured(text.to_owned())
}

/// Maps an error of the library, which usually wraps one that the HTTP client has mapped already.
pub(super) fn translate(error: object_store::Error) -> BucketError {
    if let Some(mapped) = find::<BucketError>(&error) {
        return mapped.clone();
    }
    if let Some(error) = find::<HttpError>(&error) {
        return from_transport(error);
    }
    BucketError::Unavailable("the store's response or the platform's token is unusable".to_owned())
}

/// A directory without objects has an empty listing, so a listing can only miss the bucket itself.
pub(super) fn translate_list(error: object_store::Error) -> BucketError {
    match translate(error) {
        BucketError::NotFound => BucketError::Misconfigured(
            "the store does not know the bucket. Check its name and the endpoint".to_owned(),
        ),
        error => error,
    }
}

/// Also maps the failure of one key in a bulk delete, whose response as a whole is a success. The
/// library has the cause only in its text.
pub(super) fn translate_delete(error: object_store::Error) -> BucketError {
    use object_store::Error::{NotFound, PermissionDenied, Unauthenticated};
    if find::<HttpError>(&error).is_some() {
        return translate(error);
    }
    let text = error.to_string();
    let code = code_between(&text, "(code: ", ")");
    let status = match (&error, code) {
        (_, Some("NoSuchKey")) => return BucketError::NotFound,
        (NotFound { .. }, _) => return BucketError::NotFound,
        (PermissionDenied { .. }, _) | (_, Some("AccessDenied" | "403")) => StatusCode::FORBIDDEN,
        (Unauthenticated { .. }, _) | (_, Some("401")) => StatusCode::UNAUTHORIZED,
        (_, Some(code)) => {
            return BucketError::Unavailable(format!("the store did not delete an object: {code}"));
        }
        (_, None) => return translate(error),
    };
    classify(status, code, false)
}

fn find<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    causes(error).find_map(|cause| cause.downcast_ref())
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    // The `source` of an `io::Error` skips the error that it wraps.
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}
