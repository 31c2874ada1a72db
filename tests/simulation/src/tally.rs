//! The sum of many runs.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use crate::faults::Fault;
use crate::run::{Outcome, Verdict};

#[derive(Default)]
pub(crate) struct Tally {
    verdicts: BTreeMap<&'static str, u64>,
    faults: BTreeMap<Fault, u64>,
    records: usize,
    transactions: usize,
    seconds: u64,
    fingerprint: u64,
}

const FAILED: &str = "FAILED";

impl Tally {
    /// Prints a failure at once.
    pub(crate) fn add(&mut self, seed: u64, outcome: Outcome) {
        let verdict = match &outcome.verdict {
            Verdict::Kept => "kept every promise",
            Verdict::Reported => "went beyond the budget, and reported a loss",
            Verdict::Accepted => {
                "went beyond the budget, and offline until the owner accepted a loss"
            }
            Verdict::Erased => "went beyond the budget, and lost the store and every volume",
            Verdict::Broken(violations) => {
                violations.iter().for_each(|it| println!("seed {seed}: {it}"));
                FAILED
            }
        };
        *self.verdicts.entry(verdict).or_default() += 1;
        outcome.faults.into_iter().for_each(|fault| *self.faults.entry(fault).or_default() += 1);
        self.records += outcome.records;
        self.transactions += outcome.transactions;
        self.seconds += outcome.seconds;
        self.fingerprint ^= outcome.fingerprint;
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.verdicts.contains_key(FAILED)
    }
}

impl Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tally { records, transactions, seconds, fingerprint, faults, .. } = self;
        self.verdicts
            .iter()
            .try_for_each(|(verdict, count)| writeln!(f, "{count} runs {verdict}"))?;
        writeln!(
            f,
            "{records} records and {transactions} transactions in {seconds} simulated seconds"
        )?;
        writeln!(f, "faults: {faults:?}\nfingerprint: {fingerprint:016x}")
    }
}
