//! Walking a message by its layout, to check its lengths before anything is decoded.
//!
//! `kafka-protocol` reserves memory for whatever array length a peer states, so four bytes could
//! abort the process. A body that passes here really holds every element that it claims.

use super::reader::{ParseError, Reader, Width};

const USUAL_NAME_BYTES: usize = 256;
const NUMBERS_AN_ELEMENT: usize = 4;

/// Checks the struct at the reader's position, and moves past it.
pub(crate) fn check(
    reader: &mut Reader<&[u8]>,
    version: i16,
    fields: &[Field],
) -> Result<(), ParseError> {
    let present = || fields.iter().filter(|field| (field.since..=field.until).contains(&version));
    let mut weight = 0;
    for field in present().filter(|field| field.tag.is_none()) {
        // Work is done with a name for each item that it heads, so a long one makes them count more.
        match field.kind {
            Kind::String => {
                weight = weight
                    .max(reader.lookahead().length(Width::I16)?.unwrap_or(0) / USUAL_NAME_BYTES)
            }
            Kind::Array(_) => reader.admit(
                weight.saturating_mul(reader.lookahead().length(Width::I32)?.unwrap_or(0)),
            )?,
            _ => {}
        }
        check_value(reader, version, &field.kind)?;
    }
    reader.tagged_fields(|reader, tag, size_bytes| {
        match present().find(|field| field.tag == Some(tag)) {
            Some(field) => check_value(reader, version, &field.kind),
            None => reader.skip_unknown_field(size_bytes),
        }
    })
}

fn check_value(reader: &mut Reader<&[u8]>, version: i16, kind: &Kind) -> Result<(), ParseError> {
    match kind {
        Kind::Fixed { size_bytes } => reader.skip(*size_bytes),
        Kind::String => {
            let size_bytes = reader.length(Width::I16)?.unwrap_or(0);
            // Kafka's limit in every version, so that any string can be given back in any.
            if size_bytes > i16::MAX as usize {
                return Err(ParseError::Invalid(format!("a string has {size_bytes} bytes")));
            }
            reader.skip(size_bytes)
        }
        Kind::Bytes => {
            let size_bytes = reader.length(Width::I32)?.unwrap_or(0);
            reader.skip(size_bytes)
        }
        Kind::Array(element) => {
            let count = reader.length(Width::I32)?.unwrap_or(0);
            if let Kind::Fixed { size_bytes } = element.kind {
                reader.admit(count / NUMBERS_AN_ELEMENT)?;
                return reader.skip(count.saturating_mul(size_bytes));
            }
            reader.admit(count)?;
            (0..count).try_for_each(|_| check_value(reader, version, &element.kind))
        }
        Kind::Struct(fields) => check(reader, version, fields),
        Kind::Optional(fields) => match reader.i8()? {
            1 => check(reader, version, fields),
            _ => Ok(()),
        },
    }
}

/// One field of a struct, and the versions that have it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Field {
    pub(crate) kind: Kind,
    pub(crate) since: i16,
    pub(crate) until: i16,
    pub(crate) tag: Option<u32>,
}

/// Whether a value may be null is left to the decoder.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Fixed {
        size_bytes: usize,
    },
    String,
    Bytes,
    Array(&'static Field),
    Struct(&'static [Field]),
    /// A struct after a byte that is 1 if it is there.
    Optional(&'static [Field]),
}

pub(crate) const BOOL: Field = fixed(1);
pub(crate) const I8: Field = fixed(1);
pub(crate) const I16: Field = fixed(2);
pub(crate) const I32: Field = fixed(4);
pub(crate) const I64: Field = fixed(8);
pub(crate) const UUID: Field = fixed(16);
pub(crate) const STRING: Field = Field::of(Kind::String);
pub(crate) const BYTES: Field = Field::of(Kind::Bytes);

pub(crate) const fn optional(fields: &'static [Field]) -> Field {
    Field::of(Kind::Optional(fields))
}

pub(crate) const fn array(element: &'static Field) -> Field {
    Field::of(Kind::Array(element))
}

pub(crate) const fn fields(fields: &'static [Field]) -> Field {
    Field::of(Kind::Struct(fields))
}

const fn fixed(size_bytes: usize) -> Field {
    Field::of(Kind::Fixed { size_bytes })
}

impl Field {
    const fn of(kind: Kind) -> Field {
        Field { kind, since: 0, until: i16::MAX, tag: None }
    }

    pub(crate) const fn since(self, since: i16) -> Field {
        Field { since, ..self }
    }

    /// `until` is the last version that has the field.
    pub(crate) const fn until(self, until: i16) -> Field {
        Field { until, ..self }
    }

    pub(crate) const fn tag(self, tag: u32) -> Field {
        Field { tag: Some(tag), ..self }
    }
}
