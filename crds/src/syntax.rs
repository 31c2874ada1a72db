//! The syntax that Kubernetes requires of names and labels.

use std::cell::RefCell;
use std::collections::BTreeMap;

use regex::Regex;

const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
/// A label's value, or the part of its key after the optional prefix.
const LABEL_NAME: &str = "^[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$";
const LABEL_NAME_RULE: &str =
    "at most 63 letters, digits, '-', '_' or '.', with a letter or a digit at each end";

pub(crate) fn is_dns_label(name: &str) -> bool {
    name.len() <= 63 && matches(&format!("^{DNS_LABEL}$"), name)
}

pub(crate) fn is_dns_subdomain(name: &str) -> bool {
    name.len() <= 253 && matches(&format!(r"^{DNS_LABEL}(\.{DNS_LABEL})*$"), name)
}

pub(crate) fn check_label_key(key: &str) -> Result<(), String> {
    let is_valid = match key.split_once('/') {
        Some((prefix, name)) => is_dns_subdomain(prefix) && matches(LABEL_NAME, name),
        None => matches(LABEL_NAME, key),
    };
    if !is_valid {
        return Err(format!("after an optional DNS name and '/', a key is {LABEL_NAME_RULE}"));
    }
    Ok(())
}

pub(crate) fn check_label_value(value: &str) -> Result<(), String> {
    if !value.is_empty() && !matches(LABEL_NAME, value) {
        return Err(format!("a label's value is {LABEL_NAME_RULE}"));
    }
    Ok(())
}

/// Whether `text` matches one of our own patterns. Each pattern is compiled once, because a directory
/// may hold thousands of resources.
pub(crate) fn matches(pattern: &str, text: &str) -> bool {
    thread_local!(static COMPILED: RefCell<BTreeMap<String, Regex>> = RefCell::default());
    COMPILED.with_borrow_mut(|compiled| {
        let compile = || Regex::new(pattern).expect("our own patterns are valid");
        compiled.entry(pattern.to_owned()).or_insert_with(compile).is_match(text)
    })
}
