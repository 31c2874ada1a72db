//! The regular expressions by which users choose topics, groups and transactional ids.

pub use regex::bytes::Regex;
use regex::bytes::RegexBuilder;

const MAX_COMPILED_BYTES: usize = 1 << 20;

/// One that must match the whole name. The error is one line.
pub fn compile_full_match(pattern: &str) -> Result<Regex, String> {
    let build =
        |text: &str| RegexBuilder::new(text).unicode(false).size_limit(MAX_COMPILED_BYTES).build();
    // First by itself, or `a)(b` would pass.
    let built = build(pattern).and_then(|_| build(&format!("^(?:{pattern})$")));
    built.map_err(|error| error.to_string().lines().last().unwrap_or_default().to_owned())
}
