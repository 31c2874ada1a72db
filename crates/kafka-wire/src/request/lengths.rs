//! Checks the lengths and the element counts of a message against its layout, before
//! `kafka-protocol` decodes it. A body that passes really holds every element that it states.
//!
//! `kafka-protocol` cannot be given a peer's bytes unchecked:
//!
//! - Version 0.18 reserves memory for whatever array length a peer states, so four bytes could
//!   abort the process.
//! - Version 0.19 rejects an array length above the number of remaining bytes, and then reserves
//!   memory for that many elements. An element takes far more than one byte in memory. A topic of a
//!   Metadata request takes 72, so a 10 MiB request with one false length reserves 720 MiB.
//! - Neither version limits the number of elements. The same request can hold five million empty
//!   topic names, which decode to 360 MiB, and each of which the broker would then handle.
//!
//! The layouts can go only when that crate takes a limit on the total number of elements.

use super::reader::{ParseError, Reader, Width};

/// Each multiple of this in the length of a name makes the elements under the name count once more.
const USUAL_NAME_BYTES: usize = 256;
const NUMBERS_PER_ELEMENT: usize = 4;

/// Checks the struct at the reader's position, and moves past it.
pub(crate) fn check(
    reader: &mut Reader<&[u8]>,
    version: i16,
    fields: &[Field],
) -> Result<(), ParseError> {
    let present = || fields.iter().filter(|field| (field.since..=field.until).contains(&version));
    // A broker handles a name once for each element under it, so a long name makes them count more.
    let mut extra_weight = 0;
    for field in present().filter(|field| field.tag.is_none()) {
        match field.kind {
            Kind::String => {
                let name_bytes = reader.lookahead().length(Width::I16)?.unwrap_or(0);
                extra_weight = extra_weight.max(name_bytes / USUAL_NAME_BYTES);
            }
            Kind::Array(_) => {
                let count = reader.lookahead().length(Width::I32)?.unwrap_or(0);
                reader.count_elements(extra_weight.saturating_mul(count))?;
            }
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
            // Kafka has this limit in every version, so that any string can be sent back in any
            // version.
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
                reader.count_elements(count / NUMBERS_PER_ELEMENT)?;
                return reader.skip(count.saturating_mul(size_bytes));
            }
            reader.count_elements(count)?;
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

/// The type of a field. Whether a value may be null is left to the decoder.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Fixed {
        size_bytes: usize,
    },
    String,
    Bytes,
    Array(&'static Field),
    Struct(&'static [Field]),
    /// A nullable struct. It follows a byte that is 1 if the struct is present.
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
