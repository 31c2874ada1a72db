//! What the parts count, and the page that Prometheus scrapes.
//!
//! The [`catalog`] declares each metric once. Hot paths add to a [`Counter`] or a [`Histogram`],
//! which have no name or label; a scrape reads them, and whatever else it wants, into a [`Page`].

pub mod catalog;
mod cells;
mod page;
mod process;

use std::pin::Pin;
use std::sync::Arc;

pub use cells::{Counter, Histogram};
pub use page::Page;
pub use process::ProcessMetrics;
pub use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;

/// Makes a part's page, each time that it is scraped.
pub type MetricsSource = Arc<dyn Fn() -> Pin<Box<dyn Future<Output = Page> + Send>> + Send + Sync>;

pub fn source<F: Future<Output = Page> + Send + 'static>(
    gather: impl Fn() -> F + Send + Sync + 'static,
) -> MetricsSource {
    Arc::new(move || Box::pin(gather()))
}
