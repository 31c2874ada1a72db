//! Measures the lag of the groups that this broker coordinates, when a scrape asks for it.

mod locator;
mod meter;
mod offset_lookup;

pub(crate) use locator::OffsetLocator;
pub(crate) use meter::LagMeter;
pub(crate) use offset_lookup::OffsetLookup;
