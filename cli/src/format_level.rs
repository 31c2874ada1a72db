//! `millrace format-level`, with which the operator checks an image before a rolling restart.

use std::io::{self, Write};

use millrace_metadata::FormatLevel;

use crate::failure::Failure;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Fail unless this build supports the given level
    #[arg(long, value_name = "LEVEL")]
    require: Option<u32>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let newest = FormatLevel::NEWEST;
    match arguments.require.map(FormatLevel) {
        // Do not reword this message: operators of every release match it.
        Some(level) if level > newest => Err(Failure::Other(format!(
            "this build supports format levels up to {newest}, and not {level}"
        ))),
        _ => writeln!(io::stdout(), "{newest}").map_err(Failure::output),
    }
}
