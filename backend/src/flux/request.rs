//! What a job's settings ask of Flux, as options of `flux submit`.

use std::time::Duration;

use jiff::Timestamp;
use sendoff_options::{BackendColumn, refuse};
use sendoff_store::{Result, bail};

use crate::{Settings, Span, start_time, validate};

/// Flux's clock runs while a job starts up, which could use up a shorter limit. The supervisor
/// enforces the exact one.
const SHORTEST_LIMIT: Duration = Duration::from_secs(60);

pub(super) fn time(limit: Span) -> String {
    // To Flux, zero is no limit.
    let limit = if limit.0 == Duration::MAX { Duration::ZERO } else { limit.0.max(SHORTEST_LIMIT) };
    format!("{}s", limit.as_secs_f64())
}

/// `text` as JSON, without what `flux submit` takes for a template: braces, and its own `=stache=`.
pub(super) fn json(text: &str) -> String {
    let quoted = serde_json::Value::from(text).to_string();
    quoted.replace('{', r"\u007b").replace('}', r"\u007d").replace('=', r"\u003d")
}

/// The options for all that the settings ask, but for the job's name.
pub(super) fn options(settings: &Settings) -> Result<Vec<String>> {
    validate(settings)?;
    BackendColumn::Flux.ignored(settings)?;
    for (option, text) in [
        ("partition", &settings.partition),
        ("constraint", &settings.constraint),
        ("nodelist", &settings.nodelist),
        ("exclude", &settings.exclude),
        ("account", &settings.account),
    ] {
        if text.as_ref().is_some_and(|text| text.contains(['{', '}']) || text.contains("stache=")) {
            refuse(option, "holds a brace or `stache=`, which Flux would expand; remove it")?;
        }
    }
    if settings.tasks() > settings.ranks() {
        refuse("no_srun", "leaves it to the command to start tasks, which needs Slurm; unset it")?;
    }
    let (ranks, is_exclusive) = (settings.ranks(), settings.exclusive == Some(true));
    // Without a count of nodes Flux spreads ranks at will; without one of tasks it takes whole nodes.
    let is_placed = ranks > 1 || is_exclusive;
    let number = |count: Option<u32>| count.map(|count| count.to_string());
    let begin = |text| start_time::resolve("Flux", text, Timestamp::now().as_millisecond());
    let options = [
        ("queue", settings.partition.clone()),
        ("bank", settings.account.clone()),
        ("requires", settings.constraint.as_ref().map(|text| format!("({text})"))),
        ("requires", settings.nodelist.as_ref().map(|nodes| format!("(host:{nodes})"))),
        ("requires", settings.exclude.as_ref().map(|nodes| format!("(not host:{nodes})"))),
        ("time-limit", settings.timeout.map(time)),
        ("nodes", number(is_placed.then_some(settings.nodes.unwrap_or(1)))),
        ("ntasks", number(is_placed.then_some(ranks))),
        ("cores-per-task", number(settings.cpus)),
        ("gpus-per-task", number(gpus_per_rank(settings)?)),
        ("urgency", settings.is_held().then(|| "hold".to_owned())),
        ("dependency", settings.begin.as_deref().map(begin).transpose()?.map(not_before)),
        ("setattr", settings.comment.as_ref().map(|text| format!("user.comment={}", json(text)))),
    ];
    let options =
        options.into_iter().filter_map(|(name, value)| Some(format!("--{name}={}", value?)));
    Ok(options.chain(is_exclusive.then(|| "--exclusive".to_owned())).collect())
}

fn gpus_per_rank(settings: &Settings) -> Result<Option<u32>> {
    let (option, count, ranks) = match (settings.gpus, settings.gpus_per_node) {
        (Some(count), _) => ("gpus", count, settings.ranks()),
        (_, Some(count)) => ("gpus_per_node", count, settings.tasks_per_node.unwrap_or(1)),
        _ => ("gpus_per_task", settings.gpus_per_task.unwrap_or(0), 1),
    };
    if count % ranks != 0 {
        bail!(
            "the option {option} is {count}, and Flux gives each of the {ranks} ranks the same \
             number; ask for a multiple of {ranks}"
        );
    }
    Ok((count > 0).then_some(count / ranks))
}

/// The dependency on a time, in milliseconds since 1970.
pub(super) fn not_before(time: i64) -> String {
    format!("begin-time:{}", time.max(0) as f64 / 1000.0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Memory, Options};

    #[test]
    fn settings_become_options() {
        let new = Options::new;
        for (settings, line) in [
            (new().gpus(0).exclusive(false).no_srun(true).sbatch("no-requeue", ""), ""),
            (new().partition("debug").account("lab"), "--queue=debug --bank=lab"),
            (
                new().constraint("a|b").exclude("n[1-2]"),
                "--requires=(a|b) --requires=(not host:n[1-2])",
            ),
            (new().timeout(Duration::from_millis(90_500)), "--time-limit=90.5s"),
            (new().timeout(Duration::from_nanos(1)), "--time-limit=60s"),
            (new().nodes(1).cpus(4).hold(true), "--cores-per-task=4 --urgency=hold"),
            (new().tasks_per_node(3), "--nodes=1 --ntasks=3"),
            (new().nodes(2).tasks_per_node(2).gpus(8), "--nodes=2 --ntasks=4 --gpus-per-task=2"),
            (new().nodes(2).gpus_per_node(3), "--nodes=2 --ntasks=2 --gpus-per-task=3"),
            (new().exclusive(true), "--nodes=1 --ntasks=1 --exclusive"),
            (new().begin("1970-01-01T00:01:00Z"), "--dependency=begin-time:60"),
            (new().comment("{cc}"), r#"--setattr=user.comment="\u007bcc\u007d""#),
            (new().memory(Memory::gib(1)).ignore_unsupported(true), ""),
        ] {
            assert_eq!(options(&settings.into()).unwrap().join(" "), line);
        }
    }

    #[test]
    fn what_flux_cannot_honour_is_named() {
        let new = Options::new;
        for (settings, words) in [
            (new().memory(Memory::gib(1)).qos("high"), "the options memory, qos;"),
            (new().sbatch("nice", "5").ignore_unsupported(false), "the option sbatch;"),
            (new().component(new()).ignore_unsupported(true), "the option components"),
            (new().nodes(2).gpus(3), "gpus is 3"),
            (new().partition("{cc}"), "partition holds a brace"),
            (new().begin("teatime"), "begin = \"teatime\""),
        ] {
            let message = options(&settings.into()).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }
}
