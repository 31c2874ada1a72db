//! The regular expressions by which users choose topics, groups and transactional ids.

pub use regex::bytes::Regex;
use regex::bytes::RegexBuilder;

const MAX_COMPILED_BYTES: usize = 1 << 20;

/// Compiles a pattern that must match the whole name. An error message is one line.
pub fn compile_full_match(pattern: &str) -> Result<Regex, String> {
    let build =
        |text: &str| RegexBuilder::new(text).unicode(false).size_limit(MAX_COMPILED_BYTES).build();
    // Compile the pattern alone first, or the parentheses around it would make `a)(b` valid.
    let built = build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    built.map_err(|error| error.to_string().lines().last().unwrap_or_default().to_owned())
}
