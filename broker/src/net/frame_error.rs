//! Why a request could not be read.

use std::io;

#[derive(Debug, thiserror::Error)]
pub(super) enum FrameError {
    #[error("a request states a size of {stated} bytes, and the limit is {max_bytes}")]
    Size { stated: i32, max_bytes: usize },
    #[error("a request is too large for the broker's memory, and cannot be sent an error")]
    Oversized,
    #[error("a request comes too slowly, and others need the memory")]
    Stalled,
    #[error(transparent)]
    Socket(#[from] io::Error),
}
