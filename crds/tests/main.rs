#![allow(clippy::unwrap_used)]

mod connect;
mod generated;
mod manifests;
mod values;
