//! ApiVersions, and versions that are not served.

use std::fmt::Write;

use bytes::Buf;
use kafka_protocol::ResponseError::UnsupportedVersion;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsRequest, ApiVersionsResponse, FetchRequest, MetadataRequest, ProduceRequest,
};
use kafka_protocol::protocol::Decodable;
use millrace_kafka_wire::request::SUPPORTED_APIS;

use crate::rig::{Cluster, frame, to_result, versions};

pub(crate) fn api_versions_request() -> ApiVersionsRequest {
    ApiVersionsRequest::default()
        .with_client_software_name("protocol-test".into())
        .with_client_software_version("1.0".into())
}

fn range(response: &ApiVersionsResponse, key: ApiKey) -> (i16, i16) {
    let api = response.api_keys.iter().find(|api| api.api_key == key as i16).unwrap();
    (api.min_version, api.max_version)
}

#[test]
fn every_version_lists_the_ranges_of_kafka_4_1() {
    let cluster = Cluster::any();
    for version in versions::<ApiVersionsRequest>() {
        let response = cluster.connect().call_in(version, &api_versions_request());
        assert_eq!(to_result(response.error_code), Ok(()));
        for api in SUPPORTED_APIS {
            let expected = (api.advertised_min_version, api.max_version);
            assert_eq!(range(&response, api.key), expected, "{:?}", api.key);
        }
        assert_eq!(range(&response, ApiKey::Produce).0, 0);
        assert_eq!(range(&response, ApiKey::Metadata).0, 0);
    }
}

#[test]
fn a_request_that_is_too_new_gets_a_response_in_version_0_and_may_be_repeated() {
    let cluster = Cluster::any();
    let mut broker = cluster.connect();
    broker.write(&frame::<ApiVersionsRequest>(99, 1234, b"whatever the future holds"));
    let mut bytes = broker.read_frame();
    assert_eq!(bytes.get_i32(), 1234);
    let response = ApiVersionsResponse::decode(&mut bytes, 0).unwrap();
    assert_eq!((to_result(response.error_code), bytes.len()), (Err(UnsupportedVersion), 0));
    assert_eq!(range(&response, ApiKey::ApiVersions), (0, 4));
    assert_eq!(to_result(broker.call(&api_versions_request()).error_code), Ok(()));
}

#[test]
fn any_other_version_that_is_not_served_closes_the_connection() {
    let cluster = Cluster::any();
    for (case, frame) in [
        ("Produce 0", frame::<ProduceRequest>(0, 1, &[0, 1, 0, 0, 0, 0, 0, 0, 0, 0])),
        ("Produce 2", frame::<ProduceRequest>(2, 1, &[0, 1, 0, 0, 0, 0, 0, 0, 0, 0])),
        ("Fetch 3", frame::<FetchRequest>(3, 1, &[0; 20])),
        ("Metadata 99", frame::<MetadataRequest>(99, 1, &[0; 4])),
    ] {
        let mut broker = cluster.connect();
        broker.write(&frame);
        assert!(broker.is_closed(), "{case}");
    }
}

#[test]
fn the_manual_lists_what_is_served() {
    let mut table = String::from("| API | Key | Versions |\n|---|---|---|\n");
    for api in SUPPORTED_APIS {
        let (key, min, max) = (api.key, api.min_version, api.max_version);
        writeln!(table, "| {key:?} | {} | {min} to {max} |", key as i16).unwrap();
    }
    let manual = include_str!("../../docs/reference/compatibility.md");
    assert!(
        manual.contains(&format!("{table}\n")),
        "docs/reference/compatibility.md should hold:\n{table}"
    );
}
