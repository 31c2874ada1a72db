//! The framing of the delta log.
//!
//! Each append is one frame: the body's length, the body's CRC-32C, a CRC-32C of those two numbers,
//! and the body. The body is a sequence of deltas, each preceded by its length. All numbers have
//! four bytes and are big-endian.
//!
//! Each frame is fsynced before the next is written, so a crash can tear only the last frame. An
//! invalid frame is therefore a torn write if nothing follows it, and corruption otherwise.

use millrace_metadata::Delta;

use crate::checksum;

const HEADER_BYTES: usize = 12;

pub(crate) fn encode(deltas: &[Delta]) -> Vec<u8> {
    let length = |bytes: &[u8]| u32::try_from(bytes.len()).expect("a state is far below 4 GiB");
    let mut body = Vec::new();
    for delta in deltas {
        body.extend(length(delta.encoded()).to_be_bytes());
        body.extend_from_slice(delta.encoded());
    }
    let mut frame = [length(&body).to_be_bytes(), checksum(&body).to_be_bytes()].concat();
    frame.extend(checksum(&frame).to_be_bytes());
    frame.extend(body);
    frame
}

/// Returns the encoded deltas of all complete frames, and the total size of those frames.
///
/// The error is the position of an invalid frame that cannot be a torn write.
pub(crate) fn decode(log: &[u8]) -> Result<(Vec<&[u8]>, usize), usize> {
    let mut deltas = Vec::new();
    let mut position = 0;
    while let Some(mut body) = parse_body(&log[position..]) {
        let end = position + HEADER_BYTES + body.len();
        while !body.is_empty() {
            let (length, rest) = parse_u32(body).ok_or(position)?;
            let (delta, rest) = rest.split_at_checked(length as usize).ok_or(position)?;
            deltas.push(delta);
            body = rest;
        }
        position = end;
    }
    let tail = &log[position..];
    let is_followed_by_data = match parse_header(tail) {
        Some((length, _)) => tail.len() > HEADER_BYTES + length,
        None => (1..tail.len()).any(|skip| parse_header(&tail[skip..]).is_some()),
    };
    if is_followed_by_data { Err(position) } else { Ok((deltas, position)) }
}

/// Returns the body of the frame at the start of `bytes`, if the frame is complete and valid.
fn parse_body(bytes: &[u8]) -> Option<&[u8]> {
    let (length, stored_checksum) = parse_header(bytes)?;
    bytes[HEADER_BYTES..].get(..length).filter(|body| checksum(body) == stored_checksum)
}

/// Returns the body's length and checksum, if the header's own checksum is correct.
fn parse_header(bytes: &[u8]) -> Option<(usize, u32)> {
    let (length, rest) = parse_u32(bytes)?;
    let (body_checksum, rest) = parse_u32(rest)?;
    let (stored_checksum, _) = parse_u32(rest)?;
    (checksum(&bytes[..8]) == stored_checksum).then_some((length as usize, body_checksum))
}

fn parse_u32(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(first, rest)| (u32::from_be_bytes(*first), rest))
}
