//! Flux as a back end.

use std::{path::Path, sync::Mutex, time::Duration};

use sendoff_options::BackendColumn;
use sendoff_store::{Result, lock};

use super::{
    client::Instance,
    control, examine,
    query::{FluxCache, PACE},
    render, request, submit,
};
use crate::{
    Backend, Control, Finding, Launch, Queued, Receipt, Report, Settings, Submitted, command,
};

/// Where a system instance keeps its socket. The folder stays while the instance is down.
const SYSTEM_RUNDIR: &str = "/run/flux";

/// Drives any number of Flux instances. A process should share one, so that its pace holds.
#[derive(Default)]
pub struct Flux {
    cache: Mutex<FluxCache>,
}

impl Flux {
    /// Whether this process is in an instance, working or not. Other programs are called `flux` too.
    pub fn encloses_us() -> bool {
        Instance::enclosing().0.is_some()
            || Path::new(SYSTEM_RUNDIR).is_dir() && command::find("flux").is_some()
    }
}

impl Backend for Flux {
    fn require(&self, settings: &Settings) -> Result<()> {
        Instance::chosen(settings).address().map(drop)
    }

    fn column(&self) -> BackendColumn {
        BackendColumn::Flux
    }

    fn accept_values(&self, settings: &Settings) -> Result<()> {
        request::options(settings).map(drop)
    }

    fn max_slots(&self) -> Result<u64> {
        Ok(submit::MAX_SLOTS)
    }

    fn throttles_whole_maps(&self) -> bool {
        true
    }

    fn render(&self, launch: &Launch) -> Result<String> {
        render::script(launch)
    }

    fn check(&self, launch: &Launch) -> Result<String> {
        submit::check(launch)
    }

    fn submit(&self, launch: &Launch) -> Result<Submitted> {
        submit::submit(launch)
    }

    fn find(&self, launch: &Launch) -> Result<Option<Receipt>> {
        submit::find(launch)
    }

    fn query(&self, jobs: &[Queued], fresh: bool) -> Result<Vec<Report>> {
        lock(&self.cache).query(jobs, fresh)
    }

    fn pace(&self) -> Duration {
        PACE
    }

    fn control(&self, jobs: &[Queued], control: &Control) -> Result<()> {
        let outcome = control::apply(jobs, control);
        lock(&self.cache).drop_listings();
        outcome
    }

    fn examine(&self, settings: &Settings) -> Result<Vec<Finding>> {
        examine::examine(settings)
    }
}
