//! Decides which brokers a node drain may evict, by the same check as the operator's rolling
//! restart.

use millrace_metadata::proto::broker_registration::Status;
use millrace_rpc::proto::{DescribeResponse, describe_response};

use super::pods::{self, Pods};
use crate::objects::disruption_budget::Evictable;

/// `described` is absent while no coordinator responds. No leadership can move then.
pub(super) fn evictable(described: Option<&DescribeResponse>) -> Evictable {
    let Some(described) = described else { return Evictable::None };
    let brokers = || described.brokers.iter();
    let is_live = |broker: &describe_response::Broker| {
        broker.broker.as_ref().is_some_and(|broker| broker.status() == Status::Live)
    };
    if brokers().all(|broker| is_live(broker) && broker.restart_blocker.is_empty()) {
        return Evictable::AnyOne;
    }
    // Draining the node of the one broker that has fallen behind may be what fixes it.
    let behind =
        Vec::from_iter(brokers().filter(|broker| !is_live(broker) || broker.lagging_replicas > 0));
    match behind[..] {
        [only] if only.restart_blocker.is_empty() => {
            only.broker.as_ref().map_or(Evictable::None, |broker| Evictable::Only(broker.id))
        }
        _ => Evictable::None,
    }
}

/// Whether a broker may lead partitions although its pod is not ready, as when a sidecar fails.
pub(super) fn has_unready_server(pods: &Pods) -> bool {
    let mut unready =
        pods.brokers.values().filter(|pod| !pods::is_ready(pod) && !pods::is_stopping(pod));
    unready.any(|pod| pods::is_serving(pod) || pods::is_node_unreachable(pod))
}

#[cfg(test)]
mod tests {
    use millrace_metadata::proto;

    use super::*;
    use crate::cluster::tests::workloads;

    #[test]
    fn a_broker_that_serves_is_protected_even_if_its_pod_is_not_ready() {
        for (state, is_protected) in
            [("ready", false), ("unready", false), ("sidecar", true), ("marked", true)]
        {
            let pods = workloads(&format!("new new new-{state}")).pods;
            assert_eq!(has_unready_server(&pods), is_protected, "{state}");
        }
    }

    #[test]
    fn a_broker_that_an_isr_needs_is_not_evictable() {
        let broker = |(id, word): (i32, &str)| {
            let status = if word == "dead" { Status::Dead } else { Status::Live };
            describe_response::Broker {
                broker: Some(proto::BrokerRegistration {
                    id,
                    status: status.into(),
                    ..Default::default()
                }),
                lagging_replicas: word.contains("lags").into(),
                restart_blocker: if word.contains("needed") { "why".into() } else { String::new() },
                ..Default::default()
            }
        };
        for (brokers, expected) in [
            ("ok ok ok", Evictable::AnyOne),
            ("ok ok ok lags", Evictable::AnyOne),
            ("needed lags needed", Evictable::Only(1)),
            ("ok ok dead", Evictable::Only(2)),
            ("needed lags lags", Evictable::None),
            ("needed needed-lags needed", Evictable::None),
        ] {
            let brokers = (0..).zip(brokers.split(' ')).map(broker).collect();
            let described = DescribeResponse { brokers, ..Default::default() };
            assert_eq!(evictable(Some(&described)), expected, "{described:?}");
        }
        assert_eq!(evictable(None), Evictable::None);
    }
}
