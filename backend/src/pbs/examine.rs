//! The facts about a PBS site that `doctor` reports.

use std::collections::BTreeSet;

use sendoff_store::Result;

use super::client::{CLIENT, KILL_DELAY, attribute, objects, server};
use crate::{
    Finding, Settings, Span, finding,
    qsub::{duration, queue_findings},
};

pub(super) fn examine(settings: &Settings) -> Result<Vec<Finding>> {
    let server = server()?;
    let get = |name| attribute(&server, name).unwrap_or_default();
    let mut findings = vec![finding::ok(
        "scheduler",
        format!("PBS {} on {}", get("pbs_version"), get("server_host")),
    )];
    if get("acl_host_enable") == "True" && get("acl_host_moms_enable") != "True" {
        findings.push(finding::warning(
            "scheduler",
            "only listed hosts may submit, and the nodes may not be among them",
            "an interrupted job then goes on only while something waits for it, such as `sendoff watch`",
        ));
    }
    findings.push(match get("job_history_enable") {
        "True" => finding::ok("accounting", "PBS keeps a history of ended jobs"),
        _ => finding::warning(
            "accounting",
            "PBS keeps no history of ended jobs",
            "a job that is killed, or deleted with qdel while it waits, then counts as lost; use `sendoff cancel`",
        ),
    });
    let (limits, preemption) = queue(&server, settings)?;
    Ok(findings.into_iter().chain([limits]).chain(preemption).chain(gpus(settings)).collect())
}

/// The limits of the job's queue, and the time to save there.
pub(super) fn queue(server: &str, settings: &Settings) -> Result<(Finding, Option<Finding>)> {
    let shown = CLIENT.call("qstat", &["-Qfw"], "show its queues")?;
    let (queues, name) =
        (objects(&shown), settings.partition.as_deref().or(attribute(server, "default_queue")));
    let name = name.and_then(|name| name.split('@').next());
    let Some((name, queue)) = queues.iter().find(|(listed, _)| Some(*listed) == name) else {
        let known = Vec::from_iter(queues.iter().map(|(name, _)| *name)).join(", ");
        let found = name
            .map_or("there is no default queue".into(), |name| format!("there is no queue {name}"));
        return Ok((
            finding::problem("limits", found, format!("set partition to one of {known}")),
            None,
        ));
    };
    let limit = queue.get("resources_max.walltime").and_then(|it| duration(it)).map(Span);
    let delay = queue.get("kill_delay").and_then(|it| duration(it)).unwrap_or(KILL_DELAY);
    let [limits, preemption] =
        queue_findings(name, limit, ("requeued or deleted", Span(delay)), settings);
    Ok((limits, Some(preemption)))
}

fn gpus(settings: &Settings) -> Option<Finding> {
    let nodes = CLIENT.call("pbsnodes", &["-av"], "show its nodes").ok()?;
    let counted = nodes
        .lines()
        .filter_map(|line| line.trim().strip_prefix("resources_available.")?.split_once(" = "));
    let names = BTreeSet::from_iter(
        counted
            .filter(|(name, count)| name.contains("gpu") && count.parse::<u64>().is_ok())
            .map(|it| it.0),
    );
    let (own, first) = (settings.gpu_resource.as_deref().unwrap_or("ngpus"), names.first()?);
    Some(match names.contains(own) {
        true => finding::ok("names", format!("gpu_resource is {own}")),
        false => finding::warning(
            "names",
            format!("no node has the resource {own}"),
            format!("put gpu_resource = {first:?} into your profile"),
        ),
    })
}
