//! `file://` buckets.

use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use millrace_bucket::{Bucket, BucketConnector, BucketError, Condition};
use millrace_metadata::object_storage::BucketLocation;
use millrace_object_store::ObjectStoreConnector;

use crate::conformance::{self, delete, errors_of_all_requests, list, put};

fn open(root: &Path) -> Arc<dyn Bucket> {
    let location =
        BucketLocation { url: format!("file://{}", root.display()), ..Default::default() };
    ObjectStoreConnector::new(None).connect(&location)
}

fn names_in(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[tokio::test]
async fn it_conforms_and_leaves_only_its_lock_file() {
    let parent = tempfile::tempdir().unwrap();
    let root = parent.path().join("not/yet/there");
    conformance::check(&*open(&root)).await;
    assert_eq!(names_in(&root), [".lock"]);
}

#[tokio::test]
async fn reads_write_nothing() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("a/b")).unwrap();
    fs::write(root.path().join("a/b/c"), "text").unwrap();
    fs::write(root.path().join(".upload-abandoned"), "text").unwrap();
    let bucket = open(root.path());
    assert_eq!(bucket.get("a/b/c", None).await.unwrap().bytes, "text");
    assert_eq!(bucket.get("a/b", None).await, Err(BucketError::NotFound));
    assert_eq!(list(&*bucket, "a").await, ["a/b/c"]);
    assert_eq!(bucket.list_directories("a").await.unwrap(), ["b"]);

    let missing = open(&root.path().join("missing"));
    assert_eq!(missing.get("a", None).await, Err(BucketError::NotFound));
    assert_eq!(list(&*missing, "a").await, [""; 0]);
    assert_eq!(names_in(root.path()), [".upload-abandoned", "a"]);
}

#[tokio::test]
async fn a_root_that_disappears_is_not_an_empty_bucket() {
    let parent = tempfile::tempdir().unwrap();
    let (root, moved) = (parent.path().join("root"), parent.path().join("moved"));
    let bucket = open(&root);
    put(&*bucket, "a/b", "text", Condition::Absent).await.unwrap();
    fs::rename(&root, &moved).unwrap();
    for error in errors_of_all_requests(&*bucket).await {
        assert_eq!(
            error,
            BucketError::Misconfigured("the bucket's directory has disappeared".into())
        );
    }
    fs::rename(&moved, &root).unwrap();
    assert_eq!(bucket.get("a/b", None).await.unwrap().bytes, "text");
}

#[tokio::test]
async fn a_root_that_is_a_file_is_misconfigured() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for error in errors_of_all_requests(&*open(file.path())).await {
        assert!(matches!(error, BucketError::Misconfigured(_)), "{error:?}");
    }
}

#[tokio::test]
async fn what_a_crash_left_is_hidden_and_then_removed() {
    let root = tempfile::tempdir().unwrap();
    fs::create_dir_all(root.path().join("a/empty/too")).unwrap();
    fs::write(root.path().join(".upload-abandoned"), "text").unwrap();
    let in_progress = File::create(root.path().join(".upload-in-progress")).unwrap();
    in_progress.lock().unwrap();
    let bucket = open(root.path());
    assert_eq!(bucket.list_directories("a").await, Ok(vec![]));

    put(&*bucket, "b", "text", Condition::None).await.unwrap();
    delete(&*bucket, &["a/empty/too/key"]).await;
    assert_eq!(names_in(root.path()), [".lock", ".upload-in-progress", "b"]);
}

#[tokio::test]
async fn keys_stay_below_the_root() {
    let parent = tempfile::tempdir().unwrap();
    let bucket = open(&parent.path().join("root"));
    let absolute = format!("{}/outside", parent.path().display());
    for key in ["../outside", "a/../../outside", &absolute, ".lock", ""] {
        let result = put(&*bucket, key, "text", Condition::None).await;
        assert!(matches!(result, Err(BucketError::Misconfigured(_))), "{key}: {result:?}");
    }
    assert_eq!(names_in(parent.path()), [""; 0]);
}

#[tokio::test]
async fn versions_advance_when_the_clock_has_gone_back() {
    let root = tempfile::tempdir().unwrap();
    let (path, tomorrow) =
        (root.path().join("key"), SystemTime::now() + Duration::from_secs(86_400));
    File::create(&path).unwrap().set_modified(tomorrow).unwrap();
    put(&*open(root.path()), "key", "", Condition::None).await.unwrap();
    assert!(fs::metadata(&path).unwrap().modified().unwrap() > tomorrow);
}

/// The test starts copies of itself, and gives them the root in a variable.
#[tokio::test]
async fn processes_lose_no_update() {
    const ROOT_VARIABLE: &str = "MILLRACE_TEST_BUCKET_ROOT";
    const PROCESSES: u32 = 4;
    const INCREMENTS: u32 = 50;
    if let Some(root) = std::env::var_os(ROOT_VARIABLE) {
        let bucket = open(root.as_ref());
        for _ in 0..INCREMENTS {
            increment(&*bucket, PROCESSES * INCREMENTS).await;
            // These create and remove a directory that the other processes use too.
            let key = format!("shared/directory/{}", std::process::id());
            put(&*bucket, &key, "text", Condition::Absent).await.unwrap();
            delete(&*bucket, &[&key]).await;
        }
        return;
    }
    let root = tempfile::tempdir().unwrap();
    let bucket = open(root.path());
    put(&*bucket, "counter", "0", Condition::Absent).await.unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", "directory::processes_lose_no_update", "--nocapture"]);
    command.env(ROOT_VARIABLE, root.path()).stdout(Stdio::null());
    let children = Vec::from_iter((0..PROCESSES).map(|_| command.spawn().unwrap()));
    for mut child in children {
        assert!(child.wait().unwrap().success());
    }
    let counter = bucket.get("counter", None).await.unwrap();
    assert_eq!(counter.bytes, (PROCESSES * INCREMENTS).to_string());
    assert_eq!(names_in(root.path()), [".lock", "counter"]);
}

async fn increment(bucket: &dyn Bucket, max_attempts: u32) {
    for _ in 0..max_attempts {
        let counter = bucket.get("counter", None).await.unwrap();
        let next = str::from_utf8(&counter.bytes).unwrap().parse::<u32>().unwrap() + 1;
        match put(bucket, "counter", &next.to_string(), Condition::Unchanged(counter.version)).await
        {
            Ok(_) => return,
            Err(error) => assert_eq!(error, BucketError::ConditionFailed),
        }
    }
    panic!("more writes failed than the other processes made");
}
