//! The facts about a Grid Engine site that `doctor` reports.

use sendoff_store::Result;

use super::client::{CLIENT, allows_requeue, configuration, value};
use crate::{
    Finding, Settings, Span, finding,
    qsub::{duration, queue_findings},
};

pub(super) fn examine(settings: &Settings) -> Result<Vec<Finding>> {
    let version = CLIENT.run("qstat", &["-help"], None)?.stdout;
    let queues = configuration(&["-sql"])?;
    let queues = Vec::from_iter(queues.split_whitespace());
    let found = format!(
        "{}, with the queues {}",
        version.lines().next().unwrap_or("Grid Engine"),
        queues.join(", ")
    );
    let mut findings = vec![finding::ok("scheduler", found)];
    match settings.partition.as_deref().filter(|name| !name.contains(['@', '*', ','])) {
        Some(name) if queues.contains(&name) => {
            findings.extend(of_queue(name, &configuration(&["-sq", name])?, settings))
        }
        Some(name) => findings.push(finding::problem(
            "limits",
            format!("there is no queue {name}"),
            format!("set partition to one of {}", queues.join(", ")),
        )),
        None => {}
    }
    findings.extend(names(settings)?);
    findings.extend(settings.multi_node_environment.as_deref().and_then(spreading));
    let submitters = configuration(&["-ss"]).unwrap_or_default();
    let nodes = configuration(&["-sel"]).unwrap_or_default();
    let closed = nodes.lines().filter(|node| !submitters.lines().any(|host| host == *node));
    if let Some(first) = closed.clone().next() {
        findings.push(finding::warning(
            "scheduler",
            format!("{} of the nodes, such as {first}, may not submit jobs", closed.count()),
            "requeues work there, but a job that needs more memory or time, a hold or a later start goes on only while something waits for it",
        ));
    }
    if !allows_requeue()? {
        findings.push(finding::ok(
            "preemption",
            "exit code 99 does not requeue here, so an interrupted job goes on as a new one",
        ));
    }
    Ok(findings)
}

fn of_queue(name: &str, queue: &str, settings: &Settings) -> [Finding; 2] {
    let time = |field| duration(value(queue, field)?.split(',').next()?).map(Span);
    let grace = ("suspended or deleted", time("notify").unwrap_or_default());
    queue_findings(name, time("h_rt"), grace, settings)
}

/// A rule that is no number lets the scheduler choose how many hosts a job gets.
fn spreading(name: &str) -> Option<Finding> {
    let shown = configuration(&["-sp", name]).ok()?;
    let rule = value(&shown, "allocation_rule").filter(|rule| rule.starts_with('$'))?;
    Some(finding::warning(
        "names",
        format!(
            "{name} places slots by {rule}, so a job may not get the nodes that it asks for, and then fails"
        ),
        "if the site has one with a fixed number of slots on each host, make that multi_node_environment",
    ))
}

fn suggestion(option: &str, name: &str) -> String {
    format!("put {option} = {name:?} into your profile")
}

/// For each name that a site chooses, whether it is set to one that the site has.
fn names(settings: &Settings) -> Result<[Finding; 4]> {
    // The command fails if there is none.
    let environments = configuration(&["-spl"]).unwrap_or_default();
    let is_on_one_node = |name: &&str| {
        configuration(&["-sp", name])
            .is_ok_and(|it| value(&it, "allocation_rule") == Some("$pe_slots"))
    };
    let (one_node, several): (Vec<_>, Vec<_>) =
        environments.split_whitespace().partition(is_on_one_node);
    let table = configuration(&["-sc"])?;
    let rows = table
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| Vec::from_iter(line.split_whitespace()));
    let mut rows = Vec::from_iter(rows.filter(|row| row.len() > 5 && row[4] != "NO"));
    let resources = Vec::from_iter(rows.iter().flat_map(|row| [row[0], row[1]]));
    rows.sort_by_key(|row| row[5] == "NO");
    let select = |is_wanted: &dyn Fn(&[&str]) -> bool| {
        Vec::from_iter(rows.iter().filter(|row| is_wanted(row)).map(|row| row[0]))
    };
    let gpus = select(&|row| {
        row[5] != "NO" && ["gpu", "cuda"].iter().any(|word| row[0].to_lowercase().contains(word))
    });
    let memory = select(&|row| {
        row[2] == "MEMORY" && (row[5] != "NO" || ["mem_free", "h_vmem"].contains(&row[0]))
    });
    let all_environments = Vec::from_iter(environments.split_whitespace());
    let check = |option: &str, set: &Option<String>, known: &[&str], all: &[&str]| match (
        set,
        known.first(),
    ) {
        // A name may also be a pattern, such as `mpi*`.
        (Some(name), first) if !all.contains(&&**name) && !name.contains(['*', '?', '[']) => {
            finding::problem(
                "names",
                format!("{option} is {name}, which the site does not have"),
                first.map_or(format!("leave {option} unset"), |first| suggestion(option, first)),
            )
        }
        (Some(name), _) => finding::ok("names", format!("{option} is {name}")),
        (None, None) => finding::ok("names", format!("the site seems to have no {option}")),
        (None, Some(first)) => finding::warning(
            "names",
            format!("{option} is not set, and the site has {}", known.join(", ")),
            suggestion(option, first),
        ),
    };
    Ok([
        check("parallel_environment", &settings.parallel_environment, &one_node, &all_environments),
        check(
            "multi_node_environment",
            &settings.multi_node_environment,
            &several,
            &all_environments,
        ),
        check("gpu_resource", &settings.gpu_resource, &gpus, &resources),
        check("memory_resource", &settings.memory_resource, &memory, &resources),
    ])
}
