//! What a handler knows about a request, besides its body.

use millrace_groups::ClientInfo;
use millrace_kafka_wire::request::RequestContext;

use crate::auth::Caller;

/// A client id is truncated to this size, since it is kept for as long as the client is in a group.
pub(crate) const MAX_CLIENT_ID_BYTES: usize = 1024;

#[derive(Clone, Copy)]
pub(crate) struct Call<'a> {
    pub(crate) caller: &'a Caller,
    pub(crate) header: &'a RequestContext,
    pub(crate) version: i16,
}

impl<'a> Call<'a> {
    pub(crate) fn new(caller: &'a Caller, header: &'a RequestContext) -> Call<'a> {
        Call { caller, header, version: header.version }
    }

    /// The host is written as Java prints an address, which is what tools expect.
    pub(crate) fn client_info(self) -> ClientInfo {
        let host = format!("/{}", self.caller.peer.ip().to_canonical());
        ClientInfo { id: client_id(self.header).to_owned(), host }
    }
}

pub(crate) fn client_id(header: &RequestContext) -> &str {
    let id = header.client_id.as_deref().unwrap_or_default();
    &id[..id.floor_char_boundary(MAX_CLIENT_ID_BYTES)]
}
