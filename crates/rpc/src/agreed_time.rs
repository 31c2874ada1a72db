//! Converts the cluster's agreed time to and from its gRPC message.

use millrace_ids::Timestamp;
use millrace_metadata::{AgreedTime, ClusterTime, TimeBasis};

use crate::proto::{self, agreed_time};

impl From<AgreedTime> for proto::AgreedTime {
    fn from(AgreedTime { time, basis }: AgreedTime) -> Self {
        let basis = match basis {
            TimeBasis::SeveralMachines => agreed_time::Basis::SeveralMachines,
            TimeBasis::OnlyMachine => agreed_time::Basis::OnlyMachine,
            TimeBasis::Unconfirmed => agreed_time::Basis::Unconfirmed,
        };
        Self { earliest_ms: time.earliest.0, latest_ms: time.latest.0, basis: basis.into() }
    }
}

impl From<proto::AgreedTime> for AgreedTime {
    fn from(agreed: proto::AgreedTime) -> Self {
        let basis = match agreed.basis() {
            agreed_time::Basis::SeveralMachines => TimeBasis::SeveralMachines,
            agreed_time::Basis::OnlyMachine => TimeBasis::OnlyMachine,
            agreed_time::Basis::Unconfirmed => TimeBasis::Unconfirmed,
        };
        let (earliest, latest) = (Timestamp(agreed.earliest_ms), Timestamp(agreed.latest_ms));
        Self { time: ClusterTime { earliest, latest }, basis }
    }
}
