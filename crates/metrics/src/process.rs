//! What every process says of itself, under the names that Prometheus' own clients use.

use std::fs;
use std::time::SystemTime;

use crate::Page;
use crate::catalog::process::*;

/// Linux's `USER_HZ`.
const TICKS_A_SECOND: f64 = 100.0;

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

    /// Blocks. Without `/proc`, what comes from there is left out.
    pub fn report(self, page: &mut Page) {
        page.gauge(BUILD, [&env!("CARGO_PKG_VERSION")], 1.0);
        page.gauge(START_TIME, [], self.started_s);
        cpu_seconds().inspect(|&seconds| page.counter(CPU, [], seconds));
        resident_bytes().inspect(|&bytes| page.gauge(MEMORY, [], bytes));
        if let Ok(descriptors) = fs::read_dir("/proc/self/fd") {
            page.gauge(OPEN_FILES, [], descriptors.count() as f64);
        }
    }
}

fn cpu_seconds() -> Option<f64> {
    let stat = fs::read_to_string("/proc/self/stat").ok()?;
    let user_and_system = stat.rsplit_once(')')?.1.split_whitespace().skip(11).take(2);
    let ticks: Option<f64> = user_and_system.map(|it| it.parse::<f64>().ok()).sum();
    Some(ticks? / TICKS_A_SECOND)
}

fn resident_bytes() -> Option<f64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.split_once("VmRSS:")?.1.split_whitespace().next()?;
    Some(kibibytes.parse::<f64>().ok()? * 1024.0)
}
