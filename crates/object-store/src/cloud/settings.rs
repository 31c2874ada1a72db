//! Combines a bucket's location, its credentials file and the environment into one set of variables.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;

use millrace_bucket::{BucketError, BucketResult};
use millrace_metadata::object_storage::{BucketLocation, parse_bucket_url};
use reqwest::Url;

const CA_CERTIFICATES: &str = "ca.crt";
const GOOGLE_KEY: &str = "GOOGLE_SERVICE_ACCOUNT_KEY";
const AZURE_ACCOUNT: &str = "AZURE_STORAGE_ACCOUNT_NAME";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Cloud {
    Aws,
    Google,
    Azure,
}

/// The names of one cloud's variables.
struct Names {
    prefix: &'static str,
    /// What a credentials file may set. None of these names a file, or a source of other credentials.
    allowed_in_file: &'static [&'static str],
    /// The sets of variables that are complete credentials. With one of them, the library does not
    /// ask the platform for any.
    key_sets: &'static [&'static [&'static str]],
    /// Says which keys to set.
    advice: &'static str,
    /// The variables that hold the endpoint, in the order of their precedence.
    endpoints: &'static [&'static str],
}

const AWS: Names = Names {
    prefix: "AWS_",
    allowed_in_file: &[
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_SESSION_TOKEN",
        "AWS_REGION",
        "AWS_DEFAULT_REGION",
        "AWS_ENDPOINT_URL",
        "AWS_VIRTUAL_HOSTED_STYLE_REQUEST",
        "AWS_SERVER_SIDE_ENCRYPTION",
        "AWS_SSE_KMS_KEY_ID",
    ],
    key_sets: &[&["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]],
    advice: "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    endpoints: &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"],
};

const GOOGLE: Names = Names {
    prefix: "GOOGLE_",
    allowed_in_file: &[GOOGLE_KEY],
    key_sets: &[&[GOOGLE_KEY], &["GOOGLE_SERVICE_ACCOUNT"], &["GOOGLE_APPLICATION_CREDENTIALS"]],
    advice: GOOGLE_KEY,
    endpoints: &["GOOGLE_BASE_URL"],
};

const AZURE: Names = Names {
    prefix: "AZURE_",
    allowed_in_file: &[
        AZURE_ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY",
        "AZURE_STORAGE_SAS_KEY",
        "AZURE_CLIENT_ID",
        "AZURE_CLIENT_SECRET",
        "AZURE_TENANT_ID",
    ],
    key_sets: &[
        &["AZURE_STORAGE_ACCOUNT_KEY"],
        &["AZURE_STORAGE_SAS_KEY"],
        &["AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_TENANT_ID"],
    ],
    advice: "AZURE_STORAGE_ACCOUNT_KEY, or AZURE_STORAGE_SAS_KEY, or AZURE_CLIENT_ID, \
             AZURE_CLIENT_SECRET and AZURE_TENANT_ID",
    endpoints: &["AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"],
};

pub(super) type Variables = BTreeMap<String, String>;

/// This holds secrets, so it does not implement `Debug`.
pub(super) struct Settings {
    pub(super) cloud: Cloud,
    pub(super) bucket: String,
    /// This is empty, or ends in a slash.
    pub(super) prefix: String,
    pub(super) variables: Variables,
    pub(super) ca_certificates: Option<String>,
}

/// Returns `None` if the file does not exist.
pub(super) fn read_credentials_file(path: &Path) -> BucketResult<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Ok(contents) => Ok(Some(contents)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => {
            Err(BucketError::AccessDenied(format!("the credentials file is unreadable: {error}")))
        }
    }
}

impl Settings {
    /// Fails unless there are explicit keys, or the location allows ambient credentials.
    pub(super) fn resolve(
        location: &BucketLocation,
        file_contents: Option<&[u8]>,
        mut environment: Variables,
    ) -> BucketResult<Settings> {
        let url = parse_bucket_url(&location.url).map_err(BucketError::Misconfigured)?;
        let (cloud, names, path) = match url.split_once("://") {
            Some(("s3", path)) => (Cloud::Aws, &AWS, path),
            Some(("gs", path)) => (Cloud::Google, &GOOGLE, path),
            Some(("az", path)) => (Cloud::Azure, &AZURE, path),
            _ => return Err(misconfigured("the bucket's URL is not in its normal form")),
        };
        let (bucket, prefix) = match path.split_once('/') {
            Some((bucket, prefix)) => (bucket.to_owned(), format!("{prefix}/")),
            None => (path.to_owned(), String::new()),
        };

        let mut variables = file_contents.map(parse_file).transpose()?.unwrap_or_default();
        let ca_certificates = variables.remove(CA_CERTIFICATES);
        variables.retain(|name, _| names.allowed_in_file.contains(&name.as_str()));
        // A platform describes its ambient credentials in the environment.
        let needs_platform = location.uses_ambient_credentials && !names.has_keys(&variables);
        if file_contents.is_none() || needs_platform {
            environment.retain(|name, _| name.starts_with(names.prefix));
            variables = trimmed(environment).into_iter().chain(variables).collect();
        }
        if !location.uses_ambient_credentials && !names.has_keys(&variables) {
            let text = format!("there are no credentials: set {}", names.advice);
            return Err(BucketError::AccessDenied(text));
        }

        let endpoint = names.choose_endpoint(&location.endpoint, &mut variables)?;
        match cloud {
            Cloud::Aws if !location.region.is_empty() => {
                variables.insert("AWS_REGION".to_owned(), location.region.clone());
            }
            Cloud::Azure if !variables.contains_key(AZURE_ACCOUNT) => {
                variables.insert(AZURE_ACCOUNT.to_owned(), azure_account_in(endpoint)?);
            }
            _ => {}
        }
        check_values(&variables)?;
        Ok(Settings { cloud, bucket, prefix, variables, ca_certificates })
    }
}

impl Names {
    fn has_keys(&self, variables: &Variables) -> bool {
        self.key_sets.iter().any(|set| set.iter().all(|name| variables.contains_key(*name)))
    }

    /// Leaves at most one endpoint in `variables`, and returns it. `declared` wins unless it is empty.
    fn choose_endpoint(
        &self,
        declared: &str,
        variables: &mut Variables,
    ) -> BucketResult<Option<Url>> {
        let inherited =
            Vec::from_iter(self.endpoints.iter().filter_map(|name| variables.remove(*name)));
        let text = match (declared, inherited.first()) {
            ("", None) => return Ok(None),
            ("", Some(inherited)) => inherited,
            _ => declared,
        };
        let is_plain = |url: &Url| {
            matches!(url.scheme(), "http" | "https") && !url.as_str().contains(['@', '?', '#'])
        };
        let Some(url) = Url::parse(text).ok().filter(is_plain) else {
            return Err(misconfigured(
                "the endpoint must be an http:// or https:// URL without credentials or a query",
            ));
        };
        variables
            .insert(self.endpoints[0].to_owned(), url.as_str().trim_end_matches('/').to_owned());
        Ok(Some(url))
    }
}

fn parse_file(contents: &[u8]) -> BucketResult<Variables> {
    // The parser's error could quote a secret.
    let variables: Variables = serde_json::from_slice(contents).map_err(|_| {
        BucketError::AccessDenied("the credentials file is not a JSON object of strings".to_owned())
    })?;
    Ok(trimmed(variables))
}

/// Drops the white space around each value, and then the empty values.
fn trimmed(variables: Variables) -> Variables {
    let variables = variables.into_iter().map(|(name, value)| (name, value.trim().to_owned()));
    variables.filter(|(_, value)| !value.is_empty()).collect()
}

/// Azure's endpoints have the form `https://ACCOUNT.blob.core.windows.net`.
fn azure_account_in(endpoint: Option<Url>) -> BucketResult<String> {
    let labels = endpoint.as_ref().and_then(|url| url.host_str()?.split_once('.'));
    match labels {
        Some((account, domain)) if domain.contains("blob.") => Ok(account.to_owned()),
        _ => Err(BucketError::Misconfigured(format!(
            "the storage account is unknown: set {AZURE_ACCOUNT}, or the account's endpoint"
        ))),
    }
}

/// The library puts these values into headers and host names, and panics on some that do not fit.
fn check_values(variables: &Variables) -> BucketResult<()> {
    for (name, value) in variables {
        let is_valid = match name.as_str() {
            GOOGLE_KEY => true,
            "AWS_REGION" | "AWS_DEFAULT_REGION" | AZURE_ACCOUNT => {
                value.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
            }
            _ => !value.contains(char::is_control),
        };
        if !is_valid {
            return Err(BucketError::Misconfigured(format!("{name} has an invalid character")));
        }
    }
    Ok(())
}

fn misconfigured(text: &str) -> BucketError {
    BucketError::Misconfigured(text.to_owned())
}

/// These tests build no client, so none of them can send a request.
#[cfg(test)]
mod tests {
    use super::*;

    type Pairs<'a> = &'a [(&'a str, &'a str)];

    const KEYS: Pairs = &[("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "secret")];

    fn at(url: &str) -> BucketLocation {
        BucketLocation { url: url.into(), ..Default::default() }
    }

    fn variables(pairs: Pairs) -> Variables {
        pairs.iter().map(|&(name, value)| (name.into(), value.into())).collect()
    }

    fn resolve(
        location: &BucketLocation,
        file: Option<Pairs>,
        environment: Pairs,
    ) -> BucketResult<Variables> {
        let contents = file.map(|pairs| serde_json::to_vec(&variables(pairs)).unwrap());
        let settings = Settings::resolve(location, contents.as_deref(), variables(environment))?;
        Ok(settings.variables)
    }

    #[test]
    fn incomplete_keys_are_rejected_with_the_names_to_set() {
        let cases: [(&str, Pairs, &str); 4] = [
            ("s3://b", &[("AWS_ACCESS_KEY_ID", "id"), ("AWS_SECRET_ACCESS_KEY", "\n")], AWS.advice),
            ("s3://b", &[("AWS_ROLE_ARN", "r"), ("AWS_WEB_IDENTITY_TOKEN_FILE", "/t")], AWS.advice),
            ("gs://b", KEYS, GOOGLE.advice),
            ("az://b", &[(AZURE_ACCOUNT, "a"), ("AZURE_CLIENT_ID", "id")], AZURE.advice),
        ];
        for (url, pairs, advice) in cases {
            let denied =
                BucketError::AccessDenied(format!("there are no credentials: set {advice}"));
            assert_eq!(resolve(&at(url), None, pairs), Err(denied.clone()));
            assert_eq!(resolve(&at(url), Some(pairs), &[]), Err(denied));
        }
    }

    #[test]
    fn a_file_replaces_the_environment_and_cannot_name_other_sources() {
        let file = [
            ("AWS_ACCESS_KEY_ID", "id\n"),
            ("AWS_SECRET_ACCESS_KEY", "secret\r\n"),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "/token"),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1:1"),
        ];
        let environment = [("AWS_SESSION_TOKEN", "of other keys")];
        assert_eq!(resolve(&at("s3://b"), Some(&file), &environment), Ok(variables(KEYS)));
        assert!(resolve(&at("s3://b"), Some(&[]), KEYS).is_err());

        let key_file = [("GOOGLE_APPLICATION_CREDENTIALS", "/key.json")];
        assert!(resolve(&at("gs://b"), Some(&key_file), &[]).is_err());
        assert_eq!(resolve(&at("gs://b"), None, &key_file), Ok(variables(&key_file)));
    }

    #[test]
    fn a_file_without_keys_adds_to_what_the_platform_provides() {
        let location = BucketLocation { uses_ambient_credentials: true, ..at("az://b") };
        let (account, token) = ((AZURE_ACCOUNT, "a"), ("AZURE_FEDERATED_TOKEN_FILE", "/token"));
        assert_eq!(
            resolve(&location, Some(&[account]), &[token]),
            Ok(variables(&[account, token]))
        );
    }

    #[test]
    fn the_location_overrides_the_endpoint_and_the_region() {
        let inherited = [("AWS_ENDPOINT_URL", "http://inherited/"), ("AWS_REGION", "inherited")];
        let environment = [KEYS, &inherited].concat();
        let chosen = |location| {
            let variables = resolve(&location, None, &environment).unwrap();
            format!("{} {}", variables["AWS_ENDPOINT_URL_S3"], variables["AWS_REGION"])
        };
        assert_eq!(chosen(at("s3://b")), "http://inherited inherited");
        let (endpoint, region) = ("https://declared".into(), "declared".into());
        assert_eq!(
            chosen(BucketLocation { endpoint, region, ..at("s3://b") }),
            "https://declared declared"
        );
    }

    #[test]
    fn an_azure_endpoint_names_the_account() {
        let key = [("AZURE_STORAGE_ACCOUNT_KEY", "key")];
        assert!(matches!(
            resolve(&at("az://b"), Some(&key), &[]),
            Err(BucketError::Misconfigured(_))
        ));
        let endpoint = "https://shop.blob.core.windows.net".into();
        let location = BucketLocation { endpoint, ..at("az://b") };
        assert_eq!(resolve(&location, Some(&key), &[]).unwrap()[AZURE_ACCOUNT], "shop");
    }

    #[test]
    fn values_that_do_not_fit_a_request_are_rejected_without_being_quoted() {
        for pair in [
            ("AWS_ENDPOINT_URL", "hunter2:9000"),
            ("AWS_ENDPOINT_URL", "https://user:hunter2@store"),
            ("AWS_ENDPOINT_URL", "https://store?sig=hunter2"),
            ("AWS_REGION", "hunter2/"),
            ("AWS_SESSION_TOKEN", "hunter2\nhunter2"),
        ] {
            let error = resolve(&at("s3://b"), Some(&[KEYS, &[pair]].concat()), &[]).unwrap_err();
            assert!(
                matches!(&error, BucketError::Misconfigured(text) if !text.contains("hunter2"))
            );
        }
    }
}
