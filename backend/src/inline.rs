//! The back end that runs a job in its submitter's thread, for debuggers.

use std::time::Duration;

use sendoff_options::BackendColumn;
use sendoff_store::{Result, Stat, error, process::host};

use crate::{
    Backend, Control, Launch, Phase, Queued, Receipt, Report, SchedulerId, Settings, Submitted,
    slurm,
};

/// Its "scheduler id" is the submitter's pid. Accepting a job runs nothing: the submitter does that afterwards.
pub(crate) struct Inline;

impl Backend for Inline {
    fn column(&self) -> BackendColumn {
        BackendColumn::Inline
    }

    fn accept_values(&self, settings: &Settings) -> Result<()> {
        let why = "the inline executor has one thread, so one rank; use the local one for more";
        if settings.ranks() == 1 { Ok(()) } else { Err(error::invalid(why)) }
    }

    fn max_slots(&self) -> Result<u64> {
        Ok(u64::MAX)
    }

    fn render(&self, _: &Launch) -> Result<String> {
        Ok("# This job runs inline, in the thread that submits it.\n".into())
    }

    fn check(&self, _: &Launch) -> Result<String> {
        Ok("the job would run at once, in this thread".into())
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        let id =
            SchedulerId { id: std::process::id().to_string(), cluster: Some(host().to_owned()) };
        Ok(Submitted::Accepted(launch.receipt(id)))
    }

    fn find(&self, _: &Launch) -> Result<Option<Receipt>> {
        Ok(None)
    }

    fn query(&self, jobs: &[Queued], _: bool) -> Result<Vec<Report>> {
        let report = |job: &Queued| {
            let pid = job.id.id.split('_').next().and_then(|pid| pid.parse().ok());
            match (job.id.cluster.as_deref() == Some(host()), pid.and_then(Stat::of)) {
                (false, _) => Report::Unseen,
                (true, None) => Report::Gone,
                (true, Some(_)) => Report::Known(slurm::words::status(Phase::Active, None, None)),
            }
        };
        Ok(jobs.iter().map(report).collect())
    }

    fn element_id(&self, array: &SchedulerId, slot: u64) -> Option<SchedulerId> {
        Some(SchedulerId { id: format!("{array}_{slot}"), ..array.clone() })
    }

    fn pace(&self) -> Duration {
        Duration::from_millis(250)
    }

    fn control(&self, _: &[Queued], control: &Control) -> Result<()> {
        let why = "an inline job has no scheduler to control it; use the local executor";
        if matches!(control, Control::Cancel) { Ok(()) } else { Err(error::invalid(why)) }
    }
}
