//! Settings and sizes, as people write them.

use millrace_crds::{RawConfig, Size, StreamCluster};
use serde_json::{from_value, json};

#[test]
fn settings_become_text() {
    let raw: RawConfig = from_value(json!({
        "a": "compact", "b": i64::MAX, "c": -1, "d": true, "e": 0.5, "f": 6.048e8, "g": null,
    }))
    .unwrap();
    let values: Vec<_> = raw.to_config().unwrap().into_values().collect();
    assert_eq!(values, ["compact", "9223372036854775807", "-1", "true", "0.5", "604800000"]);
}

#[test]
fn sizes_compare_by_value() {
    for (text, bytes) in [
        ("1Gi", Some(1 << 30)),
        ("1024Mi", Some(1 << 30)),
        ("0.5Ti", Some(512 << 30)),
        ("1.5G", Some(1_500_000_000)),
        ("2k", Some(2000)),
        ("4096", Some(4096)),
        ("0.1Gi", Some(107_374_183)),
        ("107374182400m", Some(107_374_183)),
        ("10GB", None),
        ("Gi", None),
        ("99999999999999999999999999Ei", None),
    ] {
        assert_eq!(Size::from(text).bytes(), bytes, "{text}");
    }
}

#[test]
fn what_the_schema_cannot_check_still_deserializes() {
    let cluster: StreamCluster = from_value(json!({
        "metadata": { "name": "events" },
        "spec": { "config": { "a": [1] }, "podTemplate": { "spec": 7 } },
    }))
    .unwrap();
    assert_eq!(cluster.spec.config.to_config().unwrap_err().key, "a");
    cluster.spec.pod_template.unwrap().parse().unwrap_err();
}
