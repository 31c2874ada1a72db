#![allow(clippy::unwrap_used)]

mod generated;
mod manifests;
mod values;
