//! Cancelling, holding, requeueing, signalling and updating jobs.

use sendoff_options::BackendColumn;
use sendoff_store::{Result, bail};

use super::{
    client::{IDS_PER_CALL, Instance},
    eventlog::{REQUEUE, REQUEUE_HELD},
    id::FluxId,
    listing::FluxRow,
    query, request,
};
use crate::{Control, Phase, Queued, Settings, scope, validate_values};

pub(super) fn apply(jobs: &[Queued], control: &Control) -> Result<()> {
    let changes = match control {
        Control::Update(settings) => changes(settings)?,
        Control::Unblock => bail!(Refused, "Flux cannot take a dependency from a queued job"),
        _ => Vec::new(),
    };
    let (mut any_waits, mut any_runs) = (false, false);
    for ((owner, _), (_, own)) in scope::split(jobs) {
        let instance = Instance::of(&own[0].id);
        if instance.has_ended() {
            continue;
        }
        let own = own.iter().filter_map(|job| Some((FluxId::parse(&job.id.id)?, &job.script)));
        let ids: Vec<FluxId> = own.clone().map(|(id, _)| id).collect();
        let rows = query::rows_of(&instance, owner, &ids)?;
        let select = |wanted: &dyn Fn(&FluxRow, Phase) -> bool| -> Vec<String> {
            let chosen = own.clone().filter(|(id, script)| {
                rows.get(id)
                    .is_some_and(|row| row.is_beside(script) && wanted(row, row.status().phase))
            });
            chosen.map(|(id, _)| id.to_string()).collect()
        };
        let running = select(&|row, _| row.is_running());
        let waiting = select(&|_, phase| matches!(phase, Phase::Pending | Phase::Held));
        any_waits |= !waiting.is_empty();
        any_runs |= !running.is_empty();

        let call = |words: Vec<&str>, action: &str| {
            let output = instance.run(words)?;
            match output.succeeded() || only_ended(&output.stderr) {
                true => Ok(()),
                false => Err(instance.failure(&output, action)),
            }
        };
        let call_on_all = |verb: &str, option: String, ids: &[String], action: &str| {
            ids.chunks(IDS_PER_CALL).try_for_each(|ids| {
                let ids = ids.iter().map(String::as_str);
                call(["job", verb, &option].into_iter().chain(ids).collect(), action)
            })
        };
        let set_hold = |hold: bool| {
            let (from, urgency, action) = match hold {
                true => (Phase::Pending, "hold", "hold the job"),
                false => (Phase::Held, "default", "release the job"),
            };
            let ids = select(&|_, phase| phase == from);
            ids.iter().try_for_each(|id| call(vec!["job", "urgency", id, urgency], action))
        };

        match control {
            Control::Cancel => {
                // Those that wait go first, or they would start in the place of the others.
                let ids = [waiting, select(&|_, phase| phase == Phase::Active)].concat();
                call_on_all("raise", "--type=cancel".into(), &ids, "cancel the job")?;
            }
            Control::Unblock => {}
            Control::Hold => set_hold(true)?,
            Control::Release => set_hold(false)?,
            Control::Requeue { hold } => {
                let kind = if *hold { REQUEUE_HELD } else { REQUEUE };
                call_on_all("raise", format!("--type={kind}"), &running, "requeue the job")?;
                hold.then(|| set_hold(true)).transpose()?;
            }
            Control::Signal(signal) => {
                call_on_all("kill", format!("--signal={signal}"), &running, "signal the job")?;
            }
            Control::Update(settings) => {
                for id in waiting.iter().filter(|_| !changes.is_empty()) {
                    let changes = changes.iter().map(String::as_str);
                    call(["update", id].into_iter().chain(changes).collect(), "update the job")?;
                }
                settings.hold.map(set_hold).transpose()?;
            }
        }
    }
    scope::refuse_unsuited("Flux", jobs, control, any_waits, any_runs)
}

/// Whether every complaint is of a job that ended since the listing.
fn only_ended(stderr: &str) -> bool {
    let signs = ["job is inactive", "unknown job id", "job is not running"];
    !stderr.is_empty() && stderr.lines().all(|line| signs.iter().any(|sign| line.ends_with(sign)))
}

/// The arguments of `flux update`, which takes all or none.
fn changes(settings: &Settings) -> Result<Vec<String>> {
    validate_values(settings)?;
    scope::refuse_fixed(BackendColumn::Flux, settings)?;
    let duration = settings.timeout.map(|limit| format!("duration={}", request::time(limit)));
    let queue = settings.partition.as_ref().map(|name| format!("queue={}", request::json(name)));
    Ok(duration.into_iter().chain(queue).collect())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::Options;

    #[test]
    fn an_update_names_what_cannot_change() {
        let options = Options::new().partition("debug").timeout(Duration::from_secs(90));
        assert_eq!(changes(&options.clone().into()).unwrap(), ["duration=90s", "queue=\"debug\""]);
        let refusal = changes(&options.name("x").cpus(2).into()).unwrap_err();
        assert!(refusal.to_string().starts_with("name, cpus cannot change"), "{refusal}");
    }

    #[test]
    fn a_job_that_has_ended_is_no_failure() {
        let ended =
            "flux-job: raise 12345: unknown job id\nflux-job: raise fB7Kcy6f: job is inactive\n";
        assert!(only_ended(ended));
        assert!(!only_ended(&format!("{ended}flux-job: flux_open: No such file or directory\n")));
    }
}
