//! Decides what the coordinator is told about a StreamMirror, and what its status says.

use millrace_crds::{StreamMirror, StreamMirrorStatus};
use millrace_metadata::mirror::{Kind, Mirror, Phase, Problem, Progress};

use crate::attachment::{self, Attachment, ObservedCluster};
use crate::condition::Condition;
use crate::report::Report;
use crate::sharing::Usage;

pub(super) struct Plan {
    pub attachment: Attachment,
    pub request: Mirror,
    /// Whether the cluster needs a pass, which copies the mirror's credentials to the brokers.
    pub wakes_cluster: bool,
}

/// A mirror after its spec has been applied.
pub(super) struct ObservedMirror {
    /// The mirror as the coordinator has stored it.
    pub stored: Mirror,
    pub progress: Option<Progress>,
    /// Why the contents of the mirror's Secret cannot reach the brokers.
    pub credentials_fault: Option<Condition>,
}

/// The plan ignores the mirror's Secret, so that a mirror can always be paused or promoted.
pub(super) fn plan(
    mirror: &StreamMirror,
    observed: Result<ObservedCluster, Condition>,
) -> Result<Plan, Condition> {
    if let Some(paused) = Condition::paused(mirror) {
        return Err(paused);
    }
    let request = mirror.declared().map_err(|cause| Condition::stalled("InvalidSpec", cause))?;
    let attachment = attachment::attach(mirror, observed?, Usage::Mirror)?;
    let observed_generation =
        mirror.status.as_ref().map_or(0, |status| status.progress.observed_generation);
    let is_edited = mirror.metadata.generation != Some(observed_generation);
    Ok(Plan { attachment, wakes_cluster: is_edited && request.has_credentials, request })
}

pub(super) fn report(
    mirror: &StreamMirror,
    observed: Result<ObservedMirror, Condition>,
) -> Report<StreamMirrorStatus> {
    let mut status = mirror.status.clone().unwrap_or_default();
    if Condition::paused(mirror).is_none() {
        status.lag_records = None;
    }
    let ObservedMirror { stored, progress, credentials_fault } = match observed {
        Ok(observed) => observed,
        Err(condition) => return Report { status, condition },
    };
    status.state = Some(stored.phase().name().to_owned());
    let condition = match (stored.phase(), progress) {
        (Phase::Promoted, _) => {
            (status.problems, status.progress.warnings) = (Vec::new(), stored.shortfalls);
            let message = "The mirror's topics accept writes now, and nothing more is copied.";
            Condition { reason: "Promoted", ..Condition::ready(message) }
        }
        (_, None) => {
            Condition::waiting("AwaitingSource", "Waiting for a broker to contact the source.")
        }
        (phase, Some(Progress { topics, partitions, groups, lag_records, problems })) => {
            [status.topics, status.partitions, status.groups] =
                [topics, partitions, groups].map(|count| Some(count.into()));
            status.lag_records = lag_records.map(|lag| lag.try_into().unwrap_or(i64::MAX));
            let (remarks, problems): (Vec<_>, Vec<_>) =
                problems.into_iter().partition(|problem| problem.kind() == Kind::Remark);
            status.progress.warnings = remarks.into_iter().map(|remark| remark.message).collect();
            status.problems = problems.iter().map(|problem| problem.message.clone()).collect();
            copying_condition(phase, &problems, lag_records.is_some())
        }
    };
    Report { status, condition: credentials_fault.unwrap_or(condition) }
}

fn copying_condition(phase: Phase, problems: &[Problem], is_lag_known: bool) -> Condition {
    // If a promotion has stalled and there is another lasting problem, that problem is the cause.
    let most_severe =
        problems.iter().min_by_key(|problem| (problem.kind, problem.is_stalled_promotion));
    match (most_severe, phase) {
        (Some(first), _) if first.is_stalled_promotion => {
            Condition::stalled("PromotionStalled", &first.message)
        }
        (Some(first), _) if first.kind() == Kind::Lasting => {
            Condition::stalled("CannotCopy", &first.message)
        }
        (Some(first), _) => Condition::waiting("Interrupted", &first.message),
        (None, Phase::Promoting) => Condition::waiting(
            "Promoting",
            "Copying the last records and offsets, and waiting for the source to stop changing.",
        ),
        (None, Phase::Paused) => {
            Condition { reason: "CopyingPaused", ..Condition::ready("Nothing is copied.") }
        }
        (None, _) if !is_lag_known => {
            Condition::waiting("CreatingTopics", "Creating the mirror's topics.")
        }
        (None, _) => {
            Condition::ready("The mirror is copying; status.lagRecords says how much is left.")
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::condition::State;
    use crate::fixtures::{cluster, observed_cluster, parse, paused};

    /// Its status is for generation 1, and has a lag of 5 records and one problem.
    fn mirror(generation: i64) -> StreamMirror {
        let source = json!({ "bootstrapServers": "old:9092", "secretRef": { "name": "login" } });
        parse(json!({
            "metadata": { "name": "old", "namespace": "shop", "generation": generation },
            "spec": { "clusterRef": { "name": "events" }, "source": source },
            "status": { "observedGeneration": 1, "lagRecords": 5, "problems": ["earlier"] },
        }))
    }

    fn observed(phase: Phase, progress: Option<Progress>) -> ObservedMirror {
        let stored = Mirror { phase: phase.into(), ..Mirror::default() };
        ObservedMirror { stored, progress, credentials_fault: None }
    }

    #[test]
    fn only_an_edit_wakes_the_cluster_for_the_credentials() {
        let wakes_cluster = |generation| {
            plan(&mirror(generation), Ok(observed_cluster(cluster(json!({})))))
                .unwrap()
                .wakes_cluster
        };
        assert_eq!([wakes_cluster(1), wakes_cluster(2)], [false, true]);
    }

    #[test]
    fn a_lag_that_cannot_be_refreshed_is_dropped_unless_the_mirror_is_paused() {
        for (mirror, reason, lag) in
            [(mirror(1), "AwaitingCluster", None), (paused(mirror(1)), "Paused", Some(5))]
        {
            let condition =
                plan(&mirror, Err(Condition::waiting("AwaitingCluster", ""))).err().unwrap();
            let Report { status, condition } = report(&mirror, Err(condition));
            assert_eq!((condition.reason, status.lag_records), (reason, lag));
        }
    }

    #[test]
    fn an_unusable_secret_stalls_the_mirror_and_its_progress_is_still_reported() {
        let progress = Progress { lag_records: Some(7), ..Progress::default() };
        let credentials_fault = Some(Condition::stalled("InvalidSecret", ""));
        let observed =
            ObservedMirror { credentials_fault, ..observed(Phase::default(), Some(progress)) };
        let Report { status, condition } = report(&mirror(1), Ok(observed));
        assert_eq!((condition.reason, status.lag_records), ("InvalidSecret", Some(7)));
    }

    #[test]
    fn a_stalled_promotion_has_its_own_reason_unless_a_lasting_problem_causes_it() {
        for (kind, reason) in [(Kind::Passing, "PromotionStalled"), (Kind::Lasting, "CannotCopy")] {
            let problems = vec![Problem::stalled_promotion(60, "Wait."), kind.with_message("why")];
            let progress = Progress { problems, ..Progress::default() };
            let Report { status, condition } =
                report(&mirror(1), Ok(observed(Phase::Promoting, Some(progress))));
            assert_eq!((condition.state, condition.reason), (State::Stalled, reason));
            assert_eq!((status.state.as_deref(), status.problems.len()), (Some("Promoting"), 2));
        }
    }

    #[test]
    fn only_a_lasting_problem_stalls_and_a_remark_is_a_warning() {
        let report_of = |observed| report(&mirror(1), Ok(observed));
        assert_eq!(report_of(observed(Phase::default(), None)).condition.state, State::Reconciling);
        for (kind, state) in [
            (Kind::Remark, State::Ready),
            (Kind::Passing, State::Reconciling),
            (Kind::Lasting, State::Stalled),
        ] {
            let problems = vec![kind.with_message("why")];
            let progress = Progress { lag_records: Some(7), problems, ..Progress::default() };
            let Report { status, condition } =
                report_of(observed(Phase::default(), Some(progress)));
            assert_eq!(condition.state, state);
            let counts = (status.progress.warnings.len(), status.problems.len());
            assert_eq!(counts, if kind == Kind::Remark { (1, 0) } else { (0, 1) });
        }
        let mut promoted = observed(Phase::Promoted, None);
        promoted.stored.shortfalls.push("left".to_owned());
        let Report { status, condition } = report_of(promoted);
        assert_eq!(condition.state, State::Ready);
        assert_eq!((status.problems.len(), &*status.progress.warnings[0]), (0, "left"));
    }
}
