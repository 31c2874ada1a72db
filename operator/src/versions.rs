//! Reads the releases and the format level from a coordinator's description of its cluster.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_metadata::{FIRST_RELEASE, FormatLevel};
use millrace_rpc::proto::{DescribeResponse, describe_response};

/// Where a cluster stands in an upgrade. Status and `millrace cluster status` both show it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Versions {
    /// Absent until the cluster is bootstrapped or recovered.
    pub format_level: Option<FormatLevel>,
    /// The highest level that the active coordinator supports.
    pub max_format_level: FormatLevel,
    pub coordinators: BTreeSet<String>,
    /// The releases of the brokers that have reported one.
    pub brokers: BTreeSet<String>,
    /// A process supports a newer level than the cluster uses, so the last release can still run.
    pub is_rollback_possible: bool,
    /// Why a pending upgrade cannot be finalized.
    pub finalize_blocker: Option<String>,
    /// When a pending upgrade will be finalized, unless it is blocked or waits for a command.
    pub finalize_in: Option<Duration>,
    /// Declared settings that take effect only once the upgrade is finalized.
    pub waiting_settings: Vec<String>,
}

impl Versions {
    pub fn of(description: &DescribeResponse) -> Versions {
        let reported = description.versions.clone().unwrap_or_else(first_release);
        let level = FormatLevel(reported.format_level).max(FormatLevel::V1);
        let format_level = description.cluster_id.map(|_| level);
        let registered = description.brokers.iter().filter_map(|entry| entry.broker.as_ref());
        let newest = registered
            .map(|broker| broker.max_format_level)
            .fold(reported.max_format_level, u32::max);
        let is_rollback_possible = format_level.is_some_and(|level| level.0 < newest);
        let finalize_blocker = if !reported.finalize_blocker.is_empty() {
            Some(reported.finalize_blocker)
        } else if is_rollback_possible && reported.max_format_level <= level.0 {
            Some(format!("the active coordinator supports only format level {level}"))
        } else {
            None
        };
        let brokers = description.brokers.iter().map(|broker| broker.version.clone());
        Versions {
            format_level,
            max_format_level: FormatLevel(reported.max_format_level),
            coordinators: reported.coordinator_versions.into_iter().collect(),
            brokers: brokers.filter(|version| !version.is_empty()).collect(),
            is_rollback_possible,
            finalize_blocker,
            finalize_in: reported.finalize_in_ms.map(Duration::from_millis),
            waiting_settings: reported.waiting_settings,
        }
    }
}

/// The versions of a coordinator of release 0.1, which reports none.
fn first_release() -> describe_response::Versions {
    describe_response::Versions {
        format_level: FormatLevel::V1.0,
        max_format_level: FormatLevel::V1.0,
        coordinator_versions: vec![FIRST_RELEASE.to_owned()],
        ..describe_response::Versions::default()
    }
}

#[cfg(test)]
mod tests {
    use millrace_metadata::proto::{BrokerRegistration, Uuid};

    use super::*;

    fn described(levels: Option<(u32, u32)>, broker_max_format: u32) -> Versions {
        let broker = BrokerRegistration {
            max_format_level: broker_max_format,
            ..BrokerRegistration::default()
        };
        let versions = levels.map(|(format_level, max_format_level)| describe_response::Versions {
            format_level,
            max_format_level,
            ..Default::default()
        });
        Versions::of(&DescribeResponse {
            cluster_id: Some(Uuid::default()),
            brokers: vec![describe_response::Broker { broker: Some(broker), ..Default::default() }],
            versions,
            ..Default::default()
        })
    }

    #[test]
    fn a_rollback_is_possible_from_the_first_new_process_until_finalization() {
        assert!(!described(None, 1).is_rollback_possible);
        assert!(described(Some((1, 2)), 1).is_rollback_possible);
        assert!(described(Some((1, 2)), 2).is_rollback_possible);
        assert!(!described(Some((2, 2)), 2).is_rollback_possible);
    }

    #[test]
    fn a_coordinator_of_the_first_release_holds_the_cluster_at_level_one() {
        let versions = described(None, 2);
        assert_eq!(versions.format_level, Some(FormatLevel::V1));
        assert_eq!(Vec::from_iter(versions.coordinators), [FIRST_RELEASE]);
        assert!(versions.is_rollback_possible);
        assert!(versions.finalize_blocker.unwrap().contains("only format level 1"));
    }

    #[test]
    fn a_cluster_that_is_not_founded_has_no_level() {
        let versions = Versions::of(&DescribeResponse::default());
        assert_eq!((versions.format_level, versions.is_rollback_possible), (None, false));
    }
}
