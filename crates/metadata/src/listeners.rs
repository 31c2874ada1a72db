//! Where clients reach each broker.

use millrace_ids::BrokerId;

use crate::{BrokerRegistration, ClusterState, DecodeError, proto};

/// The listener without TLS or authentication that a broker has by default.
pub const PLAIN_LISTENER: &str = "plain";

/// A port for clients. Those of one name, on all brokers, are reached from the same place.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdvertisedListener {
    pub name: String,
    /// `None` if only the owner can know it.
    pub address: Option<Address>,
    pub authenticates: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl ClusterState {
    /// The address that the owner declared for the broker's listener, or else its own word.
    pub fn advertised_address<'a>(
        &'a self,
        broker: &'a BrokerRegistration,
        listener: &str,
    ) -> Option<&'a Address> {
        let own = broker.listeners.iter().find(|it| it.name == listener)?;
        let declared = self.spec.addresses.get(listener).and_then(|all| all.get(&broker.id));
        declared.or(own.address.as_ref())
    }

    /// Whether ACLs apply, on all listeners. They do from the moment that one authenticates.
    pub fn is_secured(&self) -> bool {
        self.spec.is_secured == Some(true) || self.has_authenticating_listener()
    }

    pub fn has_authenticating_listener(&self) -> bool {
        self.brokers().flat_map(|broker| &broker.listeners).any(|it| it.authenticates)
    }
}

impl From<&AdvertisedListener> for proto::AdvertisedListener {
    fn from(AdvertisedListener { name, address, authenticates }: &AdvertisedListener) -> Self {
        let (host, port) = address.clone().map(|it| (it.host, it.port.into())).unwrap_or_default();
        Self { name: name.clone(), host, port, authenticates: *authenticates }
    }
}

impl TryFrom<proto::AdvertisedListener> for AdvertisedListener {
    type Error = DecodeError;

    fn try_from(listener: proto::AdvertisedListener) -> Result<Self, DecodeError> {
        let proto::AdvertisedListener { name, host, port, authenticates } = listener;
        let port = u16::try_from(port).map_err(|_| DecodeError::Field("client port"))?;
        let address = (!host.is_empty()).then_some(Address { host, port });
        Ok(Self { name, address, authenticates })
    }
}

impl proto::Address {
    pub(crate) fn new(listener: &str, broker: BrokerId, address: &Address) -> Self {
        let (host, port) = (address.host.clone(), address.port.into());
        Self { listener: listener.to_owned(), broker: broker.0, host, port }
    }
}
