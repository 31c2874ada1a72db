//! Entering a recovery, and leaving it with the state that it has found.

use millrace_ids::{MetadataSequence, Moment};
use millrace_metadata::MetadataPosition;

use super::{ActiveCoordinator, Effect, Phase, TermClaim};
use crate::Rejection;
use crate::adoption::adopt;
use crate::draft::Draft;
use crate::recovery::{Finding, Recovery};

impl ActiveCoordinator {
    /// The recovery under way, which a foreign `copy` starts.
    pub(super) fn recovery_for(&mut self, copy: Option<MetadataPosition>) -> Option<&mut Recovery> {
        // Late answers to inspections must not undo the adoption that they have led to.
        let is_foreign = |copy| self.ledger.history.is_foreign(copy) && !self.ledger.is_replacing();
        if self.recovery.is_none() && copy.is_some_and(is_foreign) {
            tracing::warn!(
                "a broker's copy of the state is not in the store's history: recovering"
            );
            self.recovery = Some(Recovery::new(self.ledger.stored()));
            self.draft = Draft::new(self.ledger.latest());
            (self.log_elections, self.transfers, self.moves) = Default::default();
            (self.disks, self.broker_reports, self.deleted_topics) = Default::default();
            self.fencing.verdicts.clear();
            self.applicants.clear();
            self.effects.push_back(Effect::Publish(None));
            for (_, ticket, _) in std::mem::take(&mut self.held) {
                self.reply(ticket, Err(Rejection::Retriable("recovery has begun".to_owned())));
            }
        }
        self.recovery.as_mut()
    }

    pub(super) fn recover(&mut self, now: Moment) {
        let Some(mut recovery) = self.recovery.take() else { return };
        let stored = self.ledger.stored().clone();
        match recovery.finding(&stored, self.claim.spec.as_ref()) {
            Finding::WaitingFor(_) => {
                self.effects
                    .extend(recovery.poll_inspections(now).into_iter().map(Effect::Inspect));
                self.recovery = Some(recovery);
                return;
            }
            Finding::StoreIsSound => self.publish(now),
            Finding::Adopt(newest) => {
                let TermClaim { holder, address, .. } = self.claim;
                let adoption = adopt(recovery.evidence(&stored, &newest), holder, address);
                self.warn(MetadataSequence::default(), adoption.warning);
                self.draft = Draft::new(&adoption.state);
                self.unheard = self.draft.brokers().map(|broker| broker.incarnation).collect();
                self.ledger.replace(adoption.state, adoption.superseded);
                // Until it lands, the stored state and the draft are of different histories.
                self.phase = Phase::Claiming;
            }
        }
        self.apply_declared_spec();
    }
}
