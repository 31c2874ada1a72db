//! Advertised listeners: the addresses at which clients reach each broker.

use millrace_ids::BrokerId;

use crate::{BrokerRegistration, ClusterState, DecodeError, proto};

/// The listener without TLS or authentication that a broker has by default.
pub const PLAIN_LISTENER: &str = "plain";

/// A broker's port for clients. A client that connects through one listener is given the listeners
/// of the same name on the other brokers.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AdvertisedListener {
    pub name: String,
    /// The address that the broker advertises. It is `None` if the broker cannot know its address,
    /// which the cluster spec must then declare.
    pub address: Option<Address>,
    /// Whether clients must authenticate on this listener.
    pub authenticates: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address {
    pub host: String,
    pub port: u16,
}

impl ClusterState {
    /// Returns the address that the cluster spec declares for the broker's listener, or else the
    /// address that the broker registered.
    pub fn advertised_address<'a>(
        &'a self,
        broker: &'a BrokerRegistration,
        listener: &str,
    ) -> Option<&'a Address> {
        let registered = broker.listeners.iter().find(|advertised| advertised.name == listener)?;
        let declared =
            self.spec.addresses.get(listener).and_then(|by_broker| by_broker.get(&broker.id));
        declared.or(registered.address.as_ref())
    }

    /// Whether ACLs are enforced. They are enforced on all listeners as soon as one listener
    /// authenticates.
    pub fn is_secured(&self) -> bool {
        self.spec.is_secured == Some(true) || self.has_authenticating_listener()
    }

    pub fn has_authenticating_listener(&self) -> bool {
        self.brokers().flat_map(|broker| &broker.listeners).any(|listener| listener.authenticates)
    }
}

impl From<&AdvertisedListener> for proto::AdvertisedListener {
    fn from(AdvertisedListener { name, address, authenticates }: &AdvertisedListener) -> Self {
        let (host, port) = match address {
            Some(address) => (address.host.clone(), address.port.into()),
            None => (String::new(), 0),
        };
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
        Self {
            listener: listener.to_owned(),
            broker: broker.0,
            host: address.host.clone(),
            port: address.port.into(),
        }
    }
}
