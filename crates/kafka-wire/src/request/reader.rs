//! The protocol's primitive types, read with every length checked against the bytes that remain.

use bytes::{Buf, Bytes, BytesMut};
use kafka_protocol::protocol::StrBytes;

use crate::varint;

/// The most array elements that one request may hold. Four plain numbers count as one.
///
/// An element of two bytes can decode to a hundred, so the frame's size alone is too loose a bound.
pub const MAX_ELEMENTS: usize = 250_000;
/// Keeping an unknown tagged field costs `kafka-protocol` a tree node, as large as several elements.
const ELEMENTS_A_TAGGED_FIELD: usize = 4;

/// What is wrong with the bytes of a request.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    #[error("it is cut short")]
    Truncated,
    #[error("a variable-length integer is cut short or too long")]
    Varint,
    #[error("it states a length of {stated} where {remaining_bytes} bytes remain")]
    Length { stated: i64, remaining_bytes: usize },
    #[error(
        "it holds too many array elements: the limit is {MAX_ELEMENTS}, or less with little memory"
    )]
    TooManyElements,
    #[error("tagged field {0} is not of the size that it states")]
    TaggedField(u32),
    #[error("a required field is null")]
    Null,
    #[error("a string is not UTF-8")]
    NotUtf8,
    #[error("{0}")]
    Invalid(String),
}

/// How a length is written in versions that are not flexible.
#[derive(Clone, Copy)]
pub(super) enum Width {
    /// For strings.
    I16,
    /// For arrays and bytes.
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

    pub(crate) fn allowing(self, allowed_elements: usize) -> Self {
        Reader { allowed_elements, ..self }
    }

    /// A reader of the same bytes, which leaves this one where it is.
    pub(super) fn lookahead(&self) -> Reader<&[u8]> {
        Reader::new(self.rest.as_ref(), self.flexible).allowing(self.allowed_elements)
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

    /// A count of bytes or elements, no greater than the bytes that remain; `None` for null.
    pub(super) fn length(&mut self, width: Width) -> Result<Option<usize>, ParseError> {
        let stated = match (self.flexible, width) {
            (true, _) => i64::from(self.varint()?) - 1,
            (false, Width::I16) => self.i16()?.into(),
            (false, Width::I32) => self.i32()?.into(),
        };
        if stated == -1 { Ok(None) } else { self.within_rest(stated).map(Some) }
    }

    /// Counts elements towards [`MAX_ELEMENTS`].
    pub(super) fn admit(&mut self, elements: usize) -> Result<(), ParseError> {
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
            let size_bytes = self.within_rest(stated.into())?;
            let expected_rest_bytes = self.remaining_bytes() - size_bytes;
            read(self, tag, size_bytes)?;
            // `kafka-protocol` ignores the size of a field that it knows. Were the two to differ, it
            // would go on from another byte than we do, and meet lengths that nobody checked.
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
        self.admit(ELEMENTS_A_TAGGED_FIELD)?;
        self.skip(size_bytes)
    }

    fn varint(&mut self) -> Result<u32, ParseError> {
        let mut after = self.rest.as_ref();
        let value = varint::take_unsigned(&mut after).ok_or(ParseError::Varint)?;
        let size_bytes = self.remaining_bytes() - after.len();
        self.rest.advance(size_bytes);
        Ok(value)
    }

    fn within_rest(&self, stated: i64) -> Result<usize, ParseError> {
        let remaining_bytes = self.remaining_bytes();
        let length = usize::try_from(stated).ok().filter(|&length| length <= remaining_bytes);
        length.ok_or(ParseError::Length { stated, remaining_bytes })
    }
}

/// These split their results from the frame, and copy nothing.
impl Reader<BytesMut> {
    pub(super) fn nullable_mut(&mut self, width: Width) -> Result<Option<BytesMut>, ParseError> {
        Ok(self.length(width)?.map(|size_bytes| self.rest.split_to(size_bytes)))
    }

    pub(super) fn nullable(&mut self, width: Width) -> Result<Option<Bytes>, ParseError> {
        Ok(self.nullable_mut(width)?.map(BytesMut::freeze))
    }

    pub(super) fn nullable_string(&mut self) -> Result<Option<StrBytes>, ParseError> {
        match self.nullable(Width::I16)? {
            Some(bytes) if bytes.len() > i16::MAX as usize => {
                Err(ParseError::Invalid(format!("a string has {} bytes", bytes.len())))
            }
            bytes => bytes.map(StrBytes::from_utf8).transpose().map_err(|_| ParseError::NotUtf8),
        }
    }

    /// An array of structs, each of which `read` reads but for its tagged fields.
    pub(super) fn structs<T>(
        &mut self,
        mut read: impl FnMut(&mut Self) -> Result<T, ParseError>,
    ) -> Result<Vec<T>, ParseError> {
        let count = self.length(Width::I32)?.ok_or(ParseError::Null)?;
        self.admit(count)?;
        let mut elements = Vec::with_capacity(count);
        for _ in 0..count {
            elements.push(read(self)?);
            self.skip_tagged_fields()?;
        }
        Ok(elements)
    }
}
