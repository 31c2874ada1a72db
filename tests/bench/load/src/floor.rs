//! Measures the least that three brokers and a consumer can cost: three sends, three receives and
//! three appends.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::thread;

use clap::Args;

use crate::Result;

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Args)]
pub(crate) struct Options {
    /// The directory in which the files are created, and left afterwards
    #[arg(long)]
    folder: PathBuf,
    /// The size of each file
    #[arg(long)]
    bytes: usize,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let mut senders = Vec::new();
    let mut receivers = Vec::new();
    for copy in 0..3 {
        senders.push(TcpStream::connect(listener.local_addr()?)?);
        let (socket, _) = listener.accept()?;
        let file = File::create_new(options.folder.join(copy.to_string()))?;
        receivers.push(thread::spawn(move || append(socket, file)));
    }
    let chunk = vec![b'x'; CHUNK_BYTES];
    for sent_bytes in (0..options.bytes).step_by(CHUNK_BYTES) {
        let chunk = &chunk[..CHUNK_BYTES.min(options.bytes - sent_bytes)];
        senders.iter_mut().try_for_each(|sender| sender.write_all(chunk))?;
    }
    drop(senders);
    for receiver in receivers {
        receiver.join().map_err(|_| "a receiver panicked")??;
    }
    Ok(())
}

/// This avoids `io::copy`, which would use `splice`, as no broker can.
fn append(mut socket: TcpStream, mut file: File) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK_BYTES];
    loop {
        match socket.read(&mut chunk)? {
            0 => return Ok(()),
            read_bytes => file.write_all(&chunk[..read_bytes])?,
        }
    }
}
