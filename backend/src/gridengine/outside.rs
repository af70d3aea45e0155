//! Grid Engine from outside a job.

use std::time::Duration;

use nix::unistd::getuid;
use sendoff_store::Result;

use super::{
    client::{CLIENT, configuration, requested, value},
    examine, listing, request,
};
use crate::{
    Control, Finding, Launch, Settings, Signal,
    qsub::{Client, Dialect, Listing, Scheduler, ShellParts, resources},
};

const DEFAULT_MAX_SLOTS: u64 = 75_000;

#[derive(Default)]
pub(crate) struct GridEngine;

/// A limit such as `h_vmem` is multiplied by the slots too, though it is no consumable.
fn is_per_slot(resource: &str) -> bool {
    let table = configuration(&["-sc"]).unwrap_or_default();
    let rows = table.lines().map(|line| Vec::from_iter(line.split_whitespace()));
    let own = rows.filter(|row| row.len() > 5).find(|row| row[..2].contains(&resource));
    own.is_none_or(|row| row[5] == "YES" || row[5] == "NO" && row[0].starts_with("h_"))
}

impl Scheduler for GridEngine {
    const CLIENT: Client = CLIENT;
    const DIALECT: Dialect = Dialect::GridEngine;
    const RUNS_SCRIPTS_BELOW_A_SHELL: bool = false;
    const RESERVED: &[&str] = &[
        "-N", "-S", "-C", "-o", "-e", "-i", "-j", "-t", "-tc", "-V", "-v", "-b", "-cwd", "-wd",
        "-sync", "-clear", "-verify", "-@",
    ];

    fn request(settings: &Settings) -> Result<Vec<String>> {
        request::arguments(settings, &is_per_slot)
    }

    fn array(count: u64, max_running: Option<u32>) -> Vec<String> {
        let throttle = max_running.into_iter().flat_map(|most| ["-tc".into(), most.to_string()]);
        ["-t".into(), format!("1-{count}")].into_iter().chain(throttle).collect()
    }

    /// An id that it does not know counts as ended.
    fn dependency(after: Vec<String>, _: Option<&str>) -> Result<Vec<String>> {
        Ok(vec!["-hold_jid".into(), after.join(",")])
    }

    fn shell(launch: &Launch) -> ShellParts {
        let settings = &launch.settings;
        let slots =
            u64::from(settings.tasks_per_node.unwrap_or(1)) * u64::from(settings.cpus.unwrap_or(1));
        // A shell cannot trap what it began by ignoring.
        let extra = settings.qsub_args.as_deref().unwrap_or_default();
        let is_wanted = |signal: Signal| {
            signal == settings.signal_to_stop()
                || extra.iter().any(|word| word == "-notify")
                || signal == Signal::USR1 && resources(extra).any(|name| name == "s_rt")
        };
        let warnings = [("USR1", Signal::USR1), ("USR2", Signal::USR2)].into_iter();
        ShellParts {
            id: "$JOB_ID.${SGE_TASK_ID-undefined} sendoff_id=${sendoff_id%.undefined}",
            slot: "$((${SGE_TASK_ID/undefined/1} - 1))",
            hosts: format!(
                r#"awk '!($1 in n) {{h[++c] = $1}} {{n[$1] += $2}} END {{for (i = 1; i <= c; i++) if (n[h[i]] >= {slots}) print h[i]}}' "$PE_HOSTFILE""#
            ),
            // qrsh would hand its arguments to a shell, unquoted.
            on_host: r#"qrsh -inherit "$sendoff_host" /bin/bash -s <<<"exec /bin/bash $(printf '%q ' "$@")""#,
            kill_signal: "USR2",
            suspension_signal: Some("USR1"),
            ignored: warnings.filter(|(_, it)| !is_wanted(*it)).map(|(name, _)| name).collect(),
        }
    }

    /// A site's scripts may print lines of their own.
    fn id_in(printed: &str) -> Option<String> {
        let ids = printed.lines().rev().filter_map(|line| line.trim().split('.').next());
        ids.into_iter().find(|id| id.parse::<u64>().is_ok()).map(String::from)
    }

    fn element_id(array: &str, slot: u64) -> String {
        format!("{array}.{}", slot + 1)
    }

    fn array_of(id: &str) -> Option<String> {
        id.split_once('.').map(|(array, _)| array.into())
    }

    fn max_slots() -> Result<u64> {
        let most = configuration(&["-sconf"])
            .ok()
            .and_then(|text| value(&text, "max_aj_tasks")?.parse().ok());
        Ok(most.filter(|most| *most > 0).unwrap_or(DEFAULT_MAX_SLOTS))
    }

    fn check(arguments: &[String], _: &Settings) -> Result<String> {
        let mut words = arguments.to_vec();
        for at in (1..words.len()).filter(|at| arguments[at - 1] == "-w") {
            words[at] = "v".into();
        }
        let output = CLIENT.run("qsub", &words, Some("true\n"))?;
        if output.succeeded() {
            Ok(output.words())
        } else {
            Err(CLIENT.failure(&output, "take the job"))
        }
    }

    fn list(owner: u32, _: &[&str]) -> Result<Listing> {
        listing::list(owner)
    }

    fn shows_failed_starts() -> bool {
        true
    }

    fn named(name: &str) -> Result<Vec<String>> {
        let rows =
            listing::list(getuid().as_raw())?.into_iter().filter(|(_, row)| row.name == name);
        Ok(rows.map(|(id, _)| Self::array_of(&id).unwrap_or(id)).collect())
    }

    fn can_control(control: &Control, is_one_element: bool) -> bool {
        !matches!((control, is_one_element), (Control::Signal(_), _) | (Control::Update(_), true))
    }

    fn control(ids: &[String], control: &Control) -> Result<()> {
        let (program, action) = match control {
            Control::Hold => ("qhold", "hold the job"),
            Control::Release => ("qrls", "release the job"),
            _ => ("qdel", "delete the job"),
        };
        CLIENT.call_on(program, &[], ids, action).map(drop)
    }

    /// `qalter` replaces the whole list of resources.
    fn set_limit(ids: &[String], limit: Duration) -> Result<()> {
        ids.iter().try_for_each(|id| {
            let others = requested(id)?
                .into_iter()
                .filter(|resource| !Self::DIALECT.is_time_limit(resource));
            let all = Vec::from_iter(others.chain([request::limit(limit)])).join(",");
            CLIENT.call("qalter", &["-w", "e", "-l", &all, id], "update the job").map(drop)
        })
    }

    fn examine(settings: &Settings) -> Result<Vec<Finding>> {
        examine::examine(settings)
    }
}
