//! Which machines each cluster of a run uses.

use crate::environment::network::GRPC_PORT;
use crate::environment::socket::Machine;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// The cluster that the clients use.
    Main,
    /// The destination of a mirror of the main cluster.
    Mirror,
    /// A cluster that was started from copies of the main cluster's volumes.
    Clone,
    /// A cluster that restores from the main cluster's bucket while the main cluster is alive.
    Drill,
}

const MACHINES_PER_CLUSTER: u8 = 20;
const FIRST_COORDINATOR: u8 = 10;
const STORE: u8 = 19;

impl Role {
    pub(crate) fn broker(self, index: usize) -> Machine {
        self.machine(index as u8)
    }

    pub(super) fn coordinator(self, index: usize) -> Machine {
        self.machine(FIRST_COORDINATOR + index as u8)
    }

    pub(super) fn store(self) -> Machine {
        self.machine(STORE)
    }

    pub(crate) fn owns(self, machine: Machine) -> bool {
        machine.0 / MACHINES_PER_CLUSTER == self as u8
    }

    /// Returns the name of a process in the log.
    pub(super) fn process_name(self, kind: &str, index: usize) -> String {
        match self {
            Role::Main => format!("{kind} {index}"),
            Role::Mirror => format!("mirror {kind} {index}"),
            Role::Clone => format!("clone {kind} {index}"),
            Role::Drill => format!("drill {kind} {index}"),
        }
    }

    fn machine(self, index: u8) -> Machine {
        Machine(self as u8 * MACHINES_PER_CLUSTER + index)
    }
}

pub(super) fn grpc_addresses(machines: impl Iterator<Item = Machine>) -> Vec<String> {
    machines.map(|machine| machine.address(GRPC_PORT).to_string()).collect()
}
