//! Gzip (RFC 1952). The wrapping is read here because flate2's readers cannot share one inflater.

use std::io::{self, Write};

use flate2::write::GzEncoder;
use flate2::{Compression, Crc, Decompress, FlushDecompress, Status};

use super::inflater::{CUT_SHORT, Fault, Progress, STEP_BYTES, Window, take_array, take_slice};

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
    /// The checksum so far, once the header is read.
    crc: Option<Crc>,
}

impl Stream {
    pub(super) fn step(
        &mut self,
        context: &mut Context,
        input: &mut &[u8],
        window: &mut Window,
    ) -> Result<Progress, Fault> {
        let inflater = context.0.get_or_insert_with(|| Decompress::new(false));
        let Some(crc) = &mut self.crc else {
            skip_header(input)?;
            inflater.reset(false);
            self.crc = Some(Crc::new());
            return Ok(Progress::More);
        };
        let before = (inflater.total_in(), inflater.total_out());
        let status = inflater
            .decompress(input, window.room(STEP_BYTES), FlushDecompress::None)
            .map_err(|_| Fault::Malformed("the deflate stream is damaged"))?;
        let read_bytes = (inflater.total_in() - before.0) as usize;
        let written_bytes = (inflater.total_out() - before.1) as usize;
        *input = &input[read_bytes..];
        crc.update(window.commit(written_bytes)?);
        if status != Status::StreamEnd {
            return if read_bytes + written_bytes == 0 {
                Err(CUT_SHORT)
            } else {
                Ok(Progress::More)
            };
        }
        let stated = [take_array(input)?, take_array(input)?].map(u32::from_le_bytes);
        if stated != [crc.sum(), crc.amount()] {
            return Err(Fault::Malformed("the checksum or the size does not match"));
        }
        // librdkafka reads only the first member, and would lose the records in any other.
        if !input.is_empty() {
            return Err(Fault::Malformed("bytes follow the first member"));
        }
        Ok(Progress::Finished)
    }
}

fn skip_header(input: &mut &[u8]) -> Result<(), Fault> {
    let start = *input;
    let fixed: [u8; 10] = take_array(input)?;
    let flags = fixed[3];
    if !fixed.starts_with(&MAGIC_AND_METHOD) || flags & RESERVED != 0 {
        return Err(Fault::Malformed("the header is not gzip's"));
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
            return Err(Fault::Malformed("the header's checksum does not match"));
        }
    }
    Ok(())
}

pub(super) fn compress(
    out: impl Write,
    feed: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    // The encoder is slow with small pieces.
    let mut encoder = io::BufWriter::new(GzEncoder::new(out, Compression::default()));
    feed(&mut encoder)?;
    encoder.into_inner().map_err(io::IntoInnerError::into_error)?.finish().map(drop)
}
