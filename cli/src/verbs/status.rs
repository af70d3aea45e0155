//! `sendoff status`.

use std::time::SystemTime;

use sendoff::{Event, EventKind, Handle, Info, Memory, State, Value};

use crate::{
    Result, Session,
    listing::visit_all,
    output::{self, one_line},
    show, table,
};

#[derive(clap::Args)]
pub struct StatusArgs {
    /// An id or its start, a name, a key or a scheduler's id
    #[arg(value_name = "ID", required = true)]
    ids: Vec<String>,
}

impl StatusArgs {
    pub fn run(self, session: &Session) -> Result {
        let (jobs, mut is_first) = (session.find_all(&self.ids)?, true);
        visit_all(session, jobs.into_iter().map(Ok), self.ids.len(), Handle::info, |job, info| {
            if session.json {
                return output::json(&info).map(|()| true);
            }
            if !std::mem::take(&mut is_first) {
                output::line("")?;
            }
            describe(job, &info).map(|()| true)
        })
    }
}

fn describe(job: &Handle, info: &Info) -> Result<()> {
    let fact = |name: &str, value: Option<String>| match value {
        Some(value) => output::line(format!("{name:<11}{value}")),
        None => Ok(()),
    };
    let text = |name: &str, value: Option<String>| fact(name, value.as_deref().map(one_line));
    text("id", Some(info.id.to_string()))?;
    text("name", info.name.clone())?;
    text("key", info.key.clone())?;
    text("cache", info.cache.clone())?;
    text("reuses", info.origin.map(|id| id.to_string()))?;
    text(
        "reuses",
        (info.counts.is_some() && info.reused > 0).then(|| show::counted(info.reused, "item")),
    )?;
    let which = if info.counts.is_some() { "first item" } else { "command" };
    text(which, info.command.as_ref().map(show::command))?;
    fact("state", Some(show::state(info.state)))?;
    text(
        "stale",
        info.stale
            .then(|| "a job before it has run again since; restart it after its parents".into()),
    )?;
    text("reason", info.explain_reason())?;
    text("failure", show::failure(info).filter(|_| info.state == State::Failed))?;
    text("warning", info.warning.clone())?;
    text("items", info.counts.as_ref().map(show::counts))?;
    text("progress", info.progress.map(|steps| format!("{} of {}", steps.done, steps.total)))?;
    text("metrics", info.metrics.as_ref().map(show::metrics))?;
    let words = info.scheduler_id.iter().chain(&info.scheduler_state);
    text("scheduler", Some(words.fold(info.executor.clone(), |all, word| all + " " + word)))?;
    text("nodes", (!info.nodes.is_empty()).then(|| info.nodes.join(",")))?;
    text("submitted", Some(show::time(info.submitted)))?;
    text("started", info.started.map(show::time))?;
    text("ended", info.ended.map(show::time))?;
    text("attempts", Some(info.attempts.to_string()))?;
    text("restarts", (info.run > 1).then(|| (info.run - 1).to_string()))?;
    if let Handle::Job(job) = job {
        let paths = job.paths()?;
        text("stdout", Some(paths.stdout.display().to_string()))?;
        text("stderr", Some(paths.stderr.display().to_string()))?;
    }
    output::line("")?;
    table::print(["RESOURCE", "USED", "ASKED FOR"], &resources(info), &[])?;
    if info.counts.is_some() {
        if info.state == State::Failed {
            log::info!("`sendoff ls {} --state failed` lists the items that failed", info.id);
        }
        return Ok(());
    }
    // A packed item has its worker's events, whose attempts are not its own.
    let events: Vec<Event> =
        job.events()?.into_iter().filter(|event| event.worker.is_none()).collect();
    let attempts = attempts(&events, SystemTime::now());
    if attempts.is_empty() {
        return Ok(());
    }
    output::line("")?;
    table::print(["ATTEMPT", "STARTED", "TIME", "OUTCOME"], &attempts, &[3])
}

fn resources(info: &Info) -> Vec<[String; 3]> {
    let options = serde_json::to_value(&info.options).unwrap_or_default();
    let asked = |forms: &[(&str, &str)]| {
        let set = forms.iter().find_map(|(field, per)| Some((options.get(field)?, per)));
        set.map(|(value, per)| format!("{}{per}", as_text(value)))
    };
    let row = |name: &str, used: Option<String>, asked: Option<String>| {
        [name.into(), used.unwrap_or("-".into()), asked.unwrap_or("the default".into())]
    };
    let is_several = info.attempts > 1;
    let scope = match info.run {
        2.. => " since the restart",
        _ if is_several => " in all",
        _ => "",
    };
    let time = info.run_time.map(|time| show::span(time) + scope);
    let times = info.cpu_time.zip(info.run_time).filter(|(_, run)| !run.is_zero());
    let busy = times.map(|(cpu, run)| cpu.div_duration_f64(run) / f64::from(info.ranks.max(1)));
    let busy = busy.map(|cpus| format!("{cpus:.1} on average"));
    let of_rank = if info.ranks > 1 { " in rank 0" } else { "" };
    let with_now = |now: Option<String>, before: Option<String>| match (now, before) {
        (Some(now), Some(before)) => Some(format!("{now} now{of_rank}; before, {before}")),
        (now, before) => now.map(|now| format!("{now} now{of_rank}")).or(before),
    };
    let busy = with_now(info.usage.map(|now| format!("{:.1}", now.cpus)), busy);
    let share = |peak: u64| {
        let limit: Memory = options.get("memory")?.as_str()?.parse().ok()?;
        Some(format!(" ({}%)", peak.saturating_mul(100).checked_div(limit.as_bytes())?))
    };
    let peak = |peak| format!("{} at most{}", show::size(peak), share(peak).unwrap_or_default());
    let held = with_now(info.usage.map(|now| show::size(now.memory)), info.peak_memory.map(peak));
    let memory = [("memory", ""), ("memory_per_cpu", " per CPU"), ("memory_per_gpu", " per GPU")];
    let gpus = [("gpus", ""), ("gpus_per_node", " per node"), ("gpus_per_task", " per rank")];
    let mut rows = vec![
        row("time", time, asked(&[("timeout", if is_several { " per attempt" } else { "" })])),
        row("CPUs", busy, asked(&[("cpus", if info.ranks > 1 { " per rank" } else { "" })])),
        row("memory", held, asked(&memory)),
    ];
    rows.extend(asked(&gpus).map(|gpus| row("GPUs", None, Some(gpus))));
    rows.extend((info.ranks > 1).then(|| row("ranks", None, Some(info.ranks.to_string()))));
    rows
}

fn as_text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), one_line)
}

fn attempts(events: &[Event], now: SystemTime) -> Vec<[String; 4]> {
    let row = |start: &Event| {
        let is_its_end =
            |event: &&Event| event.event == EventKind::Finish && event.attempt == start.attempt;
        let end = events.iter().find(is_its_end);
        let took = end.map_or(now, |end| end.time).duration_since(start.time).unwrap_or_default();
        let outcome =
            end.map_or("running".into(), |end| end.reason.clone().unwrap_or(end.state.to_string()));
        [
            start.attempt.to_string(),
            show::time(start.time),
            show::span(took),
            output::joined_lines(&outcome),
        ]
    };
    events.iter().filter(|event| event.event == EventKind::Start).map(row).collect()
}
