//! Wires a production coordinator to the simulated environment.

use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_runtime::{Config, Coordinator};
use millrace_rpc::PeerRole;

use crate::environment::bucket::{BucketAccess, BucketServer};
use crate::environment::grpc::{self, GrpcNetwork};
use crate::environment::network::{self, Server};
use crate::environment::process::Process;
use crate::environment::socket::Machine;
use crate::environment::store::{StoreClient, StoreServer};
use crate::random;

pub(super) async fn run(
    process: Process,
    config: Config,
    store: Arc<StoreServer>,
    bucket: Arc<BucketServer>,
) -> Result<(), String> {
    let machine = Machine::at(config.listen);
    let max_backup_delay = Duration::from_millis(random::pick(&[0, 40, 120]));
    let network = Arc::new(GrpcNetwork { machine, role: PeerRole::Coordinator, max_backup_delay });
    let buckets = Arc::new(BucketAccess { machine, server: bucket });
    let coordinator = Coordinator::new(process.runtime(), network, buckets, config);
    let server = Server {
        main: grpc::service(process.thread, coordinator.main_service()),
        health_checks: grpc::service(process.root.child(), coordinator.health_service()),
        accept_kafka: None,
    };
    network::listen(machine, server);
    let Err(error) = coordinator.run(StoreClient::new(machine, store)).await;
    Err(error.to_string())
}
