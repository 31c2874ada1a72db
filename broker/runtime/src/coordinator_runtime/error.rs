//! The errors that a group coordinator and a transaction coordinator have in common.

/// Why a request was not served, or may not have been.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CoordinatorError {
    NotCoordinator,
    Loading,
    /// What was written is not committed, or nothing can be written.
    Uncommitted,
    /// The partition holds a record that this release cannot read.
    Unreadable,
}
