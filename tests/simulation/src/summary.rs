//! The totals of many runs.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::checks::Verdict;
use crate::environment::bucket::Operation;
use crate::faults::Fault;
use crate::run::Outcome;

const FAILED: &str = "FAILED";
const MAX_PRINTED_VIOLATIONS: usize = 3;

#[derive(Default)]
pub(crate) struct Summary {
    verdicts: BTreeMap<&'static str, u64>,
    faults: BTreeMap<Fault, u64>,
    records: usize,
    transactions: usize,
    restores: usize,
    bucket_requests: BTreeMap<Operation, u64>,
    seconds: u64,
    fingerprint: u64,
}

impl Summary {
    /// Prints a failure at once.
    pub(crate) fn add(&mut self, seed: u64, outcome: Outcome) {
        let verdict = match &outcome.verdict {
            Verdict::NothingLost => "lost nothing",
            Verdict::LossReported => "went beyond the budget, and reported all that they lost",
            Verdict::StoreAndDataLost => "went beyond the budget, and lost both the store and data",
            Verdict::DamageReported => "went beyond the budget, and reported a damaged bucket",
            Verdict::Failed(violations) => {
                for violation in violations.iter().take(MAX_PRINTED_VIOLATIONS) {
                    println!("seed {seed}: {violation}");
                }
                FAILED
            }
        };
        *self.verdicts.entry(verdict).or_default() += 1;
        for fault in outcome.faults {
            *self.faults.entry(fault).or_default() += 1;
        }
        self.records += outcome.records;
        self.transactions += outcome.transactions;
        self.restores += outcome.restores;
        for (operation, count) in outcome.bucket_requests {
            *self.bucket_requests.entry(operation).or_default() += count;
        }
        self.seconds += outcome.seconds;
        self.fingerprint ^= outcome.fingerprint;
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.verdicts.contains_key(FAILED)
    }
}

impl Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Summary {
            verdicts,
            faults,
            records,
            transactions,
            restores,
            bucket_requests,
            seconds,
            fingerprint,
        } = self;
        for (verdict, count) in verdicts {
            writeln!(f, "{count} runs {verdict}")?;
        }
        writeln!(
            f,
            "{records} records and {transactions} transactions in {seconds} simulated seconds"
        )?;
        writeln!(f, "{restores} restores, and these requests to buckets: {bucket_requests:?}")?;
        writeln!(f, "faults: {faults:?}\nfingerprint: {fingerprint:016x}")
    }
}
