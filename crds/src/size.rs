//! A number of bytes, written as a Kubernetes quantity.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A quantity such as `100Gi`, `1.5T` or `4096`.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(transparent)]
pub struct Size(pub Quantity);

impl Size {
    /// Returns the number of bytes, rounded up. Compare sizes by this number, because the API
    /// server normalizes quantities: it returns `1024Mi` as `1Gi`, and `1.2Gi` in thousandths.
    pub fn bytes(&self) -> Option<u128> {
        Some(self.thousandths()?.div_ceil(1000))
    }

    /// Returns the quantity in thousandths, for resources in which fractions matter, such as `250m`
    /// of CPU.
    pub fn thousandths(&self) -> Option<u128> {
        let text = self.0.0.as_str();
        let (number, suffix) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let unit = match suffix.as_bytes() {
            [] | [b'm'] => 1,
            [prefix] => 1000u128.pow(power(b"kMGTPE", *prefix)?),
            [prefix, b'i'] => 1024u128.pow(power(b"KMGTPE", *prefix)?),
            _ => return None,
        };
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
        let places = fraction.len() + if suffix == "m" { 3 } else { 0 };
        Some(
            digits.checked_mul(unit * 1000)?.div_ceil(10u128.checked_pow(places.try_into().ok()?)?),
        )
    }
}

fn power(prefixes: &[u8], prefix: u8) -> Option<u32> {
    (1..).zip(prefixes).find_map(|(power, known)| (*known == prefix).then_some(power))
}

impl From<&str> for Size {
    fn from(text: &str) -> Self {
        Self(Quantity(text.to_owned()))
    }
}

impl JsonSchema for Size {
    fn schema_name() -> Cow<'static, str> {
        "Size".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "x-kubernetes-int-or-string": true,
            "pattern": r"^[0-9]+(\.[0-9]+)?([KMGTPE]i|[kMGTPE])?$",
        })
    }
}
