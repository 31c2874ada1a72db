//! Calls to whichever coordinator is active.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{MetadataSequence, Offset, PartitionId};
use millrace_rpc::proto::{ReportLostRecordsRequest, StoredResponse, coordinator_client};
use millrace_rpc::{ActiveCoordinatorClient, Channel};
use millrace_runtime::Runtime;
use tonic::{Response, Status};

use crate::metadata_cache::MetadataCache;

pub(super) const CALL_TIMEOUT: Duration = Duration::from_secs(3);
pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub type CoordinatorClient = coordinator_client::CoordinatorClient<Channel>;

#[derive(Debug)]
pub struct CoordinatorChannel {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) active: ActiveCoordinatorClient,
}

impl CoordinatorChannel {
    /// Sends a request that changes the metadata, and waits a while for this broker's image to show the
    /// outcome. Returns `false` if it does not, in which case the request may or may not have taken effect.
    pub(crate) async fn change_metadata<
        R: Clone,
        F: Future<Output = Result<Response<StoredResponse>, Status>>,
    >(
        &self,
        request: R,
        call: impl Fn(CoordinatorClient, R) -> F,
    ) -> bool {
        let response = self.active.call(CALL_TIMEOUT, |client| call(client, request.clone())).await;
        self.wait_until_applied(response).await
    }

    /// Waits a while for this broker's image to include the change that `response` announces.
    pub(crate) async fn wait_until_applied(
        &self,
        response: Result<Response<StoredResponse>, Status>,
    ) -> bool {
        match response.map(Response::into_inner) {
            Ok(StoredResponse { sequence }) => {
                let applied = self.metadata.wait_for_sequence(MetadataSequence(sequence));
                self.runtime.timeout(CALL_TIMEOUT, applied).await.is_ok()
            }
            Err(status) => {
                tracing::debug!(%status, "the coordinator did not accept a report");
                false
            }
        }
    }

    /// Reports that no replica has a sound copy of the offsets from `start` up to `end`. Returns whether
    /// the coordinator has stored the report. Repeating a report is harmless.
    pub(crate) async fn report_lost_records(
        &self,
        partition: PartitionId,
        start: Offset,
        end: Offset,
    ) -> bool {
        let request = ReportLostRecordsRequest {
            from: self.metadata.identity(),
            partition: Some(partition.into()),
            start_offset: start.0,
            end_offset: end.0,
        };
        self.change_metadata(request, |mut client, request| async move {
            client.report_lost_records(request).await
        })
        .await
    }
}
