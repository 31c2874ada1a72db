#![allow(clippy::unwrap_used)]

mod connect;
mod generated;
mod manifests;
mod reference;
mod values;
