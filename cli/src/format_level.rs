//! `millrace format-level`, by which the operator checks an image before a roll.

use std::io::{self, Write};

use millrace_metadata::FormatLevel;

use crate::failure::Failure;

#[derive(Debug, clap::Args)]
pub(crate) struct Arguments {
    /// Fail unless this build supports that level
    #[arg(long, value_name = "LEVEL")]
    require: Option<u32>,
}

pub(crate) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let newest = FormatLevel::NEWEST;
    match arguments.require.map(FormatLevel) {
        // Operators of every release look for these words.
        Some(level) if level > newest => Err(Failure::Unfinished(format!(
            "this build supports format levels up to {newest}, and not {level}"
        ))),
        _ => writeln!(io::stdout(), "{newest}").map_err(Failure::output),
    }
}
