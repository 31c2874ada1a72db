//! The StreamMirror reconciler. It needs no finalizer: the cluster's reconciler removes a mirror
//! whose resource has gone, and no data goes with it.

pub(crate) mod credentials;

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::runtime::controller::Action;
use millrace_crds::{StreamMirror, StreamMirrorStatus};
use millrace_metadata::mirror::{Kind, Mirror, Phase, Progress};

use crate::attachment::{self, still_stands};
use crate::context::Context;
use crate::link::{refused, unanswered};
use crate::report;
use crate::sharing::Claim;
use crate::verdict::{Interruption, Verdict};

/// The lag in its status is this old at most.
const RECHECK_AFTER: Duration = Duration::from_secs(5);
const RECHECK_PROMOTED_AFTER: Duration = Duration::from_secs(60);

pub(crate) async fn reconcile(
    mirror: Arc<StreamMirror>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (mirror, context) = (&*mirror, &*context);
    if mirror.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let mut status = mirror.status.clone().unwrap_or_default();
    let pass = converge(mirror, context, &mut status).await;
    let verdict = Interruption::settle(pass).map_err(|error| *error)?;
    let pause = if is_promoted(&status) { RECHECK_PROMOTED_AFTER } else { RECHECK_AFTER };
    if !(is_promoted(&status) && still_stands(mirror, &verdict)) {
        report::conclude(context, mirror, status, &verdict).await?;
    }
    Ok(verdict.next_pass(pause))
}

fn is_promoted(status: &StreamMirrorStatus) -> bool {
    status.state.as_deref() == Some(Phase::Promoted.name())
}

async fn converge(
    mirror: &StreamMirror,
    context: &Context,
    status: &mut StreamMirrorStatus,
) -> Result<Verdict, Interruption> {
    if let Some(paused) = Verdict::paused(mirror) {
        return Ok(paused);
    }
    status.lag_records = None;
    let declared = mirror.declared().map_err(|cause| Verdict::stalled("InvalidSpec", cause))?;
    let (cluster, link) = attachment::attach(mirror, context, Claim::Mirror).await?;
    let is_new = mirror.metadata.generation != Some(status.progress.observed_generation);
    if is_new && declared.has_credentials {
        context.clusters.wake(|it| it.metadata.uid == cluster.metadata.uid);
    }
    // Applied whatever its Secret is like, so that it can always be paused or promoted.
    if let Some(refusal) = link.apply_mirror(declared).await?.rejection {
        return Ok(refused(refusal));
    }
    let described = link.describe().await?.mirrors.into_iter();
    let mut described = described.filter_map(|it| Some((it.mirror?, it.progress)));
    let found = described.find(|(it, _)| it.name == mirror.name_any());
    let (applied, progress) = found.ok_or_else(|| unanswered("it does not know the mirror yet"))?;
    let verdict = judge(&applied, progress, status);
    if applied.phase() != Phase::Promoted {
        credentials::check(mirror, &cluster, context).await?;
    }
    Ok(verdict)
}

fn judge(mirror: &Mirror, progress: Option<Progress>, status: &mut StreamMirrorStatus) -> Verdict {
    status.state = Some(mirror.phase().name().to_owned());
    if mirror.phase() == Phase::Promoted {
        (status.problems, status.progress.warnings) = (Vec::new(), mirror.shortfalls.clone());
        let message = "Its topics take records now, and nothing more is copied.";
        return Verdict { reason: "Promoted", ..Verdict::ready(message) };
    }
    let Some(Progress { topics, partitions, groups, lag_records, problems }) = progress else {
        return Verdict::waiting("AwaitingSource", "Waiting for a broker to ask the source.");
    };
    [status.topics, status.partitions, status.groups] =
        [topics, partitions, groups].map(|it| Some(it.into()));
    status.lag_records = lag_records.map(|it| it.try_into().unwrap_or(i64::MAX));
    let (remarks, problems): (Vec<_>, Vec<_>) =
        problems.into_iter().partition(|it| it.kind() == Kind::Remark);
    status.progress.warnings = remarks.into_iter().map(|it| it.message).collect();
    status.problems = problems.iter().map(|it| it.message.clone()).collect();
    // Another lasting problem is the cause of a stalled promotion, and so says more.
    let gravest = problems.iter().min_by_key(|it| (it.kind, it.is_stalled_promotion));
    match (gravest, mirror.phase()) {
        (Some(first), _) if first.is_stalled_promotion => {
            Verdict::stalled("PromotionStalled", &first.message)
        }
        (Some(first), _) if first.kind() == Kind::Lasting => {
            Verdict::stalled("CannotCopy", &first.message)
        }
        (Some(first), _) => Verdict::waiting("Interrupted", &first.message),
        (None, Phase::Promoting) => Verdict::waiting(
            "Promoting",
            "Copying the last records and offsets, and waiting for the source to come to rest.",
        ),
        (None, Phase::Paused) => {
            Verdict { reason: "CopyingPaused", ..Verdict::ready("Nothing is copied.") }
        }
        (None, _) if lag_records.is_none() => {
            Verdict::waiting("CreatingTopics", "Making the copies.")
        }
        (None, _) => Verdict::ready("It is copying; status.lagRecords says how much is left."),
    }
}

#[cfg(test)]
mod tests {
    use millrace_metadata::mirror::Problem;

    use super::*;
    use crate::verdict::State;

    #[test]
    fn a_stalled_promotion_has_its_own_reason_unless_a_lasting_problem_causes_it() {
        let mirror = Mirror { phase: Phase::Promoting.into(), ..Mirror::default() };
        for (kind, reason) in [(Kind::Passing, "PromotionStalled"), (Kind::Lasting, "CannotCopy")] {
            let problems = vec![Problem::stalled_promotion(60, "Wait."), kind.with_message("why")];
            let progress = Progress { problems, ..Progress::default() };
            let mut status = StreamMirrorStatus::default();
            let verdict = judge(&mirror, Some(progress), &mut status);
            assert_eq!((verdict.state, verdict.reason), (State::Stalled, reason));
            assert_eq!((status.state.as_deref(), status.problems.len()), (Some("Promoting"), 2));
        }
    }

    #[test]
    fn only_what_needs_the_owner_stalls_and_a_remark_is_a_warning() {
        let (mut mirror, mut status) = (Mirror::default(), StreamMirrorStatus::default());
        assert_eq!(judge(&mirror, None, &mut status).state, State::Reconciling);
        for (kind, state) in [
            (Kind::Remark, State::Ready),
            (Kind::Passing, State::Reconciling),
            (Kind::Lasting, State::Stalled),
        ] {
            let problems = vec![kind.with_message("why")];
            let progress = Progress { lag_records: Some(7), problems, ..Progress::default() };
            assert_eq!(judge(&mirror, Some(progress), &mut status).state, state);
            let counts = (status.progress.warnings.len(), status.problems.len());
            assert_eq!(counts, if kind == Kind::Remark { (1, 0) } else { (0, 1) });
        }
        mirror.set_phase(Phase::Promoted);
        mirror.shortfalls.push("left".to_owned());
        assert_eq!(judge(&mirror, None, &mut status).state, State::Ready);
        assert_eq!((status.problems.len(), &*status.progress.warnings[0]), (0, "left"));
    }
}
