//! Terminal output and input: tables, progress bars, confirmations, and escaping of untrusted text.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use comfy_table::{Table, presets};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::failure::Failure;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints `document` or `lines`, depending on the format. The caller must [`escape`] any
    /// untrusted text in `lines`.
    pub(crate) fn print(
        self,
        document: &Value,
        lines: impl FnOnce() -> Vec<String>,
    ) -> Result<(), Failure> {
        let lines = match self {
            Format::Text => lines(),
            Format::Json => vec![escape_json(&document.to_string()).into_owned()],
        };
        let mut out = io::stdout().lock();
        lines.iter().try_for_each(|line| writeln!(out, "{line}")).map_err(Failure::output)
    }
}

/// Whether a terminal would interpret the character, or would reorder the text around it.
fn needs_escape(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_with(text: &str, escape_character: fn(char) -> String) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut escaped = String::new();
    for character in text.chars() {
        if needs_escape(character) {
            escaped.push_str(&escape_character(character));
        } else {
            escaped.push(character);
        }
    }
    escaped.into()
}

/// Makes untrusted text safe to print on a terminal.
pub(crate) fn escape(text: &str) -> Cow<'_, str> {
    escape_with(text, |character| character.escape_default().to_string())
}

/// Like [`escape`], for JSON on one line, where such characters can occur only inside strings.
pub(crate) fn escape_json(text: &str) -> Cow<'_, str> {
    escape_with(text, |character| format!("\\u{:04x}", u32::from(character)))
}

pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| escape(&cell).into_owned())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// Formats a table cell, with `-` for an unknown value.
pub(crate) fn cell(value: Option<impl Display>) -> String {
    match value {
        Some(value) => value.to_string(),
        None => "-".to_owned(),
    }
}

/// Formats a duration in its two largest units.
pub(crate) fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h{}m", s / 3600, s / 60 % 60),
        s => format!("{}d{}h", s / 86_400, s / 3600 % 24),
    }
}

/// Returns a progress bar, which is drawn only if `total` is known and standard error is a
/// terminal. `amounts` is a fragment of an indicatif template.
pub(crate) fn progress(total: Option<u64>, amounts: &str) -> ProgressBar {
    let Some(total) = total else { return ProgressBar::hidden() };
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {amounts}, {{eta}} left"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Prints an escaped line on standard error.
pub(crate) fn notify(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", escape(&text.to_string()));
}

/// Asks for confirmation, and returns whether the user typed "yes".
pub(crate) async fn confirm(stop: &CancellationToken) -> Result<bool, Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::Usage("there is no terminal to confirm on: pass --yes".to_owned()));
    }
    _ = write!(io::stderr(), "This cannot be undone. Type \"yes\" to continue: ");
    let read =
        stop.run_until_cancelled(tokio::task::spawn_blocking(|| io::stdin().lines().next())).await;
    Ok(matches!(read, Some(Ok(Some(Ok(line)))) if line.trim() == "yes"))
}

#[derive(Debug, clap::Args)]
pub(crate) struct Confirmation {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

impl Confirmation {
    /// Describes the change and asks for confirmation, unless `--yes` was passed.
    pub(crate) async fn require(
        &self,
        change: impl Display,
        stop: &CancellationToken,
    ) -> Result<(), Failure> {
        if self.yes {
            return Ok(());
        }
        notify(change);
        if !confirm(stop).await? {
            return Err(Failure::Other("nothing was changed: the change was not confirmed".into()));
        }
        Ok(())
    }
}
