//! What the `Bucket` trait promises, whatever implements it.

use bytes::Bytes;
use futures::future::join_all;
use futures::{StreamExt, TryStreamExt, stream};
use millrace_bucket::BucketError::{ConditionFailed, NotFound};
use millrace_bucket::{Bucket, BucketError, BucketResult, Condition, Object, Version};

/// The bucket must be empty, and is left empty.
pub(crate) async fn check(bucket: &dyn Bucket) {
    a_new_bucket_is_empty(bucket).await;
    reads_return_what_was_written(bucket).await;
    a_segment_is_read_in_ranges(bucket).await;
    conditions_are_enforced(bucket).await;
    one_of_several_racing_writers_wins(bucket).await;
    listings_follow_whole_directories(bucket).await;
    listings_and_deletes_span_several_pages(bucket).await;
}

pub(crate) async fn put(
    bucket: &dyn Bucket,
    key: &str,
    text: &str,
    condition: Condition,
) -> BucketResult<Version> {
    bucket.put(key, vec![Bytes::from(text.to_owned())], condition).await
}

pub(crate) async fn list(bucket: &dyn Bucket, directory: &str) -> Vec<String> {
    let mut keys: Vec<String> = bucket.list(directory).try_collect().await.unwrap();
    keys.sort();
    keys
}

pub(crate) async fn delete(bucket: &dyn Bucket, keys: &[&str]) {
    bucket.delete(keys.iter().map(|key| key.to_string()).collect()).await.unwrap();
}

/// Sends every kind of request, expects each to fail, and returns the errors.
pub(crate) async fn errors_of_all_requests(bucket: &dyn Bucket) -> Vec<BucketError> {
    let version = Version { e_tag: Some("\"1\"".into()), version: Some("1".into()) };
    vec![
        bucket.get("a/b", None).await.unwrap_err(),
        bucket.get("a/b", Some(1..2)).await.unwrap_err(),
        put(bucket, "a/b", "text", Condition::None).await.unwrap_err(),
        put(bucket, "a/b", "text", Condition::Absent).await.unwrap_err(),
        put(bucket, "a/b", "text", Condition::Unchanged(version)).await.unwrap_err(),
        bucket.delete(vec!["a/b".into()]).await.unwrap_err(),
        bucket.list("a").try_collect::<Vec<_>>().await.unwrap_err(),
        bucket.list_directories("a").await.unwrap_err(),
    ]
}

async fn a_new_bucket_is_empty(bucket: &dyn Bucket) {
    assert_eq!(bucket.get("owner", None).await, Err(NotFound));
    assert_eq!(bucket.get("a/b", Some(0..1)).await, Err(NotFound));
    assert_eq!(list(bucket, "a").await, [""; 0]);
    assert_eq!(bucket.list_directories("a").await, Ok(vec![]));
    delete(bucket, &["a/b"]).await;
    delete(bucket, &[]).await;
}

async fn reads_return_what_was_written(bucket: &dyn Bucket) {
    let key = "reads/id=A_b-1.seg";
    let parts = ["012", "", "3456789"].map(Bytes::from).to_vec();
    let version = bucket.put(key, parts, Condition::None).await.unwrap();
    let object = |text| Ok(Object { bytes: Bytes::from(text), version: version.clone() });
    assert_eq!(bucket.get(key, None).await, object("0123456789"));
    assert_eq!(bucket.get(key, Some(2..5)).await, object("234"));
    assert_eq!(bucket.get(key, Some(9..100)).await, object("9"));
    assert_eq!(bucket.get(key, Some(10..11)).await, Err(NotFound));
    assert_eq!(bucket.get(key, Some(50..60)).await, Err(NotFound));

    bucket.put(key, vec![], Condition::None).await.unwrap();
    assert_eq!(bucket.get(key, None).await.unwrap().bytes, "");
    delete(bucket, &["reads/missing", key]).await;
    assert_eq!(bucket.get(key, None).await, Err(NotFound));
}

async fn a_segment_is_read_in_ranges(bucket: &dyn Bucket) {
    let parts = Vec::from_iter((0..16).map(|index| Bytes::from(vec![index; 1 << 20])));
    let whole = parts.concat();
    bucket.put("segment", parts, Condition::Absent).await.unwrap();
    for start in [0, (5 << 20) + 7, 13 << 20] {
        let end = start + (4 << 20);
        let object = bucket.get("segment", Some(start as u64..end as u64)).await.unwrap();
        assert!(object.bytes == whole[start..end.min(whole.len())], "the bytes at {start} differ");
    }
    delete(bucket, &["segment"]).await;
}

async fn conditions_are_enforced(bucket: &dyn Bucket) {
    let write = |text, condition| put(bucket, "conditions/manifest", text, condition);
    let first = write("one", Condition::Absent).await.unwrap();
    assert_eq!(write("bad", Condition::Absent).await, Err(ConditionFailed));
    let second = write("two", Condition::Unchanged(first.clone())).await.unwrap();
    assert_eq!(write("bad", Condition::Unchanged(first)).await, Err(ConditionFailed));
    let object = bucket.get("conditions/manifest", None).await;
    assert_eq!(object, Ok(Object { bytes: "two".into(), version: second.clone() }));

    delete(bucket, &["conditions/manifest"]).await;
    assert_eq!(write("bad", Condition::Unchanged(second)).await, Err(ConditionFailed));
    assert_eq!(list(bucket, "conditions").await, [""; 0]);
}

async fn one_of_several_racing_writers_wins(bucket: &dyn Bucket) {
    let mut version = None;
    for round in 0..2 {
        let texts = Vec::from_iter((0..4).map(|writer| format!("{round} {writer}")));
        let write = |text| put(bucket, "race", text, Condition::replacing(version.clone()));
        let results = join_all(texts.iter().map(String::as_str).map(write)).await;
        let object = bucket.get("race", None).await.unwrap();
        for (text, result) in texts.iter().zip(results) {
            let has_won = object.bytes == text;
            assert_eq!(
                result,
                if has_won { Ok(object.version.clone()) } else { Err(ConditionFailed) }
            );
        }
        assert!(texts.iter().any(|text| object.bytes == text));
        version = Some(object.version);
    }
    delete(bucket, &["race"]).await;
}

async fn listings_follow_whole_directories(bucket: &dyn Bucket) {
    let keys = ["t/1/a", "t/1/deep/er/b", "t/10/c", "t/file", "t2/d"];
    for key in keys {
        put(bucket, key, "text", Condition::None).await.unwrap();
    }
    assert_eq!(list(bucket, "t").await, keys[..4]);
    assert_eq!(list(bucket, "t/1").await, keys[..2]);
    assert_eq!(list(bucket, "t/file").await, [""; 0]);
    let mut names = bucket.list_directories("t").await.unwrap();
    names.sort();
    assert_eq!(names, ["1", "10"]);
    assert_eq!(bucket.list_directories("t/1").await.unwrap(), ["deep"]);

    delete(bucket, &keys[..2]).await;
    assert_eq!(list(bucket, "t").await, keys[2..4]);
    delete(bucket, &keys).await;
}

async fn listings_and_deletes_span_several_pages(bucket: &dyn Bucket) {
    let keys = Vec::from_iter((0..1010).map(|index| format!("pages/{index:04}")));
    let writes = stream::iter(&keys).map(|key| put(bucket, key, "", Condition::None));
    writes.buffer_unordered(8).try_collect::<Vec<_>>().await.unwrap();
    assert_eq!(list(bucket, "pages").await, keys);
    bucket.delete(keys).await.unwrap();
    assert_eq!(list(bucket, "pages").await, [""; 0]);
}
