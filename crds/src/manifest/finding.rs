//! What is wrong, and where.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::text::Source;

/// It prints as one whole line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<usize>,
    /// Its kind and name, or else its number.
    pub resource: Option<String>,
    pub cause: String,
}

impl Diagnostic {
    pub(super) fn of_file(file: &Path, cause: impl Display) -> Diagnostic {
        Diagnostic { file: file.to_owned(), line: None, resource: None, cause: cause.to_string() }
    }
}

impl Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.file)?;
        self.line.iter().try_for_each(|line| write!(f, ", line {line}"))?;
        self.resource.iter().chain([&self.cause]).try_for_each(|it| write!(f, ": {it}"))
    }
}

/// A resource's place in its file.
#[derive(Clone, Debug)]
pub struct Origin {
    source: Arc<Source>,
    document: usize,
    /// The way to it from the top of the document, which a `List` makes longer.
    prefix: String,
    resource: String,
}

impl Origin {
    pub(super) fn new(source: Arc<Source>, document: usize) -> Origin {
        let resource = format!("document {}", document + 1);
        Origin { source, document, prefix: ".".to_owned(), resource }
    }

    pub(super) fn named_after(self, document: &Value) -> Origin {
        match (document["kind"].as_str(), document["metadata"]["name"].as_str()) {
            (Some(kind), Some(name)) => {
                Origin { resource: format!("{} {name:?}", kind.escape_debug()), ..self }
            }
            _ => self,
        }
    }

    pub(super) fn item(&self, index: usize) -> Origin {
        Origin { prefix: format!("{}items[{index}].", self.prefix), ..self.clone() }
    }

    pub fn file(&self) -> &Path {
        &self.source.file
    }

    /// Its line is that of the field with which the cause starts, or else the resource's own.
    pub fn diagnostic(&self, cause: impl Display) -> Diagnostic {
        self.finding_at(&cause.to_string(), cause)
    }

    pub(super) fn finding_at(&self, field: &str, cause: impl Display) -> Diagnostic {
        Diagnostic {
            line: self.source.line(self.document, &format!("{}{field}", self.prefix)),
            resource: Some(self.resource.clone()),
            ..Diagnostic::of_file(self.file(), cause)
        }
    }
}
