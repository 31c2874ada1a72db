//! The identifiers and counters of a cluster, each a type of its own.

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
    /// A record's place in its partition. An *end* offset is the one after the last record.
    Offset(i64)
}
number! {
    /// A broker's number; on Kubernetes, its pod's ordinal.
    BrokerId(i32)
}
number! {
    /// One registration of one broker process. Unique across the cluster.
    BrokerEpoch(i64)
}
number! {
    /// Rises whenever a partition's leader changes, to nobody or to a new process too.
    LeaderEpoch(i32)
}
number! {
    /// Rises with every change to a partition.
    PartitionEpoch(i32)
}
number! {
    /// One coordinator's time in charge.
    Term(u64)
}
number! {
    /// A delta's place in the history. It never resets.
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

/// Text that is not 128 bits in URL-safe base64.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an id: expected 22 characters of URL-safe base64")]
pub struct ParseIdError(String);

macro_rules! uuid {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        ///
        /// It prints and parses as Kafka's ids do, in URL-safe base64.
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
                let bytes = URL_SAFE_NO_PAD.decode(text).ok().and_then(|b| b.try_into().ok());
                let bytes = bytes.ok_or_else(|| ParseIdError(text.to_owned()))?;
                Ok(Self(u128::from_be_bytes(bytes)))
            }
        }
    };
}

uuid! {
    /// Minted once, when the cluster is founded. Volumes bind to it.
    ClusterId
}
uuid! {
    /// Never zero, and never reused: a topic made again under the same name gets a new one.
    TopicId
}
uuid! {
    /// Minted when a broker finds its data folder empty.
    VolumeId
}

/// One partition of one topic.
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
