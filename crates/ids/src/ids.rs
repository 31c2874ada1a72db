//! The identifiers and counters of a cluster. Each has its own type, so that they cannot be mixed
//! up.

use std::fmt;
use std::ops::{Add, Sub};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $inner);

        impl $name {
            #[must_use]
            pub const fn next(self) -> Self {
                Self(self.0 + 1)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// The position of a record in its partition. An *end* offset is the offset after the last
    /// record.
    Offset(i64)
}
number! {
    /// The id of a broker. On Kubernetes, it is the ordinal of the broker's pod.
    BrokerId(i32)
}
number! {
    /// Identifies one registration of one broker process. It is unique across the cluster.
    BrokerEpoch(i64)
}
number! {
    /// Increases whenever the leader of a partition changes. That includes a change to no leader,
    /// and a change to a new process of the same broker.
    LeaderEpoch(i32)
}
number! {
    /// Increases with every change to a partition's metadata.
    PartitionEpoch(i32)
}
number! {
    /// Identifies the period in which one coordinator is active, like Kafka's controller epoch.
    Term(u64)
}
number! {
    /// The position of a delta in the metadata history. It never resets, not even in a new term.
    MetadataSequence(u64)
}
number! {
    /// A random number that a process picks when it starts.
    Incarnation(u64)
}

impl Add<i64> for Offset {
    type Output = Offset;

    fn add(self, records: i64) -> Offset {
        Offset(self.0 + records)
    }
}

impl Sub for Offset {
    type Output = i64;

    fn sub(self, earlier: Offset) -> i64 {
        self.0 - earlier.0
    }
}

/// The text is not a 128-bit id in URL-safe base64.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an id: expected 22 characters of URL-safe base64")]
pub struct ParseIdError(String);

macro_rules! uuid {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// Like Kafka's ids, it is printed and parsed as URL-safe base64.
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u128);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&URL_SAFE_NO_PAD.encode(self.0.to_be_bytes()))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({self})", stringify!($name))
            }
        }

        impl FromStr for $name {
            type Err = ParseIdError;

            fn from_str(text: &str) -> Result<Self, ParseIdError> {
                let invalid = || ParseIdError(text.to_owned());
                let decoded = URL_SAFE_NO_PAD.decode(text).map_err(|_| invalid())?;
                let bytes = decoded.try_into().map_err(|_| invalid())?;
                Ok(Self(u128::from_be_bytes(bytes)))
            }
        }
    };
}

uuid! {
    /// The id of a cluster. It is generated once, when the cluster is bootstrapped, and each volume
    /// is bound to it.
    ClusterId
}
uuid! {
    /// The id of a topic. It is never zero and never reused: a topic that is recreated under the
    /// same name gets a new id.
    TopicId
}
uuid! {
    /// The id of a broker's volume. A broker generates it when it finds its data directory empty.
    VolumeId
}

/// Identifies one partition of one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PartitionId {
    pub topic: TopicId,
    pub index: i32,
}

impl fmt::Display for PartitionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic, self.index)
    }
}
