//! Fetch, with long polling and fetch sessions.

mod cursor;
mod handler;
mod limits;
mod session;

pub(crate) use handler::FetchState;
pub(super) use handler::{FetchHandler, FetchReservations};
