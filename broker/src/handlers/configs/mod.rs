//! The APIs that describe and change the configs of topics and brokers.

mod alter_configs;
mod describe_configs;
mod handlers;
mod list_config_resources;
mod resources;

pub(crate) use handlers::ConfigHandlers;
pub(super) use resources::config_source_code;
