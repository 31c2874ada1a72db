//! The framing of everything in the bucket that is not a record batch: a magic number, a version
//! (`u16`), a body, and a CRC-32C of all that.

use bytes::{BufMut, Bytes};
use prost::Message;

const VERSION: u16 = 1;

/// The magic number of one kind of object.
#[derive(Clone, Copy, Debug)]
pub struct Envelope(pub [u8; 4]);

pub const OWNER: Envelope = Envelope(*b"MROW");
pub const CATALOG: Envelope = Envelope(*b"MRCA");
pub const METADATA: Envelope = Envelope(*b"MRMD");

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FormatError {
    #[error("it is corrupt")]
    Corrupt,
    /// This is never treated as corruption.
    #[error("it has format version {0}, which only a newer release reads")]
    NewerVersion(u16),
}

impl Envelope {
    pub fn wrap(self, body: &[u8]) -> Bytes {
        let mut bytes = self.0.to_vec();
        bytes.put_u16(VERSION);
        bytes.put_slice(body);
        bytes.put_u32(crc_fast::crc32_iscsi(&bytes));
        bytes.into()
    }

    /// Returns the body.
    pub fn open(self, bytes: &[u8]) -> Result<&[u8], FormatError> {
        let (covered, crc) = bytes.split_last_chunk().ok_or(FormatError::Corrupt)?;
        if crc_fast::crc32_iscsi(covered) != u32::from_be_bytes(*crc) {
            return Err(FormatError::Corrupt);
        }
        let rest = covered.strip_prefix(&self.0).ok_or(FormatError::Corrupt)?;
        let (version, body) = rest.split_first_chunk().ok_or(FormatError::Corrupt)?;
        match u16::from_be_bytes(*version) {
            VERSION => Ok(body),
            version => Err(FormatError::NewerVersion(version)),
        }
    }

    pub fn encode(self, message: &impl Message) -> Bytes {
        self.wrap(&message.encode_to_vec())
    }

    pub fn decode<M: Message + Default>(self, bytes: &[u8]) -> Result<M, FormatError> {
        M::decode(self.open(bytes)?).map_err(|_| FormatError::Corrupt)
    }
}
