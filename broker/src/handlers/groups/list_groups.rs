//! ListGroups.

use std::collections::BTreeSet;

use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{GroupId, ListGroupsRequest, ListGroupsResponse};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::{Access, CoordinatorError};
use millrace_metadata::access::{Operation, ResourceKind};

use super::handlers::GroupHandlers;
use crate::handlers::call::Call;

impl GroupHandlers {
    pub(crate) async fn list_groups(
        &self,
        call: Call<'_>,
        request: ListGroupsRequest,
    ) -> ListGroupsResponse {
        let states = NameFilter::new(&request.states_filter);
        let types = NameFilter::new(&request.types_filter);
        let mut groups = Vec::new();
        for partition in self.groups.all() {
            let listing = partition
                .request("", Access::Any, |coordinator, _| Vec::from_iter(coordinator.list()));
            match listing.await {
                Ok(mut listed) => {
                    listed.retain(|group| {
                        states.matches(group.state) && types.matches(group.group_type)
                    });
                    groups.extend(listed);
                }
                Err(CoordinatorError::NotCoordinator) => {}
                Err(error) => {
                    return ListGroupsResponse::default()
                        .with_error_code(ApiError::from(error).code.code());
                }
            }
        }
        if !call.caller.is_allowed_on_cluster(Operation::Describe) {
            groups.retain(|group| {
                call.caller.is_allowed(Operation::Describe, ResourceKind::Group, &group.id)
            });
        }
        let groups = groups.into_iter().map(|group| {
            ListedGroup::default()
                .with_group_id(GroupId(group.id.into()))
                .with_protocol_type(group.protocol_type.into())
                .with_group_state(group.state.into())
                .with_group_type(group.group_type.into())
        });
        ListGroupsResponse::default().with_groups(groups.collect())
    }
}

/// Matches names without regard to case. An empty filter matches every name.
struct NameFilter(BTreeSet<String>);

impl NameFilter {
    fn new(names: &[StrBytes]) -> NameFilter {
        NameFilter(names.iter().map(|name| name.trim().to_lowercase()).collect())
    }

    fn matches(&self, name: &str) -> bool {
        self.0.is_empty() || self.0.contains(&name.to_lowercase())
    }
}
