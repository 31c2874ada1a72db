//! Gzip (RFC 1952). The header and the trailer are parsed here, because flate2's readers cannot
//! reuse one decoder for many inputs.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use flate2::{Compression, Crc, Decompress, FlushDecompress, Status};

use super::decompressor::{
    DecodeError, Progress, STEP_BYTES, TRUNCATED, Window, take_array, take_slice,
};

const MAGIC_AND_METHOD: [u8; 3] = [0x1f, 0x8b, 8];
const HAS_HEADER_CRC: u8 = 1 << 1;
const HAS_EXTRA: u8 = 1 << 2;
const HAS_NAME: u8 = 1 << 3;
const HAS_COMMENT: u8 = 1 << 4;
const RESERVED: u8 = 0b111 << 5;

#[derive(Default)]
pub(super) struct Context(Option<Decompress>);

#[derive(Default)]
pub(super) struct Stream {
    /// The checksum of the output so far, or `None` until the header has been read.
    crc: Option<Crc>,
}

impl Stream {
    pub(super) fn step(
        &mut self,
        context: &mut Context,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<Progress, DecodeError> {
        let decoder = context.0.get_or_insert_with(|| Decompress::new(false));
        let Some(crc) = &mut self.crc else {
            skip_header(input)?;
            decoder.reset(false);
            self.crc = Some(Crc::new());
            return Ok(Progress::More);
        };
        let total_in_before = decoder.total_in();
        let total_out_before = decoder.total_out();
        let status = decoder
            .decompress(input, window.reserve(STEP_BYTES), FlushDecompress::None)
            .map_err(|_| DecodeError::Malformed("the deflate stream is corrupt"))?;
        let read_bytes = (decoder.total_in() - total_in_before) as usize;
        let written_bytes = (decoder.total_out() - total_out_before) as usize;
        *input = &input[read_bytes..];
        crc.update(window.commit(written_bytes)?);
        if status != Status::StreamEnd {
            if read_bytes + written_bytes == 0 {
                return Err(TRUNCATED);
            }
            return Ok(Progress::More);
        }
        let stated = [take_array(input)?, take_array(input)?].map(u32::from_le_bytes);
        if stated != [crc.sum(), crc.amount()] {
            return Err(DecodeError::Malformed("the checksum or the size does not match"));
        }
        // librdkafka reads only the first member, and would lose the records in any other.
        if !input.is_empty() {
            return Err(DecodeError::Malformed("bytes follow the first member"));
        }
        Ok(Progress::Finished)
    }
}

fn skip_header(input: &mut &[u8]) -> Result<(), DecodeError> {
    let start = *input;
    let fixed: [u8; 10] = take_array(input)?;
    let flags = fixed[3];
    if !fixed.starts_with(&MAGIC_AND_METHOD) || flags & RESERVED != 0 {
        return Err(DecodeError::Malformed("the header is not a gzip header"));
    }
    if flags & HAS_EXTRA != 0 {
        let size_bytes = u16::from_le_bytes(take_array(input)?);
        take_slice(input, size_bytes.into())?;
    }
    for text in [HAS_NAME, HAS_COMMENT] {
        while flags & text != 0 && take_array(input)? != [0] {}
    }
    if flags & HAS_HEADER_CRC != 0 {
        let mut crc = Crc::new();
        crc.update(&start[..start.len() - input.len()]);
        if u16::from_le_bytes(take_array(input)?) != crc.sum() as u16 {
            return Err(DecodeError::Malformed("the header's checksum does not match"));
        }
    }
    Ok(())
}

pub(super) fn compress(
    out: impl Write,
    write_input: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    // The encoder is slow with small pieces.
    let mut encoder = io::BufWriter::new(GzEncoder::new(out, Compression::default()));
    write_input(&mut encoder)?;
    encoder.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop)
}
