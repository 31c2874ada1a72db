//! The samples of one scrape.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::Histogram;
use crate::catalog::{self, Metric};

/// The samples of one scrape, by metric name. A sample replaces an earlier one with the same name
/// and labels.
#[derive(Debug, Default)]
pub struct Page(BTreeMap<&'static str, Family>);

#[derive(Debug)]
struct Family {
    help: &'static str,
    kind: MetricType,
    samples: BTreeMap<Vec<(&'static str, String)>, Value>,
}

#[derive(Debug)]
enum Value {
    Counter(f64),
    Gauge(f64),
    Histogram { sum: f64, buckets: Vec<(f64, u64)> },
}

/// The values of a metric's labels, in the catalog's order.
type Labels<'a, const N: usize> = [&'a dyn Display; N];

impl Page {
    pub fn counter<const N: usize>(
        &mut self,
        metric: Metric<catalog::Counter, N>,
        labels: Labels<'_, N>,
        total: f64,
    ) {
        self.insert_sample(metric, labels, MetricType::Counter, Value::Counter(total));
    }

    pub fn gauge<const N: usize>(
        &mut self,
        metric: Metric<catalog::Gauge, N>,
        labels: Labels<'_, N>,
        value: f64,
    ) {
        self.insert_sample(metric, labels, MetricType::Gauge, Value::Gauge(value));
    }

    pub fn histogram<const N: usize>(
        &mut self,
        metric: Metric<catalog::Histogram, N>,
        labels: Labels<'_, N>,
        histogram: &Histogram,
    ) {
        let value = Value::Histogram { sum: histogram.sum_seconds(), buckets: histogram.buckets() };
        self.insert_sample(metric, labels, MetricType::Histogram, value);
    }

    pub fn merge(&mut self, other: Page) {
        for (name, mut family) in other.0 {
            match self.0.get_mut(name) {
                Some(existing) => existing.samples.append(&mut family.samples),
                None => _ = self.0.insert(name, family),
            }
        }
    }

    /// Encodes the page in the format of [`crate::CONTENT_TYPE`].
    pub fn into_text(self) -> String {
        let mut registry = Registry::default();
        let mut text = String::new();
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("writing to a string cannot fail");
        text
    }

    fn insert_sample<K, const N: usize>(
        &mut self,
        metric: Metric<K, N>,
        labels: Labels<'_, N>,
        kind: MetricType,
        value: Value,
    ) {
        let new_family = || Family { help: metric.help, kind, samples: BTreeMap::new() };
        let labels = metric.labels.into_iter().zip(labels.map(ToString::to_string));
        let family = self.0.entry(metric.name).or_insert_with(new_family);
        family.samples.insert(labels.collect(), value);
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder<'_>) -> fmt::Result {
        for (name, Family { help, kind, samples }) in &self.0 {
            // The encoder appends the suffix to the name of a counter itself.
            let name = name.strip_suffix("_total").unwrap_or(name);
            let mut family = encoder.encode_descriptor(name, help, None, *kind)?;
            for (labels, value) in samples {
                let mut sample = family.encode_family(labels)?;
                match value {
                    Value::Counter(total) => {
                        sample.encode_counter::<NoLabelSet, _, f64>(total, None)
                    }
                    Value::Gauge(value) => sample.encode_gauge(value),
                    Value::Histogram { sum, buckets } => {
                        let count = buckets.iter().map(|(_, count)| count).sum();
                        sample.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
                    }
                }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::catalog::{coordinator, group};

    fn samples(page: Page) -> Vec<String> {
        page.into_text().lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn a_label_value_from_a_client_is_escaped() {
        let mut page = Page::default();
        page.gauge(group::LAG_RECORDS, [&"a\"} 1\nup{b=\"\\"], 2.0);
        let line = r#"millrace_group_lag_records{group="a\"} 1\nup{b=\"\\"} 2.0"#;
        assert_eq!(samples(page), [line]);
    }

    #[test]
    fn merged_pages_have_each_series_once() {
        let mut page = Page::default();
        let mut other = Page::default();
        page.gauge(group::LAG_RECORDS, [&"a"], 1.0);
        other.gauge(group::LAG_RECORDS, [&"a"], 2.0);
        other.counter(coordinator::ELECTIONS, [], 3.0);
        page.merge(other);
        let lines = [
            "millrace_coordinator_leader_elections_total 3.0",
            r#"millrace_group_lag_records{group="a"} 2.0"#,
        ];
        assert_eq!(samples(page), lines);
    }
}
