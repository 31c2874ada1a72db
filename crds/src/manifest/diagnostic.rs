//! Errors and warnings about manifests, with their file, line and resource.

use std::fmt::{self, Display};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::source::Source;

/// An error or a warning, which prints as one line.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Diagnostic {
    pub file: PathBuf,
    pub line: Option<usize>,
    /// The resource's kind and name, or the document's number if either is missing.
    pub resource: Option<String>,
    pub cause: String,
}

impl Diagnostic {
    pub(super) fn for_file(file: &Path, cause: impl Display) -> Diagnostic {
        Diagnostic { file: file.to_owned(), line: None, resource: None, cause: cause.to_string() }
    }
}

impl Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.file)?;
        if let Some(line) = self.line {
            write!(f, ", line {line}")?;
        }
        if let Some(resource) = &self.resource {
            write!(f, ": {resource}")?;
        }
        write!(f, ": {}", self.cause)
    }
}

/// The position of a resource in its file.
#[derive(Clone, Debug)]
pub struct Origin {
    source: Arc<Source>,
    /// The index of the document among the file's documents that are not empty.
    document: usize,
    /// The path from the document's root to the resource, such as `.items[2].` in a `List`.
    path_prefix: String,
    /// How diagnostics name the resource.
    resource: String,
}

impl Origin {
    pub(super) fn new(source: Arc<Source>, document: usize) -> Origin {
        let resource = format!("document {}", document + 1);
        Origin { source, document, path_prefix: ".".to_owned(), resource }
    }

    pub(super) fn named_after(self, document: &Value) -> Origin {
        match (document["kind"].as_str(), document["metadata"]["name"].as_str()) {
            (Some(kind), Some(name)) => {
                Origin { resource: format!("{} {name:?}", kind.escape_debug()), ..self }
            }
            _ => self,
        }
    }

    pub(super) fn list_item(&self, index: usize) -> Origin {
        Origin { path_prefix: format!("{}items[{index}].", self.path_prefix), ..self.clone() }
    }

    pub fn file(&self) -> &Path {
        &self.source.file
    }

    /// Makes a diagnostic for this resource. If `cause` starts with the path of a field, the
    /// diagnostic has that field's line. Otherwise it has the resource's first line.
    pub fn diagnostic(&self, cause: impl Display) -> Diagnostic {
        self.diagnostic_at(&cause.to_string(), cause)
    }

    pub(super) fn diagnostic_at(&self, field: &str, cause: impl Display) -> Diagnostic {
        Diagnostic {
            line: self.source.line(self.document, &format!("{}{field}", self.path_prefix)),
            resource: Some(self.resource.clone()),
            ..Diagnostic::for_file(self.file(), cause)
        }
    }
}
