//! The settings that a script's directives stand for.

use std::time::Duration;

use sendoff_options::{License, Memory, NO_REQUEUE, OPTIONS, OptionScope, Settings, Span};
use sendoff_store::{Result, err};

use super::lines::{Directive, Fault};
use crate::slurm::options;

/// Directives that say how sbatch itself talks, or that ask for what sendoff does anyway.
const WITHOUT_EFFECT: [&str; 4] = ["parsable", "quiet", "verbose", "ignore-pbs"];

const REFUSED: [(&str, &str); 9] = [
    ("wait", "use `sendoff run --script`, or wait on the job's handle"),
    ("test-only", "give `sendoff submit` the flag --test-only"),
    ("wrap", "put the command in the script"),
    ("export-file", "export the variables in the script"),
    ("requeue", "remove its value"),
    ("external", "submit it with sbatch"),
    ("help", "remove it"),
    ("usage", "remove it"),
    ("version", "remove it"),
];

pub(super) fn of_components(components: &[Vec<Directive>]) -> Result<Settings, Fault> {
    let mut job = Settings { no_srun: Some(true), ..Settings::default() };
    let mut parts = Vec::new();
    for (at, directives) in components.iter().enumerate() {
        let mut part = Settings::default();
        for directive in directives {
            let fault = |why| (directive.line, format!("--{} {why}", directive.name));
            let mut own = of_directive(directive, directives).map_err(fault)?;
            options::validate_values(&Settings { no_srun: job.no_srun, ..own.clone() })
                .map_err(|why| (directive.line, why.to_string()))?;
            let is_of_the_job = |name: &&str| {
                OPTIONS.iter().any(|row| row.name == *name && row.scope == OptionScope::Job)
            };
            if let Some(types) = job.mail_type.as_ref().filter(|_| own.mail_type.is_some()) {
                own.mail_type = own.mail_type.map(|more| format!("{types},{more}"));
            }
            if directive.name == "requeue" {
                (job.max_requeues, _) = (None, job.sbatch.as_mut().map(|it| it.remove(NO_REQUEUE)));
            }
            if !own.names().iter().any(is_of_the_job) {
                options::override_with(&mut part, own);
                continue;
            }
            let before = job.clone();
            options::override_with(&mut job, own);
            if at > 0 && job != before {
                return Err(fault(
                    "holds for the whole job; give it in the first component".into(),
                ));
            }
        }
        parts.push(part);
    }
    match parts.len() {
        1 => job.overlay(parts.remove(0)),
        _ => job.components = Some(parts),
    }
    Ok(job)
}

/// An error continues a sentence that begins with the directive's name.
fn of_directive(directive: &Directive, beside: &[Directive]) -> Result<Settings, String> {
    let (name, value) = (directive.name.as_str(), directive.value.as_str());
    let mut settings = Settings::default();
    if WITHOUT_EFFECT.contains(&name) || (name, value) == ("requeue", "") {
        return Ok(settings);
    } else if let Some((_, cure)) = REFUSED.iter().find(|(refused, _)| *refused == name) {
        return Err(format!("cannot be honoured; {cure}"));
    }
    let is_memory = |name: &str| ["mem", "mem-per-cpu", "mem-per-gpu"].contains(&name);
    let is_rival =
        |other: &&Directive| other.line > 0 && other.name != name && is_memory(&other.name);
    if let Some(rival) = beside.iter().find(is_rival).filter(|_| is_memory(name)) {
        return Err(format!("conflicts with --{}; give only one", rival.name));
    }
    let is_typed = set_typed(&mut settings, name, value, beside);
    if !is_typed.map_err(|why| format!("has a wrong value: {why}"))? {
        settings.sbatch.get_or_insert_default().insert(name.into(), value.into());
    }
    Ok(settings)
}

/// Sets the option of sendoff's that means the same, and says whether sbatch needs nothing more.
fn set_typed(job: &mut Settings, name: &str, value: &str, beside: &[Directive]) -> Result<bool> {
    let text = Some(value.to_owned()).filter(|text| !text.is_empty());
    let count = || value.parse::<u32>().map(Some).map_err(|_| err!("{value:?} is not a count"));
    let size = || value.parse::<Memory>().map(Some);
    let has = |wanted: &dyn Fn(&str) -> bool| beside.iter().any(|other| wanted(&other.name));
    match name {
        "job-name" => job.name = text,
        "partition" => job.partition = text,
        "constraint" => job.constraint = text,
        "account" => job.account = text,
        "qos" => job.qos = text,
        "reservation" => job.reservation = text,
        "nodelist" => job.nodelist = text,
        "exclude" => job.exclude = text,
        "comment" => job.comment = text,
        "mail-user" => job.mail_user = text,
        "mail-type" => job.mail_type = text,
        "begin" => job.begin = text,
        "gres" => job.gres = text,
        "chdir" => job.cwd = text.map(Into::into),
        "output" => job.output = text,
        "error" => job.error = text,
        "input" => job.input = text,
        "open-mode" => job.open_mode = text.map(|mode| mode.to_lowercase()),
        "array" => job.array = text,
        "hold" => job.hold = Some(true),
        "exclusive" if text.is_none() => job.exclusive = Some(true),
        "time" => job.timeout = Some(time_limit(value)?),
        "nodes" if count().is_ok() => job.nodes = count()?,
        "cpus-per-task" => job.cpus = count()?,
        "ntasks-per-node" => job.tasks_per_node = count()?,
        // Zero is all of a node's memory.
        "mem" | "mem-per-cpu" if size()?.is_some_and(|size| size.as_bytes() == 0) => {
            return Ok(false);
        }
        "mem" => job.memory = size()?,
        "mem-per-cpu" => job.memory_per_cpu = size()?,
        "mem-per-gpu" => job.memory_per_gpu = size()?,
        "licenses" if !value.contains('[') => {
            job.licenses = value.split(',').map(str::parse::<License>).collect::<Result<_>>().ok();
            return Ok(job.licenses.is_some());
        }
        "gpus" | "gpus-per-node" | "gpus-per-task" => {
            let (kind, number) = value.rsplit_once(':').unwrap_or(("", value));
            let number = number.parse::<u32>().ok().filter(|_| !kind.contains([':', ',']));
            // sendoff's options allow one way of counting, and keep `gpus` on one node.
            let is_mixed =
                has(&|other| other != name && (other.starts_with("gpus") || other == "gres"));
            let may_spread = name == "gpus" && number > Some(1) && !has(&|other| other == "nodes");
            if number.is_none() || is_mixed || may_spread {
                return Ok(false);
            }
            job.gpu_type = Some(kind.to_owned()).filter(|kind| !kind.is_empty());
            *match name {
                "gpus" => &mut job.gpus,
                "gpus-per-node" => &mut job.gpus_per_node,
                _ => &mut job.gpus_per_task,
            } = number;
        }
        "export" => return Ok(set_exports(job, value)),
        // Such a script must not start over, as it would in a new scheduler job.
        NO_REQUEUE => {
            job.max_requeues = Some(0);
            return Ok(false);
        }
        _ => return Ok(false),
    }
    Ok(true)
}

/// sbatch rounds a limit up to minutes, and takes zero for none.
fn time_limit(value: &str) -> Result<Span> {
    let Span(limit) = if value == "-1" { Span(Duration::ZERO) } else { value.parse()? };
    let seconds = limit.as_secs().div_ceil(60).checked_mul(60).filter(|seconds| *seconds > 0);
    Ok(Span(seconds.map_or(Duration::MAX, Duration::from_secs)))
}

/// The values go into `env`, so that every back end sets them. Slurm is left to drop the rest.
fn set_exports(job: &mut Settings, list: &str) -> bool {
    let (mut names, mut quote) = (Vec::new(), None);
    let separates = |character| {
        if matches!(character, '"' | '\'') && quote.is_none_or(|open| open == character) {
            quote = quote.xor(Some(character));
        }
        character == ',' && quote.is_none()
    };
    for entry in list.split(separates) {
        let pair = entry.split_once('=');
        if let Some((name, value)) = pair {
            let value = value.trim_matches(['"', '\'']);
            job.env.get_or_insert_default().insert(name.into(), value.into());
        }
        names.push(pair.map_or(entry, |(name, _)| name));
    }
    if !names.iter().any(|name| name.eq_ignore_ascii_case("ALL")) {
        job.sbatch.get_or_insert_default().insert("export".into(), names.join(","));
    }
    true
}
