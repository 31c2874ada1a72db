//! Variable-length integers. Each byte holds seven bits, the low bits first. Signed values are
//! zigzag-encoded.

use bytes::BufMut;

/// The most bytes that a 32-bit value takes.
pub(crate) const MAX_INT_BYTES: usize = 5;
pub(crate) const MAX_LONG_BYTES: usize = 10;

/// Takes an unsigned 32-bit value from the start of `input`. Returns `None` if it is truncated or
/// too long.
#[inline]
pub fn take_unsigned(input: &mut &[u8]) -> Option<u32> {
    u32::try_from(take::<MAX_INT_BYTES>(input)?).ok()
}

#[inline]
pub(crate) fn take_int(input: &mut &[u8]) -> Option<i32> {
    take_unsigned(input).map(|zigzag| (zigzag >> 1) as i32 ^ -((zigzag & 1) as i32))
}

#[inline]
pub fn take_long(input: &mut &[u8]) -> Option<i64> {
    take::<MAX_LONG_BYTES>(input).map(|zigzag| (zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))
}

#[inline(always)]
fn take<const MAX_BYTES: usize>(input: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for index in 0..MAX_BYTES {
        let byte = *input.get(index)?;
        value |= u64::from(byte & 0x7f) << (7 * index);
        if byte < 0x80 {
            *input = &input[index + 1..];
            return Some(value);
        }
    }
    None
}

pub fn put_unsigned(out: &mut impl BufMut, mut value: u64) {
    while value >= 0x80 {
        out.put_u8(value as u8 | 0x80);
        value >>= 7;
    }
    out.put_u8(value as u8);
}

/// Writes a varint or a varlong, which encode the same value in the same way.
pub fn put_signed(out: &mut impl BufMut, value: i64) {
    put_unsigned(out, ((value << 1) ^ (value >> 63)) as u64);
}
