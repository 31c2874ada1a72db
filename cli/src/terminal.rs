//! Talking to a person: tables, progress, confirmations, and text that is safe to show.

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
    /// `lines` have been made [`safe`].
    pub(crate) fn print(
        self,
        document: &Value,
        lines: impl FnOnce() -> Vec<String>,
    ) -> Result<(), Failure> {
        let lines = match self {
            Format::Text => lines(),
            Format::Json => vec![safe_json(&document.to_string()).into_owned()],
        };
        let mut out = io::stdout().lock();
        lines.iter().try_for_each(|line| writeln!(out, "{line}")).map_err(Failure::output)
    }
}

/// What a terminal would act on, or would show out of order.
fn is_active(letter: char) -> bool {
    letter.is_control() || matches!(letter, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(text: &str, how: fn(char) -> String) -> Cow<'_, str> {
    match text.contains(is_active) {
        false => text.into(),
        true => text.chars().map(|it| if is_active(it) { how(it) } else { it.into() }).collect(),
    }
}

pub(crate) fn safe(text: &str) -> Cow<'_, str> {
    escape(text, |it| it.escape_default().to_string())
}

/// For JSON on one line, where such letters can stand only inside strings.
pub(crate) fn safe_json(text: &str) -> Cow<'_, str> {
    escape(text, |it| format!("\\u{:04x}", u32::from(it)))
}

pub(crate) fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> Vec<String> {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(head);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| safe(&cell).into_owned())));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 3)));
    table.lines().map(|line| line.trim_end().to_owned()).collect()
}

/// A table's cell for what may be unknown.
pub(crate) fn cell(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |it| it.to_string())
}

/// In its two largest units.
pub(crate) fn age(duration: Duration) -> String {
    match duration.as_secs() {
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h{}m", s / 3600, s / 60 % 60),
        s => format!("{}d{}h", s / 86_400, s / 3600 % 24),
    }
}

/// On standard error if that is a terminal. `amounts` is a part of indicatif's template.
pub(crate) fn progress(total: Option<u64>, amounts: &str) -> ProgressBar {
    let Some(total) = total else { return ProgressBar::hidden() };
    let style = ProgressStyle::with_template(&format!("{{wide_bar}} {amounts}, {{eta}} left"));
    ProgressBar::new(total)
        .with_style(style.expect("the template is valid"))
        .with_finish(ProgressFinish::AndClear)
}

/// Tells of a change that is done.
pub(crate) fn tell(text: impl Display) {
    _ = writeln!(io::stderr(), "{}", safe(&text.to_string()));
}

/// Returns whether the person typed "yes".
pub(crate) async fn confirm(stop: &CancellationToken) -> Result<bool, Failure> {
    if !io::stdin().is_terminal() {
        return Err(Failure::Usage("there is no terminal to confirm on: pass --yes".to_owned()));
    }
    _ = write!(io::stderr(), "This cannot be undone. Type \"yes\" to go on: ");
    let read =
        stop.run_until_cancelled(tokio::task::spawn_blocking(|| io::stdin().lines().next())).await;
    Ok(matches!(read, Some(Ok(Some(Ok(answer)))) if answer.trim() == "yes"))
}

#[derive(Debug, clap::Args)]
pub(crate) struct Consent {
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

impl Consent {
    pub(crate) async fn obtain(
        &self,
        what: impl Display,
        stop: &CancellationToken,
    ) -> Result<(), Failure> {
        if self.yes {
            return Ok(());
        }
        tell(what);
        confirm(stop)
            .await?
            .then_some(())
            .ok_or(Failure::Unfinished("nothing was changed: it was not confirmed".into()))
    }
}
