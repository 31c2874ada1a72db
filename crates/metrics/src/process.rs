//! The metrics that every process reports about itself, under the names that the Prometheus client
//! libraries use.

use std::fs;
use std::time::SystemTime;

use crate::Page;
use crate::catalog::process::*;

/// The unit of CPU times in `/proc`, which Linux calls `USER_HZ`.
const TICKS_PER_SECOND: f64 = 100.0;

#[derive(Clone, Copy, Debug)]
pub struct ProcessMetrics {
    started_s: f64,
}

impl ProcessMetrics {
    pub fn starting_now() -> ProcessMetrics {
        ProcessMetrics {
            started_s: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(),
        }
    }

    /// Adds the process's metrics to the page. It blocks while it reads `/proc`, and omits the
    /// metrics that it cannot read there.
    pub fn report(self, page: &mut Page) {
        page.gauge(BUILD, [&env!("CARGO_PKG_VERSION")], 1.0);
        page.gauge(START_TIME, [], self.started_s);
        if let Some(seconds) = cpu_seconds() {
            page.counter(CPU, [], seconds);
        }
        if let Some(bytes) = resident_bytes() {
            page.gauge(MEMORY, [], bytes);
        }
        if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
            page.gauge(OPEN_FILES, [], descriptors.count() as f64);
        }
    }
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    // The command name may contain spaces, so count the fields from its closing parenthesis.
    let (_, fields) = stat.rsplit_once(')')?;
    let user_and_system = fields.split_whitespace().skip(11).take(2);
    let ticks: Option<f64> = user_and_system.map(|field| field.parse::<f64>().ok()).sum();
    Some(ticks? / TICKS_PER_SECOND)
}

fn resident_bytes() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? * 1024.0)
}
