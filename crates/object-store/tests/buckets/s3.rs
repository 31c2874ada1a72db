//! `s3://` buckets, on a real server.

use millrace_bucket::BucketError::{AccessDenied, Misconfigured, NotFound, Unavailable};
use millrace_bucket::Condition;

use crate::Client;
use crate::conformance::{self, errors_of_all_requests, list, put};
use crate::seaweedfs::{BUCKET_URL, SeaweedFs, keys_of};

/// One test has all the checks, because the server takes seconds to start.
#[tokio::test]
async fn it_works_with_seaweedfs() {
    let Some(server) = SeaweedFs::start().await else { return };
    let url = format!("{BUCKET_URL}/some/prefix");
    let client = Client::new(&url, &server.http_endpoint, &keys_of("writer"));
    conformance::check(&*client.bucket).await;
    the_path_is_a_prefix_of_every_key(&server).await;
    a_missing_bucket_is_not_a_missing_object(&server).await;
    corrected_keys_work_at_once(&server).await;
    a_reader_may_only_read(&server).await;
    https_needs_the_private_authority(&server).await;

    drop(server);
    for error in errors_of_all_requests(&*client.bucket).await {
        assert_eq!(error, Unavailable("the store is unreachable: connection refused".into()));
    }
}

async fn the_path_is_a_prefix_of_every_key(server: &SeaweedFs) {
    let open = |path| {
        Client::new(&format!("{BUCKET_URL}{path}"), &server.http_endpoint, &keys_of("writer"))
    };
    put(&*open("/x/y").bucket, "a/b", "text", Condition::None).await.unwrap();
    assert_eq!(list(&*open("").bucket, "x").await, ["x/y/a/b"]);
    assert_eq!(open("/x/y2").bucket.get("a/b", None).await, Err(NotFound));
}

async fn a_missing_bucket_is_not_a_missing_object(server: &SeaweedFs) {
    let client = Client::new("s3://missing/prefix", &server.http_endpoint, &keys_of("writer"));
    let missing = Misconfigured("the bucket does not exist (404 NoSuchBucket)".into());
    assert_eq!(client.bucket.get("owner", None).await, Err(missing.clone()));
    assert_eq!(client.bucket.list_directories("a").await, Err(missing));
}

async fn corrected_keys_work_at_once(server: &SeaweedFs) {
    let client = Client::new(BUCKET_URL, &server.http_endpoint, &keys_of("stranger"));
    for error in errors_of_all_requests(&*client.bucket).await {
        assert_eq!(error, AccessDenied("the store responded with 403 InvalidAccessKeyId".into()));
    }
    let mut keys = keys_of("writer");
    keys["AWS_SECRET_ACCESS_KEY"] = "wrong".into();
    client.set_credentials(&keys);
    for error in errors_of_all_requests(&*client.bucket).await {
        assert_eq!(
            error,
            AccessDenied("the store responded with 403 SignatureDoesNotMatch".into())
        );
    }
    client.set_credentials(&keys_of("writer"));
    put(&*client.bucket, "rotated", "text", Condition::Absent).await.unwrap();
    assert_eq!(format!("{:?}", client.bucket), r#"CloudBucket("s3://bucket")"#);
}

async fn a_reader_may_only_read(server: &SeaweedFs) {
    let client = Client::new(BUCKET_URL, &server.http_endpoint, &keys_of("reader"));
    let denied = AccessDenied("the store responded with 403 AccessDenied".into());
    assert_eq!(put(&*client.bucket, "probe", "new", Condition::None).await, Err(denied.clone()));
    assert_eq!(client.bucket.delete(vec!["probe".into()]).await, Err(denied));
    assert_eq!(client.bucket.get("probe", None).await.unwrap().bytes, "text");
}

async fn https_needs_the_private_authority(server: &SeaweedFs) {
    let mut keys = keys_of("reader");
    let client = Client::new(BUCKET_URL, &server.https_endpoint, &keys);
    let text = "the store's certificate is from an unknown authority: add that as ca.crt";
    assert_eq!(client.bucket.get("probe", None).await, Err(Misconfigured(text.into())));

    keys["ca.crt"] = "not a certificate".into();
    client.set_credentials(&keys);
    let text = "ca.crt holds no certificate in PEM form";
    assert_eq!(client.bucket.get("probe", None).await, Err(Misconfigured(text.into())));

    keys["ca.crt"] = server.ca_certificate.clone().into();
    client.set_credentials(&keys);
    assert_eq!(client.bucket.get("probe", None).await.unwrap().bytes, "text");

    let plain = Client::new(BUCKET_URL, &server.http_endpoint.replace("http:", "https:"), &keys);
    let text = "the endpoint does not use TLS";
    assert_eq!(plain.bucket.get("probe", None).await, Err(Misconfigured(text.into())));
}
