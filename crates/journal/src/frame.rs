//! The framing of the delta log.
//!
//! A frame is one append: the body's length, the body's CRC-32C, a CRC-32C of those two, and the
//! body. The body is deltas, each after its length. All numbers are four bytes, big-endian.
//!
//! A frame is synced before the next is written, so a crash can tear only the last. That tells a
//! torn tail from damage: nothing valid follows it.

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

/// The encoded deltas of the log's whole frames, and the bytes that those frames take.
///
/// The error is the position of damage that cannot be a torn tail.
pub(crate) fn decode(log: &[u8]) -> Result<(Vec<&[u8]>, usize), usize> {
    let mut deltas = Vec::new();
    let mut position = 0;
    while let Some(mut body) = body(&log[position..]) {
        let end = position + HEADER_BYTES + body.len();
        while !body.is_empty() {
            let (length, rest) = number(body).ok_or(position)?;
            let (delta, rest) = rest.split_at_checked(length as usize).ok_or(position)?;
            deltas.push(delta);
            body = rest;
        }
        position = end;
    }
    let tail = &log[position..];
    let is_followed = match header(tail) {
        Some((length, _)) => tail.len() > HEADER_BYTES + length,
        None => (1..tail.len()).any(|skip| header(&tail[skip..]).is_some()),
    };
    if is_followed { Err(position) } else { Ok((deltas, position)) }
}

fn body(bytes: &[u8]) -> Option<&[u8]> {
    let (length, stated) = header(bytes)?;
    bytes[HEADER_BYTES..].get(..length).filter(|body| checksum(body) == stated)
}

/// The body's length and checksum.
fn header(bytes: &[u8]) -> Option<(usize, u32)> {
    let (length, rest) = number(bytes)?;
    let (body_checksum, rest) = number(rest)?;
    let (stated, _) = number(rest)?;
    (checksum(&bytes[..8]) == stated).then_some((length as usize, body_checksum))
}

fn number(bytes: &[u8]) -> Option<(u32, &[u8])> {
    bytes.split_first_chunk().map(|(first, rest)| (u32::from_be_bytes(*first), rest))
}
