//! Reads past a Produce request that is too large for this broker's memory.
//!
//! A closed connection would tell its producer nothing, and it would send the request again. So the
//! request is read without its records, and each of its partitions gets an error.

use bytes::{BufMut, BytesMut};
use millrace_kafka_wire::varint;
use tokio::io::{AsyncRead, AsyncReadExt, Take};

use super::frame_error::FrameError;

const FIRST_FLEXIBLE_VERSION: i16 = 9;
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;
/// No budget covers what is kept. This is enough for thousands of partitions.
const MAX_KEPT_BYTES: usize = 32 << 10;

/// Reads a whole frame, and returns it with null for each partition's records.
pub(super) async fn without_records(
    frame: Take<impl AsyncRead + Unpin>,
) -> Result<BytesMut, FrameError> {
    let mut request = Stripper { frame, kept: BytesMut::new(), is_flexible: false };
    let [_, _, high, low, ..] = request.copy_array::<8>().await?;
    let version = i16::from_be_bytes([high, low]);
    request.copy_string().await?; // The client id, whose length has a fixed width in every version.
    request.is_flexible = version >= FIRST_FLEXIBLE_VERSION;
    request.copy_tagged_fields().await?;
    request.copy_string().await?; // The transactional id.
    request.copy(6).await?; // The acks and the timeout.
    for _ in 0..request.copy_length().await? {
        match version {
            ..FIRST_VERSION_WITH_TOPIC_IDS => request.copy_string().await?,
            _ => request.copy(16).await?,
        }
        for _ in 0..request.copy_length().await? {
            request.copy(4).await?; // The partition's index.
            request.skip_records().await?;
            request.copy_tagged_fields().await?;
        }
        request.copy_tagged_fields().await?;
    }
    request.copy_tagged_fields().await?;
    request.skip(request.frame.limit()).await?;
    Ok(request.kept)
}

struct Stripper<R> {
    frame: Take<R>,
    kept: BytesMut,
    is_flexible: bool,
}

impl<R: AsyncRead + Unpin> Stripper<R> {
    async fn copy(&mut self, size_bytes: usize) -> Result<(), FrameError> {
        let start = self.kept.len();
        if size_bytes > MAX_KEPT_BYTES.saturating_sub(start) {
            return Err(FrameError::Oversized);
        }
        self.kept.resize(start + size_bytes, 0);
        self.frame.read_exact(&mut self.kept[start..]).await?;
        Ok(())
    }

    async fn copy_array<const N: usize>(&mut self) -> Result<[u8; N], FrameError> {
        self.copy(N).await?;
        Ok(*self.kept.last_chunk().expect("they were just copied"))
    }

    async fn copy_varint(&mut self) -> Result<usize, FrameError> {
        let start = self.kept.len();
        while self.copy_array::<1>().await?[0] >= 0x80 {}
        let value = varint::take_unsigned(&mut &self.kept[start..]);
        Ok(value.ok_or(FrameError::Oversized)? as usize)
    }

    /// Copies the length of an array or of bytes. Null counts as empty.
    async fn copy_length(&mut self) -> Result<usize, FrameError> {
        if self.is_flexible {
            return Ok(self.copy_varint().await?.saturating_sub(1));
        }
        Ok(i32::from_be_bytes(self.copy_array().await?).max(0) as usize)
    }

    async fn copy_string(&mut self) -> Result<(), FrameError> {
        let size_bytes = match self.is_flexible {
            true => self.copy_length().await?,
            false => i16::from_be_bytes(self.copy_array().await?).max(0) as usize,
        };
        self.copy(size_bytes).await
    }

    async fn copy_tagged_fields(&mut self) -> Result<(), FrameError> {
        let count = if self.is_flexible { self.copy_varint().await? } else { 0 };
        for _ in 0..count {
            self.copy_varint().await?; // The tag.
            let size_bytes = self.copy_varint().await?;
            self.copy(size_bytes).await?;
        }
        Ok(())
    }

    async fn skip_records(&mut self) -> Result<(), FrameError> {
        let start = self.kept.len();
        let size_bytes = self.copy_length().await?;
        self.kept.truncate(start);
        match self.is_flexible {
            true => self.kept.put_u8(0),
            false => self.kept.put_i32(-1),
        }
        self.skip(size_bytes as u64).await
    }

    async fn skip(&mut self, size_bytes: u64) -> Result<(), FrameError> {
        let mut skipped = (&mut self.frame).take(size_bytes);
        let skipped_bytes = tokio::io::copy(&mut skipped, &mut tokio::io::sink()).await?;
        if skipped_bytes < size_bytes { Err(FrameError::Oversized) } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
    use kafka_protocol::messages::{ApiKey, ProduceRequest, RequestHeader, TopicName};
    use kafka_protocol::protocol::Encodable;

    use super::*;

    fn frame(version: i16, records: Option<&[u8]>) -> BytesMut {
        let partition = |index| {
            let records = records.map(bytes::Bytes::copy_from_slice);
            PartitionProduceData::default().with_index(index).with_records(records)
        };
        let mut topic =
            TopicProduceData::default().with_partition_data([3, 7].map(partition).into());
        if version < FIRST_VERSION_WITH_TOPIC_IDS {
            topic.name = TopicName("orders".into());
        }
        let request = ProduceRequest::default().with_acks(-1).with_topic_data(vec![topic; 2]);
        let header = RequestHeader::default()
            .with_request_api_version(version)
            .with_client_id(Some("c".into()));
        let mut frame = BytesMut::new();
        header.encode(&mut frame, ApiKey::Produce.request_header_version(version)).unwrap();
        request.encode(&mut frame, version).unwrap();
        frame
    }

    #[tokio::test]
    async fn only_the_records_are_left_out_in_every_version() {
        for version in 3..=13 {
            let sent = frame(version, Some(&[0xff; 100_000]));
            let kept = without_records(sent[..].take(sent.len() as u64)).await.unwrap();
            assert_eq!(kept, frame(version, None), "version {version}");
            assert!(without_records(sent[..].take(sent.len() as u64 - 9)).await.is_err());
        }
    }
}
