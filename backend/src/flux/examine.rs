//! The facts about an instance that `doctor` reports.

use std::time::Duration;

use sendoff_store::Result;
use serde_json::Value;

use super::client::Instance;
use crate::{Finding, Settings, Span, finding};

/// Less than this between SIGTERM and SIGKILL is too little for many checkpoints.
const TIME_TO_SAVE: Duration = Duration::from_secs(30);

pub(super) fn examine(settings: &Settings) -> Result<Vec<Finding>> {
    let instance = Instance::chosen(settings);
    let address = instance.address()?;
    let say = |words: &[&str]| instance.call(words, "describe itself");
    let (version, hosts) = (say(&["getattr", "version"])?, say(&["getattr", "hostlist"])?);
    let found = format!("Flux {} at {address}, on {}", version.trim(), hosts.trim());
    let mut findings = vec![finding::ok("scheduler", found)];
    let json = |words| say(words).map(|text| serde_json::from_str(&text).unwrap_or(Value::Null));
    findings.push(limits(&json(&["config", "get"])?, settings));
    // A site may close a module's figures to its users.
    findings.push(grace(&json(&["module", "stats", "job-exec"]).unwrap_or_default()));
    Ok(findings)
}

/// A number of seconds, or Flux's text for one, which `Span` reads too.
fn duration(value: &Value) -> Option<Span> {
    let seconds = value.as_f64().or_else(|| value.as_str()?.parse().ok());
    let span = match seconds {
        Some(seconds) => Span(Duration::try_from_secs_f64(seconds).ok()?),
        None => value.as_str()?.parse().ok()?,
    };
    (!span.0.is_zero()).then_some(span)
}

fn limits(config: &Value, settings: &Settings) -> Finding {
    let default = config["policy"]["jobspec"]["defaults"]["system"]["queue"].as_str();
    let queue = settings.partition.as_deref().or(default);
    let names: Vec<&str> =
        config["queues"].as_object().into_iter().flatten().map(|(name, _)| &**name).collect();
    let place = match queue {
        None if names.is_empty() => "the instance".to_owned(),
        Some(queue) if names.contains(&queue) => format!("the queue {queue}"),
        _ => {
            let named = queue.map_or("default queue".into(), |queue| format!("queue {queue}"));
            let found = format!("there is no {named}");
            let advice = match names.is_empty() {
                true => "unset partition: this instance has no named queues".to_owned(),
                false => format!("set partition to one of {}", names.join(", ")),
            };
            return finding::problem("limits", found, advice);
        }
    };
    let limit_in = |scope: &Value| duration(&scope["policy"]["limits"]["duration"]);
    let Some(limit) = limit_in(&config["queues"][queue.unwrap_or_default()]).or(limit_in(config))
    else {
        return finding::ok("limits", format!("{place} has no time limit"));
    };
    let found = format!("jobs in {place} may run for {limit}");
    let advice = "shorten timeout; a resumable job goes on past it";
    match settings.timeout.is_some_and(|timeout| timeout > limit) {
        true => finding::problem("limits", found, advice),
        false => finding::ok("limits", found),
    }
}

fn grace(stats: &Value) -> Finding {
    let advice =
        "save often, which a closure does by checkpoint_interval; or have exec.kill-timeout raised";
    let Some(grace) = duration(&stats["kill-timeout"]) else {
        let found = "Flux does not say how long a stopped job has";
        return finding::warning("preemption", found, advice);
    };
    let found = format!("a job that is preempted, requeued or cancelled has {grace} to save");
    match grace.0 < TIME_TO_SAVE {
        true => finding::warning("preemption", found, advice),
        false => finding::ok("preemption", found),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Options, finding::Severity::*};

    #[test]
    fn the_queues_and_their_limits_are_read() {
        let config = serde_json::from_str(include_str!("recorded/config.json")).unwrap();
        let debug = || Options::new().partition("debug");
        for (options, severity, found) in [
            (Options::new(), Ok, "the queue batch has no time limit"),
            (debug(), Ok, "jobs in the queue debug may run for 30m"),
            (
                debug().timeout(Duration::from_secs(3600)),
                Problem,
                "jobs in the queue debug may run for 30m",
            ),
            (Options::new().partition("low"), Problem, "there is no queue low"),
        ] {
            let finding = limits(&config, &options.into());
            assert_eq!((finding.severity, &*finding.found), (severity, found));
        }
        assert_eq!(limits(&Value::Null, &Settings::default()).severity, Ok);
    }

    #[test]
    fn a_short_grace_time_is_a_warning() {
        let grace = |seconds: f64| grace(&serde_json::json!({ "kill-timeout": seconds }));
        assert_eq!([grace(5.0).severity, grace(60.0).severity], [Warning, Ok]);
    }

    #[test]
    fn fuzz_the_configuration() {
        let samples = [include_str!("recorded/config.json"), r#"{"kill-timeout":5.0}"#];
        let settings = Options::new().partition("debug").into();
        sendoff_testing::fuzz(&samples, 0, |text| {
            let json = serde_json::from_str(text).unwrap_or_default();
            assert!(!limits(&json, &settings).found.is_empty() && grace(&json).severity != Problem);
        });
    }
}
