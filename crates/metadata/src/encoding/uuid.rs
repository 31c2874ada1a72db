//! The stored form of the 128-bit ids.

use millrace_ids::{ClusterId, TopicId, VolumeId};

use crate::proto;

macro_rules! stored_as_uuid {
    ($name:ident) => {
        impl From<proto::Uuid> for $name {
            fn from(id: proto::Uuid) -> Self {
                Self(u128::from(id.high) << 64 | u128::from(id.low))
            }
        }

        impl From<$name> for proto::Uuid {
            fn from(id: $name) -> Self {
                Self { high: (id.0 >> 64) as u64, low: id.0 as u64 }
            }
        }
    };
}

stored_as_uuid!(ClusterId);
stored_as_uuid!(TopicId);
stored_as_uuid!(VolumeId);
