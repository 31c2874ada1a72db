//! Reads and writes Kafka's primitive types, in both their fixed and their flexible (KIP-482)
//! encodings.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use millrace_kafka_wire::varint;

/// The bytes do not have the expected format.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Malformed;

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Malformed {
        Malformed
    }
}

pub(crate) struct Writer {
    pub(crate) out: Vec<u8>,
    is_flexible: bool,
}

impl Writer {
    /// Starts the output with `version`.
    pub(crate) fn new(version: i16, is_flexible: bool) -> Writer {
        Writer { out: version.to_be_bytes().into(), is_flexible }
    }

    pub(crate) fn millis(&mut self, duration: Duration) {
        self.out.put_i32(duration.as_millis().try_into().unwrap_or(i32::MAX));
    }

    pub(crate) fn text(&mut self, text: &str) {
        self.nullable_text(Some(text));
    }

    pub(crate) fn nullable_text(&mut self, text: Option<&str>) {
        let length = text.map(str::len);
        match length {
            _ if self.is_flexible => self.length(length),
            Some(length) => self
                .out
                .put_i16(length.try_into().expect("a request with a longer string is rejected")),
            None => self.out.put_i16(-1),
        }
        self.out.put_slice(text.unwrap_or_default().as_bytes());
    }

    pub(crate) fn bytes(&mut self, bytes: &[u8]) {
        self.length(Some(bytes.len()));
        self.out.put_slice(bytes);
    }

    pub(crate) fn array<T>(
        &mut self,
        items: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>,
        mut write: impl FnMut(&mut Writer, T),
    ) {
        let items = items.into_iter();
        self.length(Some(items.len()));
        for item in items {
            write(self, item);
        }
    }

    /// Writes the length of an array or a byte string. `None` means null.
    pub(crate) fn length(&mut self, length: Option<usize>) {
        if self.is_flexible {
            varint::put_unsigned(&mut self.out, length.map_or(0, |length| length as u64 + 1));
        } else {
            self.out.put_i32(length.map_or(-1, |length| length as i32));
        }
    }

    /// Ends a struct without tagged fields.
    pub(crate) fn end_struct(&mut self) {
        if self.is_flexible {
            self.out.put_u8(0);
        }
    }

    /// Ends a struct with one tagged field, whose tag is 0.
    pub(crate) fn end_struct_with(&mut self, write: impl FnOnce(&mut Writer)) {
        let mut field = Writer { out: Vec::new(), is_flexible: true };
        write(&mut field);
        self.out.extend([1, 0]); // The number of tagged fields, and the tag.
        varint::put_unsigned(&mut self.out, field.out.len() as u64);
        self.out.append(&mut field.out);
    }
}

pub(crate) struct Reader<'a> {
    pub(crate) rest: &'a [u8],
    pub(crate) is_flexible: bool,
}

impl<'a> Reader<'a> {
    /// Returns a reader, and the version that `bytes` start with.
    pub(crate) fn new(mut bytes: &'a [u8]) -> Result<(Reader<'a>, i16), Malformed> {
        let version = bytes.try_get_i16()?;
        Ok((Reader { rest: bytes, is_flexible: false }, version))
    }

    pub(crate) fn i32(&mut self) -> Result<i32, Malformed> {
        Ok(self.rest.try_get_i32()?)
    }

    pub(crate) fn i64(&mut self) -> Result<i64, Malformed> {
        Ok(self.rest.try_get_i64()?)
    }

    pub(crate) fn millis(&mut self) -> Result<Duration, Malformed> {
        Ok(Duration::from_millis(self.i32()?.max(0) as u64))
    }

    pub(crate) fn text(&mut self) -> Result<&'a str, Malformed> {
        self.nullable_text()?.ok_or(Malformed)
    }

    pub(crate) fn owned_text(&mut self) -> Result<Option<String>, Malformed> {
        Ok(self.nullable_text()?.map(str::to_owned))
    }

    fn nullable_text(&mut self) -> Result<Option<&'a str>, Malformed> {
        let length = if self.is_flexible {
            self.length()?
        } else {
            usize::try_from(self.rest.try_get_i16()?).ok()
        };
        let Some(length) = length else { return Ok(None) };
        let text = str::from_utf8(self.take(length)?).map_err(|_| Malformed)?;
        Ok(Some(text))
    }

    /// Reads a byte string. Null is read as empty.
    pub(crate) fn bytes(&mut self) -> Result<Bytes, Malformed> {
        let length = self.length()?.unwrap_or(0);
        Ok(Bytes::copy_from_slice(self.take(length)?))
    }

    /// Reads an array. A false length cannot exhaust memory, because nothing is preallocated and
    /// every item consumes input.
    pub(crate) fn array<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        (0..self.length()?.unwrap_or(0)).map(|_| read(self)).collect()
    }

    /// Reads the tagged fields that end a struct. Returns a reader for the field with tag 0, if
    /// there is one.
    pub(crate) fn end_struct(&mut self) -> Result<Option<Reader<'a>>, Malformed> {
        if !self.is_flexible {
            return Ok(None);
        }
        let mut found = None;
        for _ in 0..self.varint()? {
            let tag = self.varint()?;
            let size_bytes = self.varint()?;
            let rest = self.take(size_bytes)?;
            if tag == 0 && found.is_none() {
                found = Some(Reader { rest, is_flexible: true });
            }
        }
        Ok(found)
    }

    fn length(&mut self) -> Result<Option<usize>, Malformed> {
        if self.is_flexible {
            return Ok(self.varint()?.checked_sub(1));
        }
        Ok(self.i32()?.try_into().ok())
    }

    fn varint(&mut self) -> Result<usize, Malformed> {
        varint::take_unsigned(&mut self.rest).map(|value| value as usize).ok_or(Malformed)
    }

    fn take(&mut self, size_bytes: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..size_bytes).ok_or(Malformed)
    }
}
