//! The metrics of every Millrace process, and the page that Prometheus scrapes.
//!
//! The [`catalog`] declares each metric once. A hot path adds to a [`Counter`] or a [`Histogram`],
//! which has no name and no labels. A scrape copies their values, and any gauges, into a [`Page`].

mod atomic;
pub mod catalog;
mod page;
mod process;

use std::pin::Pin;
use std::sync::Arc;

pub use atomic::{Counter, Histogram};
pub use page::Page;
pub use process::ProcessMetrics;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

/// A function that builds the page of a component for each scrape.
pub type MetricsSource = Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Page> + Send>> + Send + Sync>;

/// Turns an async function into a [`MetricsSource`].
pub fn source<F: Future<Output = Page> + Send + 'static>(
    gather: impl Fn() -> F + Send + Sync + 'static,
) -> MetricsSource {
    Arc::new(move || Box::pin(gather()))
}
