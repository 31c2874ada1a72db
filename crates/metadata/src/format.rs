//! Format levels: what a cluster may store and send, so that two consecutive releases run together.
//!
//! Everything that is stored or sent declares its minimum level beside its definition, and is
//! checked with [`FormatLevel::allows`]. All formats that one release adds share one level.

use std::fmt;

/// The release that this build belongs to.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// The only release whose processes do not report their version.
pub const FIRST_RELEASE: &str = "0.1.0";

/// The version of a cluster's formats, like Kafka's `metadata.version`. The default is the level of
/// a cluster that has not been bootstrapped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FormatLevel(pub u32);

impl FormatLevel {
    /// The formats of release 0.1.
    pub const V1: FormatLevel = FormatLevel(1);
    /// The formats that release 0.2 added.
    pub const V2: FormatLevel = FormatLevel(2);
    /// The highest level that this build can read and write. It supports every lower level too.
    pub const NEWEST: FormatLevel = FormatLevel::V2;

    /// Whether a cluster at this level may store or send something with that minimum level.
    pub fn allows(self, min_level: FormatLevel) -> bool {
        self.max(FormatLevel::V1) >= min_level
    }
}

impl fmt::Display for FormatLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
