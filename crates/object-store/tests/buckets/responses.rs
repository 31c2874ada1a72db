//! The documented responses of the three clouds, from a server on loopback that repeats one response.

use std::sync::Arc;

use futures::StreamExt;
use millrace_bucket::BucketError::{
    AccessDenied, ConditionFailed, Misconfigured, NotFound, Unavailable,
};
use millrace_bucket::{Condition, Version};
use parking_lot::Mutex;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpListener;

use crate::Client;
use crate::conformance::{errors_of_all_requests, put};

const SCHEMES: [&str; 3] = ["s3", "gs", "az"];
const SECRET: &str = "c2VjcmV0";

/// The heads of the requests so far, in lower case.
type Requests = Arc<Mutex<Vec<String>>>;

/// `head` is the status, and any lines of headers after it.
async fn serve(scheme: &str, head: &str, body: &str) -> (Client, Requests) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let length = body.len();
    let response =
        format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n{body}");
    let requests = Requests::default();
    let received = requests.clone();
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let (mut socket, mut head) = (BufReader::new(socket), String::new());
            while socket.read_line(&mut head).await.unwrap() > "\r\n".len() {}
            let head = head.to_lowercase();
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            socket.read_exact(&mut body).await.unwrap();
            received.lock().push(head);
            socket.write_all(response.as_bytes()).await.unwrap();
        }
    });
    let google_key = json!({
        "private_key": SECRET, "private_key_id": "id", "client_email": "", "disable_oauth": true,
    });
    let credentials = json!({
        "AWS_ACCESS_KEY_ID": "id",
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": SECRET,
        "GOOGLE_SERVICE_ACCOUNT_KEY": format!("{google_key:#}"),
        "AZURE_STORAGE_ACCOUNT_NAME": "account",
        "AZURE_STORAGE_SAS_KEY": format!("sv=2024-11-04&sig={SECRET}"),
    });
    (Client::new(&format!("{scheme}://bucket/prefix"), &endpoint, &credentials), requests)
}

async fn fail_with(scheme: &str, status: u16, code: &str) -> (Client, Requests) {
    let body = format!("<Error><Code>{code}</Code><Message>You sent {SECRET}</Message></Error>");
    serve(scheme, &format!("{status} Failed"), &body).await
}

fn replacing() -> Condition {
    Condition::Unchanged(Version { e_tag: Some("\"tag\"".into()), version: Some("7".into()) })
}

#[tokio::test]
async fn errors_name_only_the_status_and_the_code() {
    let missing = |code| Misconfigured(format!("the bucket does not exist (404 {code})"));
    let responded = |cause| format!("the store responded with {cause}");
    for (status, code, expected) in [
        (404, "NoSuchBucket", missing("NoSuchBucket")),
        (404, "ContainerNotFound", missing("ContainerNotFound")),
        (404, "no such page", Misconfigured(responded("404"))),
        (403, "AuthenticationFailed", AccessDenied(responded("403 AuthenticationFailed"))),
        (400, "ExpiredToken", AccessDenied(responded("400 ExpiredToken"))),
        (501, "NotImplemented", Misconfigured(responded("501 NotImplemented"))),
    ] {
        for scheme in SCHEMES {
            let (client, _) = fail_with(scheme, status, code).await;
            for error in errors_of_all_requests(&*client.bucket).await {
                assert_eq!(error, expected, "{scheme}");
            }
        }
    }
}

#[tokio::test]
async fn a_listing_that_finds_no_key_means_a_missing_bucket() {
    let (client, _) = fail_with("s3", 404, "NoSuchKey").await;
    let missing =
        Misconfigured("the store does not know the bucket. Check its name and the endpoint".into());
    assert_eq!(client.bucket.list("a").next().await, Some(Err(missing.clone())));
    assert_eq!(client.bucket.list_directories("a").await, Err(missing));
}

#[tokio::test]
async fn missing_objects_and_failed_conditions_are_recognized() {
    for (scheme, missing) in [("s3", "NoSuchKey"), ("gs", "NoSuchKey"), ("az", "BlobNotFound")] {
        for (status, code) in [(404, missing), (416, "InvalidRange")] {
            let (client, _) = fail_with(scheme, status, code).await;
            assert_eq!(client.bucket.get("key", Some(5..6)).await, Err(NotFound));
        }
        for (status, code) in [(404, missing), (409, "ConditionalRequestConflict"), (412, "Failed")]
        {
            let (client, requests) = fail_with(scheme, status, code).await;
            assert_eq!(
                put(&*client.bucket, "key", "text", replacing()).await,
                Err(ConditionFailed)
            );
            assert_eq!(requests.lock().len(), 1);
        }
    }
}

#[tokio::test]
async fn writes_carry_the_stores_own_conditions() {
    let e_tag = Version { e_tag: Some("\"new\"".into()), version: None };
    let generation = Version { e_tag: None, version: Some("8".into()) };
    for (scheme, absent, unchanged, version) in [
        ("s3", "if-none-match: *", "if-match: \"tag\"", &e_tag),
        ("az", "if-none-match: *", "if-match: \"tag\"", &e_tag),
        ("gs", "x-goog-if-generation-match: 0", "x-goog-if-generation-match: 7", &generation),
    ] {
        let (client, requests) =
            serve(scheme, "200 OK\r\netag: \"new\"\r\nx-goog-generation: 8", "").await;
        for (condition, header) in [(Condition::Absent, absent), (replacing(), unchanged)] {
            assert_eq!(put(&*client.bucket, "key", "text", condition).await.as_ref(), Ok(version));
            let request = requests.lock().pop().unwrap();
            assert!(request.lines().any(|line| line == header), "{request}");
        }
    }
}

#[tokio::test]
async fn throttling_is_retried_twice() {
    let (client, requests) = fail_with("s3", 503, "SlowDown").await;
    let throttled = Unavailable("the store responded with 503 SlowDown".into());
    assert_eq!(client.bucket.get("key", None).await, Err(throttled));
    assert_eq!(requests.lock().len(), 3);
}

#[tokio::test]
async fn a_redirect_names_the_region_and_is_not_followed() {
    let head = "301 Moved\r\nlocation: /elsewhere\r\nx-amz-bucket-region: eu-west-1";
    let (client, requests) = serve("s3", head, "").await;
    let moved = Misconfigured("the bucket is in the region eu-west-1".into());
    assert_eq!(client.bucket.get("key", None).await, Err(moved));
    assert_eq!(requests.lock().len(), 1);
}

#[tokio::test]
async fn a_bulk_delete_fails_if_one_key_does() {
    let body = "<DeleteResult><Deleted><Key>prefix/a</Key></Deleted><Error><Key>prefix/b</Key>\
                <Code>AccessDenied</Code><Message>Denied</Message></Error></DeleteResult>";
    let (client, requests) = serve("s3", "200 OK", body).await;
    let denied = AccessDenied("the store responded with 403 AccessDenied".into());
    assert_eq!(client.bucket.delete(vec!["a".into(), "b".into()]).await, Err(denied));
    assert_eq!(requests.lock().len(), 1);
}

#[tokio::test]
async fn malformed_credentials_are_not_quoted() {
    for (scheme, credentials) in [
        ("s3", json!(SECRET)),
        ("gs", json!({ "GOOGLE_SERVICE_ACCOUNT_KEY": json!(SECRET).to_string() })),
        (
            "az",
            json!({ "AZURE_STORAGE_ACCOUNT_NAME": "a", "AZURE_STORAGE_ACCOUNT_KEY": format!("{SECRET}!") }),
        ),
    ] {
        let (client, requests) = serve(scheme, "200 OK", "").await;
        client.set_credentials(&credentials);
        let error = client.bucket.get("key", None).await.unwrap_err();
        assert!(matches!(&error, AccessDenied(text) if !text.contains(SECRET)), "{error:?}");
        assert_eq!(requests.lock().len(), 0);
    }
}
