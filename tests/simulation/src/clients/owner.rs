//! The owner, who gives up whatever the coordinator says that it is waiting for.

use millrace_coordinator_core::{Answer, Consent, Request};

use super::Client;
use crate::coordinator::ask;
use crate::runtime::{dice, sleep};

impl Client {
    pub(crate) async fn accept_losses(self) {
        loop {
            sleep(dice::millis(2000..20_000)).await;
            let reply = ask(&self.world, self.caller, &Request::Describe).await;
            let Some(Answer::Description(described)) = reply.map(|it| it.answer) else { continue };
            if !described.awaited_losses.is_empty() {
                let consent =
                    Consent { accepted_losses: described.awaited_losses, ..Consent::default() };
                ask(&self.world, self.caller, &Request::Recover(consent)).await;
            }
        }
    }
}
