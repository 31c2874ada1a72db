//! The broker's metadata image: the latest cluster state that it has stored and applied.

use std::sync::Arc;

use millrace_ids::{BrokerId, ClusterId, Incarnation, MetadataSequence, Term};
use millrace_metadata::ClusterState;
use millrace_metadata::proto::Uuid;
use millrace_rpc::proto::{BrokerIdentity, CoordinatorHeader};
use tokio::sync::watch;
use tonic::Status;

/// Publishes the metadata image, and knows which process in the image is this one.
#[derive(Debug)]
pub struct MetadataCache {
    broker_id: BrokerId,
    incarnation: Incarnation,
    /// An image is published only after it is on disk and the local replicas have applied it.
    image: watch::Sender<Arc<ClusterState>>,
}

impl MetadataCache {
    pub fn new(broker_id: BrokerId, incarnation: Incarnation, image: ClusterState) -> Self {
        MetadataCache { broker_id, incarnation, image: watch::Sender::new(Arc::new(image)) }
    }

    pub fn broker_id(&self) -> BrokerId {
        self.broker_id
    }

    pub fn incarnation(&self) -> Incarnation {
        self.incarnation
    }

    pub fn image(&self) -> Arc<ClusterState> {
        self.image.borrow().clone()
    }

    /// The channel stays open for as long as the cache exists.
    pub fn subscribe(&self) -> watch::Receiver<Arc<ClusterState>> {
        self.image.subscribe()
    }

    pub async fn wait_for(&self, condition: impl Fn(&ClusterState) -> bool) {
        _ = self.subscribe().wait_for(|image| condition(image)).await;
    }

    pub async fn wait_for_sequence(&self, sequence: MetadataSequence) {
        self.wait_for(|image| image.position().sequence >= sequence).await;
    }

    pub async fn wait_until_registered(&self) {
        self.wait_for(|image| self.identity_in(image).is_some()).await;
    }

    /// Returns this process's identity, if the current image has its registration.
    pub fn identity(&self) -> Option<BrokerIdentity> {
        self.identity_in(&self.image())
    }

    /// Returns this process's identity, if `image` has its registration.
    pub fn identity_in(&self, image: &ClusterState) -> Option<BrokerIdentity> {
        let registration = image.broker(self.broker_id)?;
        if registration.incarnation != self.incarnation {
            return None;
        }
        let cluster_id = Some(image.id()?.into());
        Some(BrokerIdentity { cluster_id, broker: self.broker_id.0, epoch: registration.epoch.0 })
    }

    pub(crate) fn publish(&self, image: Arc<ClusterState>) {
        self.image.send_replace(image);
    }

    /// Rejects a broker of another cluster. It may dial an address that has passed to this process.
    pub(crate) fn check_cluster_id(&self, cluster_id: Option<Uuid>) -> Result<(), Status> {
        if cluster_id != self.image().id().map(Into::into) {
            return Err(Status::failed_precondition("this is another cluster"));
        }
        Ok(())
    }

    /// Fences a coordinator whose term has been superseded, and rejects a request that was meant for
    /// another process at this address.
    pub(crate) fn check_coordinator(
        &self,
        header: Option<&CoordinatorHeader>,
    ) -> Result<(), Status> {
        let header = header.ok_or_else(|| Status::invalid_argument("the request has no header"))?;
        let image = self.image();
        let term = image.position().term;
        let reason =
            if (header.broker, header.incarnation) != (self.broker_id.0, self.incarnation.0) {
                format!("this is another process, of broker {}", self.broker_id)
            } else if let Some(cluster_id) = image.id()
                && header.cluster_id.map(ClusterId::from) != Some(cluster_id)
            {
                format!("this broker belongs to cluster {cluster_id}")
            } else if Term(header.term) < term {
                format!("term {} has been superseded by term {term}", header.term)
            } else {
                return Ok(());
            };
        Err(Status::failed_precondition(reason))
    }
}
