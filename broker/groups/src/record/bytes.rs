//! Kafka's primitive types, in both their fixed and their flexible (KIP-482) forms.

use std::time::Duration;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use millrace_kafka_wire::varint;

/// Bytes that are not what they should be.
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
        match text.map(str::len) {
            length if self.is_flexible => self.length(length),
            length => self.out.put_i16(
                length.map_or(-1, |it| it.try_into().expect("no request holds a longer one")),
            ),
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
        items.for_each(|item| write(self, item));
    }

    pub(crate) fn length(&mut self, length: Option<usize>) {
        match self.is_flexible {
            true => varint::put_unsigned(&mut self.out, length.map_or(0, |it| it as u64 + 1)),
            false => self.out.put_i32(length.map_or(-1, |it| it as i32)),
        }
    }

    pub(crate) fn end_struct(&mut self) {
        self.out.extend(self.is_flexible.then_some(0));
    }

    /// With one tagged field, whose tag is 0.
    pub(crate) fn end_struct_with(&mut self, write: impl FnOnce(&mut Writer)) {
        let mut field = Writer { out: Vec::new(), is_flexible: true };
        write(&mut field);
        self.out.extend([1, 0]);
        varint::put_unsigned(&mut self.out, field.out.len() as u64);
        self.out.append(&mut field.out);
    }
}

pub(crate) struct Reader<'a> {
    pub(crate) rest: &'a [u8],
    pub(crate) is_flexible: bool,
}

impl<'a> Reader<'a> {
    /// Also returns the version that `bytes` start with.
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
        let length = match self.is_flexible {
            true => self.length()?,
            false => usize::try_from(self.rest.try_get_i16()?).ok(),
        };
        length.map(|length| str::from_utf8(self.take(length)?).map_err(|_| Malformed)).transpose()
    }

    /// Null reads as empty.
    pub(crate) fn bytes(&mut self) -> Result<Bytes, Malformed> {
        let length = self.length()?.unwrap_or(0);
        Ok(Bytes::copy_from_slice(self.take(length)?))
    }

    /// Nothing is reserved by the stated length, and each item takes up bytes.
    pub(crate) fn array<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, Malformed>,
    ) -> Result<Vec<T>, Malformed> {
        (0..self.length()?.unwrap_or(0)).map(|_| read(self)).collect()
    }

    /// Returns the tagged field 0, if it is there.
    pub(crate) fn end_struct(&mut self) -> Result<Option<Reader<'a>>, Malformed> {
        let mut found = None;
        for _ in 0..if self.is_flexible { self.varint()? } else { 0 } {
            let (tag, size_bytes) = (self.varint()?, self.varint()?);
            let rest = self.take(size_bytes)?;
            found = found.or((tag == 0).then_some(Reader { rest, is_flexible: true }));
        }
        Ok(found)
    }

    fn length(&mut self) -> Result<Option<usize>, Malformed> {
        Ok(if self.is_flexible {
            self.varint()?.checked_sub(1)
        } else {
            self.i32()?.try_into().ok()
        })
    }

    fn varint(&mut self) -> Result<usize, Malformed> {
        varint::take_unsigned(&mut self.rest).map(|value| value as usize).ok_or(Malformed)
    }

    fn take(&mut self, size_bytes: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..size_bytes).ok_or(Malformed)
    }
}
