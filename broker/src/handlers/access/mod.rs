//! The admin APIs for ACLs, SCRAM credentials and client quotas. The coordinator decides on all changes.

mod acl_filter;
mod alter_client_quotas;
mod alter_user_scram_credentials;
mod create_acls;
mod delete_acls;
mod describe_acls;
mod describe_client_quotas;
mod describe_user_scram_credentials;
mod handlers;
mod quota_names;

pub(crate) use handlers::AccessHandlers;
