//! Reads the protocol's primitive types, and checks every length against the bytes that remain.

use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;

use crate::varint;

/// The most array elements that one request may hold. Four plain numbers count as one element.
///
/// An element of two bytes can take a hundred bytes in memory, so the frame's size alone is too
/// loose a bound.
pub const MAX_ELEMENTS: usize = 250_000;
/// `kafka-protocol` keeps each unknown tagged field in a tree node, which is as large as several
/// elements.
const ELEMENTS_PER_TAGGED_FIELD: usize = 4;

/// What is wrong with the bytes of a request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("the message is truncated")]
    Truncated,
    #[error("a variable-length integer is truncated or too long")]
    Varint,
    #[error("the message states a length of {stated} where {remaining_bytes} bytes remain")]
    Length { stated: i64, remaining_bytes: usize },
    #[error(
        "the message has too many array elements: the limit is {MAX_ELEMENTS}, or less with little memory"
    )]
    TooManyElements,
    #[error("tagged field {0} does not have its stated size")]
    TaggedField(u32),
    #[error("a required field is null")]
    Null,
    #[error("a string is not UTF-8")]
    NotUtf8,
    #[error("{0}")]
    Invalid(String),
}

/// The width of a length in versions that are not flexible.
#[derive(Clone, Copy)]
pub(super) enum Width {
    /// The width for strings.
    I16,
    /// The width for arrays and byte strings.
    I32,
}

pub(crate) struct Reader<B> {
    rest: B,
    /// Whether lengths are varints and structs end in tagged fields (KIP-482).
    pub(super) flexible: bool,
    allowed_elements: usize,
}

impl<B: Buf + AsRef<[u8]>> Reader<B> {
    pub(crate) fn new(rest: B, flexible: bool) -> Self {
        Reader { rest, flexible, allowed_elements: MAX_ELEMENTS }
    }

    pub(crate) fn with_element_limit(self, allowed_elements: usize) -> Self {
        Reader { allowed_elements, ..self }
    }

    /// Returns a reader of the same bytes, which does not advance this one.
    pub(super) fn lookahead(&self) -> Reader<&[u8]> {
        Reader::new(self.rest.as_ref(), self.flexible).with_element_limit(self.allowed_elements)
    }

    pub(super) fn into_rest(self) -> B {
        self.rest
    }

    pub(crate) fn remaining_bytes(&self) -> usize {
        self.rest.remaining()
    }

    pub(super) fn i8(&mut self) -> Result<i8, ParseError> {
        self.rest.try_get_i8().map_err(|_| ParseError::Truncated)
    }

    pub(super) fn i16(&mut self) -> Result<i16, ParseError> {
        self.rest.try_get_i16().map_err(|_| ParseError::Truncated)
    }

    pub(crate) fn i32(&mut self) -> Result<i32, ParseError> {
        self.rest.try_get_i32().map_err(|_| ParseError::Truncated)
    }

    pub(super) fn i64(&mut self) -> Result<i64, ParseError> {
        self.rest.try_get_i64().map_err(|_| ParseError::Truncated)
    }

    pub(super) fn u128(&mut self) -> Result<u128, ParseError> {
        self.rest.try_get_u128().map_err(|_| ParseError::Truncated)
    }

    pub(super) fn skip(&mut self, size_bytes: usize) -> Result<(), ParseError> {
        if size_bytes > self.remaining_bytes() {
            return Err(ParseError::Truncated);
        }
        self.rest.advance(size_bytes);
        Ok(())
    }

    /// Reads a count of bytes or elements, which must not exceed the bytes that remain. Returns
    /// `None` for null.
    pub(super) fn length(&mut self, width: Width) -> Result<Option<usize>, ParseError> {
        let stated = match (self.flexible, width) {
            (true, _) => i64::from(self.varint()?) - 1,
            (false, Width::I16) => self.i16()?.into(),
            (false, Width::I32) => self.i32()?.into(),
        };
        if stated == -1 { Ok(None) } else { self.check_length(stated).map(Some) }
    }

    /// Counts elements towards [`MAX_ELEMENTS`].
    pub(super) fn count_elements(&mut self, elements: usize) -> Result<(), ParseError> {
        self.allowed_elements =
            self.allowed_elements.checked_sub(elements).ok_or(ParseError::TooManyElements)?;
        Ok(())
    }

    /// Reads the tagged fields that end a struct. `read` is given each one's tag and size.
    pub(super) fn tagged_fields(
        &mut self,
        mut read: impl FnMut(&mut Self, u32, usize) -> Result<(), ParseError>,
    ) -> Result<(), ParseError> {
        let count = if self.flexible { self.varint()? } else { 0 };
        for _ in 0..count {
            let tag = self.varint()?;
            let stated = self.varint()?;
            let size_bytes = self.check_length(stated.into())?;
            let expected_rest_bytes = self.remaining_bytes() - size_bytes;
            read(self, tag, size_bytes)?;
            // `kafka-protocol` ignores the stated size of a field that it knows. If the real size
            // differed, it would continue from another byte than this reader, and read unchecked
            // lengths.
            if self.remaining_bytes() != expected_rest_bytes {
                return Err(ParseError::TaggedField(tag));
            }
        }
        Ok(())
    }

    pub(crate) fn skip_tagged_fields(&mut self) -> Result<(), ParseError> {
        self.tagged_fields(|reader, _, size_bytes| reader.skip_unknown_field(size_bytes))
    }

    pub(super) fn skip_unknown_field(&mut self, size_bytes: usize) -> Result<(), ParseError> {
        self.count_elements(ELEMENTS_PER_TAGGED_FIELD)?;
        self.skip(size_bytes)
    }

    fn varint(&mut self) -> Result<u32, ParseError> {
        let mut after = self.rest.as_ref();
        let value = varint::take_unsigned(&mut after).ok_or(ParseError::Varint)?;
        let size_bytes = self.remaining_bytes() - after.len();
        self.rest.advance(size_bytes);
        Ok(value)
    }

    fn check_length(&self, stated: i64) -> Result<usize, ParseError> {
        let remaining_bytes = self.remaining_bytes();
        let length = usize::try_from(stated).ok().filter(|&length| length <= remaining_bytes);
        length.ok_or(ParseError::Length { stated, remaining_bytes })
    }
}

/// These methods split their results from the frame, and copy nothing.
impl Reader<BytesMut> {
    pub(super) fn nullable_mut(&mut self, width: Width) -> Result<Option<BytesMut>, ParseError> {
        Ok(self.length(width)?.map(|size_bytes| self.rest.split_to(size_bytes)))
    }

    pub(super) fn nullable(&mut self, width: Width) -> Result<Option<Bytes>, ParseError> {
        Ok(self.nullable_mut(width)?.map(BytesMut::freeze))
    }

    pub(super) fn nullable_string(&mut self) -> Result<Option<StrBytes>, ParseError> {
        let Some(bytes) = self.nullable(Width::I16)? else { return Ok(None) };
        if bytes.len() > i16::MAX as usize {
            return Err(ParseError::Invalid(format!("a string has {} bytes", bytes.len())));
        }
        StrBytes::from_utf8(bytes).map(Some).map_err(|_| ParseError::NotUtf8)
    }

    /// Reads an array of structs. `read` reads one struct, except for its tagged fields.
    pub(super) fn structs<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        let count = self.length(Width::I32)?.ok_or(ParseError::Null)?;
        self.count_elements(count)?;
        let mut elements = Vec::with_capacity(count);
        for _ in 0..count {
            elements.push(read(self)?);
            self.skip_tagged_fields()?;
        }
        Ok(elements)
    }
}
