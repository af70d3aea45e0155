//! PBS from outside a job.

use std::{sync::OnceLock, time::Duration};

use nix::unistd::getuid;
use sendoff_store::{Result, err};

use super::{
    cancel::cancel,
    client::{Attributes, CLIENT, attribute, objects, server},
    examine, listing, request,
};
use crate::{
    Control, Finding, Launch, Settings,
    qsub::{Client, Dialect, Listing, Scheduler, ShellParts},
};

const DEFAULT_MAX_SLOTS: u64 = 10_000;

#[derive(Default)]
pub(crate) struct Pbs;

impl Scheduler for Pbs {
    const CLIENT: Client = CLIENT;
    const DIALECT: Dialect = Dialect::Pbs;
    const RUNS_SCRIPTS_BELOW_A_SHELL: bool = true;
    const RESERVED: &[&str] =
        &["-N", "-S", "-C", "-o", "-e", "-j", "-k", "-J", "-V", "-v", "-I", "-X", "-z", "--"];

    fn request(settings: &Settings) -> Result<Vec<String>> {
        request::arguments(settings)
    }

    fn array(count: u64, max_running: Option<u32>) -> Vec<String> {
        let throttle = max_running.map(|most| format!("%{most}")).unwrap_or_default();
        vec!["-J".into(), format!("0-{}{throttle}", count - 1)]
    }

    /// PBS never runs a job that depends on one which it has forgotten, or which is deleted while it waits.
    fn dependency(mut after: Vec<String>, own: Option<&str>) -> Result<Vec<String>> {
        let shown = listing::show(&after)?;
        let jobs = objects(&shown);
        after.retain(|id| {
            jobs.iter().find(|(listed, _)| listed == id).is_some_and(|(_, job)| {
                match own == Some(id) {
                    true => job.get("job_state").is_some_and(|state| ["R", "S"].contains(state)),
                    false => !listing::is_over(job),
                }
            })
        });
        Ok(if after.is_empty() {
            after
        } else {
            vec!["-W".into(), format!("depend=afterany:{}", after.join(":"))]
        })
    }

    fn has_dropped(id: &str) -> Result<bool> {
        let shown = listing::show(&[id])?;
        let is_unused = |job: &Attributes| listing::is_over(job) && !job.contains_key("stime");
        Ok(objects(&shown).first().is_none_or(|(_, job)| is_unused(job)))
    }

    fn shell(_: &Launch) -> ShellParts {
        ShellParts {
            id: "$PBS_JOBID",
            slot: "${PBS_ARRAY_INDEX-0}",
            hosts: r#"awk '!seen[$0]++' "$PBS_NODEFILE""#.into(),
            on_host: r#"pbs_tmrsh "$sendoff_host" /bin/bash "$@""#,
            kill_signal: "TERM",
            suspension_signal: None,
            ignored: Vec::new(),
        }
    }

    /// A site's hooks may print lines of their own.
    fn id_in(printed: &str) -> Option<String> {
        let is_an_id = |line: &&str| {
            line.starts_with(|c: char| c.is_ascii_digit()) && !line.contains([' ', '/'])
        };
        printed.lines().map(str::trim).rfind(is_an_id).map(String::from)
    }

    fn element_id(array: &str, slot: u64) -> String {
        array.replacen("[]", &format!("[{slot}]"), 1)
    }

    fn array_of(id: &str) -> Option<String> {
        listing::array_of(id)
    }

    fn max_slots() -> Result<u64> {
        static MOST: OnceLock<u64> = OnceLock::new();
        if let Some(most) = MOST.get() {
            return Ok(*most);
        }
        let most = attribute(&server()?, "max_array_size").and_then(|most| most.parse().ok());
        Ok(*MOST.get_or_init(|| most.unwrap_or(DEFAULT_MAX_SLOTS)))
    }

    /// PBS has no dry run, so only the queue and its time limit are checked.
    fn check(_: &[String], settings: &Settings) -> Result<String> {
        let limits = examine::queue(&server()?, settings)?.0;
        match limits.advice {
            Some(advice) => {
                Err(err!(Refused, "PBS would refuse the job: {}; {advice}", limits.found))
            }
            None => Ok(format!("PBS has no dry run; {}", limits.found)),
        }
    }

    fn list(owner: u32, ids: &[&str]) -> Result<Listing> {
        let live = CLIENT.call("qselect", &["-u", &CLIENT.user(owner)?], "list its jobs")?;
        listing::list(&Vec::from_iter(live.split_whitespace().chain(ids.iter().copied())))
    }

    fn shows_failed_starts() -> bool {
        listing::has_history()
    }

    fn named(name: &str) -> Result<Vec<String>> {
        let ids = CLIENT.call(
            "qselect",
            &["-u", &CLIENT.user(getuid().as_raw())?, "-N", name],
            "list its jobs",
        )?;
        Ok(ids.split_whitespace().map(String::from).collect())
    }

    fn can_control(control: &Control, is_one_element: bool) -> bool {
        !is_one_element || !matches!(control, Control::Hold | Control::Release | Control::Update(_))
    }

    fn control(ids: &[String], control: &Control) -> Result<()> {
        match control {
            Control::Hold => CLIENT.call_on("qhold", &[], ids, "hold the job"),
            Control::Release => CLIENT.call_on("qrls", &[], ids, "release the job"),
            Control::Signal(signal) => {
                CLIENT.call_on("qsig", &["-s", &signal.to_string()], ids, "signal the job")
            }
            _ => return cancel(ids, &Self::named(listing::PLACEHOLDER)?),
        }
        .map(drop)
    }

    fn set_limit(ids: &[String], limit: Duration) -> Result<()> {
        let limit = request::limit(limit)
            .ok_or_else(|| err!("PBS cannot take a job's timeout away; give a number"))?;
        CLIENT.call_on("qalter", &["-l", &limit], ids, "update the job").map(drop)
    }

    fn examine(settings: &Settings) -> Result<Vec<Finding>> {
        examine::examine(settings)
    }
}
