//! Submitting a launch, asking whether it would be taken, and finding one whose receipt was lost.

use std::{collections::BTreeMap, env, fs, path::Path, process::Command, time::Duration};

use jiff::Timestamp;
use nix::unistd::geteuid;
use sendoff_options::BackendColumn;
use sendoff_store::{IoContext, Result, err};
use serde_json::Value;

use super::{
    client::{self, DEADLINE, Instance, PROGRAM_VARIABLE, URI_VARIABLE},
    id::FluxId,
    query, render, request,
};
use crate::{Launch, Receipt, SchedulerId, Submitted, command, script};

/// `flux` holds a file open for each job of one call, and a process may often have only 1,024.
pub(super) const MAX_SLOTS: u64 = 500;
/// Of hundreds of jobs, each is validated and written to disk before `flux` returns.
const SUBMIT_DEADLINE: Duration = Duration::from_secs(300);
/// Dependencies in one call. They only wake a job, which queues again if its parents still run.
const MAX_DEPENDENCIES: u64 = 4_000;
/// How often a job wakes to look at a parent that is in another instance.
const FOREIGN_PARENT_MS: i64 = 30_000;

/// An instance, and its address.
struct SubmitTarget(Instance, String);

impl SubmitTarget {
    /// The instance of the job that `launch` follows; else the one that its environment names,
    /// while that lasts; else this process's.
    fn of(launch: &Launch) -> Result<Self> {
        if let Some(job @ SchedulerId { cluster: Some(address), .. }) = &launch.follows {
            return Ok(Self(Instance::of(job), address.clone()));
        }
        let named = launch.env.iter().find(|(name, uri)| name == URI_VARIABLE && !uri.is_empty());
        let named = named.map(|(_, uri)| Instance(Some(uri.to_string_lossy().into_owned())));
        let instance = named.filter(|named| !named.has_ended()).unwrap_or_else(Instance::enclosing);
        instance.address().map(|address| Self(instance, address))
    }

    fn flux(&self, launch: &Launch, more: &[String]) -> Result<Command> {
        let mut flux = client::program()?;
        let program = flux.get_program().to_owned();
        flux.args(render::arguments(launch, more)?).env_clear().envs(render::environment(launch));
        self.0.aim(flux.env(PROGRAM_VARIABLE, program));
        // A listing shows the directory, which tells our jobs from all others.
        let beside = launch.script.parent().filter(|dir| dir.is_dir());
        flux.current_dir(beside.unwrap_or(Path::new("/")));
        Ok(flux)
    }

    fn receipt(&self, ids: impl IntoIterator<Item = FluxId>) -> Receipt {
        let name = |id: FluxId| SchedulerId { id: id.to_string(), cluster: Some(self.1.clone()) };
        Receipt::Jobs(ids.into_iter().map(name).collect())
    }

    /// Flux refuses a dependency on a job that it does not know.
    fn dependencies(&self, launch: &Launch) -> Result<Vec<String>> {
        // A job that queues its own successor has only seconds left, and is certainly known.
        if let [own] = &launch.after[..]
            && launch.follows.as_ref().is_some_and(|job| job.id == own.id)
        {
            return Ok(vec![format!("--dependency=afterany:{own}")]);
        }
        let mut parents: Vec<(FluxId, &SchedulerId)> =
            launch.after.iter().filter_map(|job| Some((FluxId::parse(&job.id)?, job))).collect();
        parents.sort_by_key(|(id, _)| std::cmp::Reverse(*id));
        parents.dedup_by_key(|(id, _)| *id);
        parents.truncate((MAX_DEPENDENCIES / launch.slots.unwrap_or(1).max(1)).max(1) as usize);
        let known =
            query::look_up(&self.0, &parents.iter().map(|(id, _)| *id).collect::<Vec<_>>())?;
        let (here, elsewhere): (Vec<_>, Vec<_>) =
            parents.into_iter().partition(|(id, _)| known.contains_key(id));
        let is_foreign = elsewhere.iter().any(|(_, job)| job.cluster.as_ref() != Some(&self.1));
        let later = is_foreign
            .then(|| request::not_before(Timestamp::now().as_millisecond() + FOREIGN_PARENT_MS));
        let all = here.iter().map(|(id, _)| format!("afterany:{id}")).chain(later);
        Ok(all.map(|dependency| format!("--dependency={dependency}")).collect())
    }
}

pub(super) fn submit(launch: &Launch) -> Result<Submitted> {
    let target = SubmitTarget::of(launch)?;
    let mut more = target.dependencies(launch)?;
    // Ids come in any order, so each goes to a file that is named after its slot.
    let replies = launch.slots.map(|_| tempfile::tempdir()).transpose();
    let replies = replies.doing("make a folder in", &env::temp_dir())?;
    let slot = render::slot_template(launch);
    more.extend(replies.iter().map(|dir| format!("--log={}/{slot}", dir.path().display())));
    let mut output = command::run(&mut target.flux(launch, &more)?, SUBMIT_DEADLINE)?;
    let replies: Vec<String> = match (&replies, launch.slots) {
        (Some(dir), Some(slots)) => (0..slots)
            .map(|slot| fs::read_to_string(dir.path().join(slot.to_string())).unwrap_or_default())
            .collect(),
        _ => vec![std::mem::take(&mut output.stdout)],
    };

    let (ids, complaint) = read_replies(&replies);
    if !ids.is_empty() {
        // A job past the first gap will be submitted again, and only one of the two runs the task.
        output.stderr.lines().for_each(|line| sendoff_store::info!("{line}"));
        return Ok(Submitted::Accepted(target.receipt(ids)));
    }
    output.stderr += complaint;
    if output.succeeded() {
        return Err(output.lacks_job_id("flux"));
    }
    // These are flux-accounting's words.
    if output.stderr.contains("max active jobs") {
        return Ok(Submitted::QueueFull(output.words()));
    }
    Err(target.0.failure(&output, "take the job"))
}

/// The ids of the slots up to the first that has none, and what that one has instead.
fn read_replies(replies: &[String]) -> (Vec<FluxId>, &str) {
    let id = |reply: &String| FluxId::parse(reply.lines().next_back()?.trim());
    let ids: Vec<FluxId> = replies.iter().map_while(id).collect();
    let complaint = replies.get(ids.len()).map_or("", |reply| reply.trim_start_matches("cc=0: "));
    (ids, complaint)
}

/// Takes the jobspec through the steps by which the instance itself completes and validates one.
pub(super) fn check(launch: &Launch) -> Result<String> {
    let target = SubmitTarget::of(launch)?;
    let mut plain = Launch { slots: None, ..launch.clone() };
    plain.settings.max_running = None;
    let answer =
        |flux: &mut Command| target.0.answer(command::run(flux, DEADLINE)?, "take the job");
    let through = |words: &[&str], jobspec: String| {
        let input = command::input(&format!("{}\n", jobspec.trim()))?;
        verdict(&answer(target.0.flux()?.args(words).stdin(input))?)
    };
    let jobspec = answer(&mut target.flux(&plain, &["--dry-run".into()])?)?;
    let jobspec = through(&["job-frobnicator", "--jobspec-only"], jobspec)?;
    let validator = ["job-validator", "--jobspec-only", "--plugins=jobspec,feasibility"];
    through(&validator, jobspec.to_string())?;

    let mut words = format!("The Flux instance at {} has the resources for the job", target.1);
    if let Some(queue) = jobspec["attributes"]["system"]["queue"].as_str() {
        words += &format!(" in the queue {}", script::quote(queue));
    }
    match BackendColumn::Flux.ignored(&launch.settings)?.join(", ") {
        ignored if ignored.is_empty() => Ok(words),
        ignored => Ok(format!("{words}, and would ignore: {ignored}")),
    }
}

/// The jobspec in the answer of one of those steps, if it gave one.
fn verdict(answer: &str) -> Result<Value> {
    let mut reply: Value = serde_json::from_str(answer).unwrap_or_default();
    match reply["errnum"].as_i64() {
        Some(0) => Ok(reply["data"].take()),
        Some(_) => Err(client::refusal("take the job", reply["errstr"].as_str().unwrap_or(answer))),
        None => Err(err!(Unreachable, "cannot read Flux's verdict on the job")),
    }
}

pub(super) fn find(launch: &Launch) -> Result<Option<Receipt>> {
    let (target, slots) = (SubmitTarget::of(launch)?, launch.slots.unwrap_or(1));
    let most = launch.settings.jobs_allowed().min(1 << 20) as usize;
    let rows = query::list(&target.0, geteuid().as_raw(), most)?;
    let mut ids: Vec<FluxId> =
        rows.iter().filter(|(_, row)| row.is_beside(&launch.script)).map(|(id, _)| *id).collect();
    ids.sort();
    // A batch is queued part by part, so the jobs of the one in doubt are its newest.
    let mut found = BTreeMap::new();
    for id in ids.into_iter().rev() {
        let jobspec = target.0.call(["job", "info", &id.to_string(), "jobspec"], "show a job")?;
        let Some(slot) = slot_in(&jobspec, &render::script_name(launch)) else { break };
        found.insert(slot, id);
    }
    let ids: Vec<FluxId> = (0..slots).map_while(|slot| found.get(&slot).copied()).collect();
    Ok((!ids.is_empty()).then(|| target.receipt(ids)))
}

/// The slot of the job, if it runs the script of that name.
fn slot_in(jobspec: &str, script: &str) -> Option<u64> {
    let jobspec: Value = serde_json::from_str(jobspec).ok()?;
    match jobspec["tasks"][0]["command"].as_array()?.as_slice() {
        [.., name, slot] if name == script => slot.as_str()?.parse().ok(),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receipt_ends_at_the_first_refusal() {
        let refused = "cc=0: [Errno 1] Invalid queue 'nosuch' specified\n";
        let replies =
            ["ƒ2MGZ5ts\n", "a site's banner\nfAhjEPzP\n", refused, "f3\n"].map(String::from);
        assert_eq!(read_replies(&replies).0, [FluxId(51_371_835_392), FluxId(369_350_410_240)]);
        assert_eq!(read_replies(&replies[2..]), (vec![], &refused[6..]));
    }

    #[test]
    fn a_job_is_known_by_its_command() {
        let jobspec = include_str!("recorded/jobspec.json");
        assert_eq!([slot_in(jobspec, "job.0-9.sh"), slot_in(jobspec, "job.sh")], [Some(7), None]);
    }

    #[test]
    fn verdicts_are_read() {
        let verdicts: Vec<_> =
            include_str!("recorded/verdicts.jsonl").lines().map(verdict).collect();
        let [Ok(completed), Err(queue), Ok(_), Err(size)] = &verdicts[..] else {
            panic!("{verdicts:?}")
        };
        assert_eq!(completed["attributes"]["system"]["queue"], "batch");
        assert!(queue.to_string().contains("Invalid queue"), "{queue}");
        assert_eq!(size.kind(), sendoff_store::ErrorKind::Refused);
        assert_eq!(verdict("").unwrap_err().kind(), sendoff_store::ErrorKind::Unreachable);
    }

    #[test]
    fn fuzz_the_answers_to_a_submission() {
        let samples = include_str!("recorded/verdicts.jsonl").lines();
        let more = [include_str!("recorded/jobspec.json"), "a banner\nƒ2MGZ5ts\n", "51371835392\n"];
        sendoff_testing::fuzz(&samples.chain(more).collect::<Vec<_>>(), 0, |text| {
            assert!(verdict(text).is_err() || text.contains("errnum"));
            assert!(slot_in(text, "job.0-9.sh").is_none() || text.contains("tasks"));
            for id in read_replies(&[text.to_owned()]).0 {
                assert_eq!(FluxId::parse(&id.to_string()), Some(id));
            }
        });
    }
}
