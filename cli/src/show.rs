//! States, times and sizes, as people read them.

use std::time::{Duration, SystemTime};

use console::style;
use jiff::{Timestamp, tz::TimeZone};
use sendoff::{__private::json, Counts, Info, JobId, Metrics, State};

use crate::{
    CliError,
    output::{joined_lines, one_line},
};

/// A state, in colour if standard output takes that.
pub fn state(state: State) -> String {
    let word = style(state);
    let word = match state {
        State::Completed => word.green(),
        State::Failed => word.red(),
        State::Running => word.cyan(),
        State::Held | State::Suspended => word.yellow(),
        _ => word,
    };
    word.to_string()
}

/// Reads a value of one of the SDK's enums by its name in JSON.
pub fn by_name<T: serde::de::DeserializeOwned>(text: &str) -> Result<T, String> {
    let value = serde_json::from_value(text.trim().to_lowercase().into());
    value.map_err(|why| why.to_string().replace("unknown variant", "there is no"))
}

pub fn no_such_rank(job: JobId, ranks: usize) -> CliError {
    CliError::usage(format!("job {job} has {}, counted from 0", counted(ranks, "rank")))
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// A length of time in its two largest units, in a form that `--time` reads.
pub fn span(span: Duration) -> String {
    let (all, minute, hour, day) = (span.as_secs(), 60, 3600, 86_400);
    match all {
        0..10 => format!("{:.1}s", span.as_secs_f64()),
        10..60 => format!("{all}s"),
        60..3600 => format!("{}m{:02}s", all / minute, all % minute),
        3600..86_400 => format!("{}h{:02}m", all / hour, all % hour / minute),
        _ => format!("{}d{:02}h", all / day, all % day / hour),
    }
}

/// A size in binary units, as `--mem` reads them.
pub fn size(bytes: u64) -> String {
    match bytes as f64 / f64::from(1 << 20) {
        mib @ ..1024.0 => format!("{:.0}M", mib.ceil()),
        mib => format!("{:.1}G", mib / 1024.0),
    }
}

/// A number in at most so many digits, unless it is a whole one.
pub fn number(value: f64, digits: usize) -> String {
    let rounded: f64 = format!("{value:.*e}", digits - 1).parse().unwrap_or(value);
    match value.abs() {
        _ if !value.is_finite() => json::number(value).as_str().unwrap_or_default().into(),
        ..1e9 if value.fract() == 0.0 => (value + 0.0).to_string(),
        1e-3..1e6 => rounded.to_string(),
        _ => format!("{:e}", if rounded.is_finite() { rounded } else { value }),
    }
}

/// Such as `step=40 loss=0.25`.
pub fn metrics(metrics: &Metrics) -> String {
    let mut all = Vec::from_iter(metrics.iter());
    all.sort_by_key(|(name, _)| *name != "step");
    one_line(
        &Vec::from_iter(
            all.into_iter().map(|(name, value)| format!("{name}={}", number(value, 4))),
        )
        .join(" "),
    )
}

/// A time in this machine's time zone.
pub fn time(time: SystemTime) -> String {
    let local = Timestamp::try_from(time).map(|time| time.to_zoned(TimeZone::system()));
    local.map(|time| time.strftime("%F %T").to_string()).unwrap_or_default()
}

/// The time from the first start to the end, or to now.
pub fn elapsed(info: &Info) -> Option<Duration> {
    let end = info.ended.unwrap_or_else(SystemTime::now);
    Some(end.duration_since(info.started?).unwrap_or_default())
}

/// Counts as words, such as "3 completed, 1 failed, 2 running".
pub fn counts(counts: &Counts) -> String {
    let Counts { completed, failed, cancelled, pruned, running, suspended, pending, held, .. } =
        *counts;
    let names =
        ["completed", "failed", "cancelled", "pruned", "running", "suspended", "pending", "held"];
    let numbers = [completed, failed, cancelled, pruned, running, suspended, pending, held];
    let present = numbers.into_iter().zip(names).filter(|(number, _)| *number > 0);
    let parts: Vec<String> = present.map(|(number, name)| format!("{number} {name}")).collect();
    if parts.is_empty() { "no items".into() } else { parts.join(", ") }
}

/// Words as they would be typed.
pub fn command(words: impl IntoIterator<Item: AsRef<str>>) -> String {
    let is_plain = |word: &str| {
        !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_=+.,/:@%".contains(c))
    };
    let quoted = |word: &str| match is_plain(word) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    };
    one_line(&words.into_iter().map(|word| quoted(word.as_ref())).collect::<Vec<_>>().join(" "))
}

pub fn name(info: &Info) -> Option<&str> {
    info.name.as_deref().or(info.key.as_deref()).or(info.cache.as_deref())
}

/// What to call a job beside its id.
pub fn title(info: &Info) -> String {
    let given = name(info).map(one_line);
    given.or(info.command.as_ref().map(command)).unwrap_or_default()
}

fn joined(start: String, separator: &str, rest: Option<impl AsRef<str>>) -> String {
    rest.into_iter().fold(start, |start, rest| start + separator + rest.as_ref())
}

/// Why a job has no result, with the line of its log that says more.
pub fn failure(info: &Info) -> Option<String> {
    Some(joined(joined_lines(&info.failure.as_ref()?.to_string()), ": ", info.error_line.as_ref()))
}

/// The one thing worth knowing beside a job's state.
pub fn note(info: &Info) -> String {
    let why = info.explain_reason();
    let usual = match (&info.counts, info.progress) {
        (Some(all), _) if all.running > 0 => Some(counts(all)),
        (Some(all), _) => Some(joined(counts(all), ": ", why.or(info.error_line.clone()))),
        (None, _) if info.state == State::Failed => failure(info),
        (None, Some(progress)) if info.state == State::Running => {
            Some(format!("at {} of {}", progress.done, progress.total))
        }
        _ => why,
    };
    let warning = info.warning.as_ref().filter(|_| info.state != State::Failed);
    let reused = match (info.origin, info.reused) {
        (Some(_), _) => Some("reused".into()),
        (None, count) => (count > 0).then(|| format!("{count} reused")),
    };
    let parts = [
        info.stale.then(|| "stale".into()),
        usual,
        info.metrics.as_ref().map(metrics),
        reused,
        warning.map(|text| format!("warning: {text}")),
    ];
    one_line(&Vec::from_iter(parts.into_iter().flatten()).join("; "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_and_sizes_read_back() {
        for (seconds, text) in
            [(0, "0.0s"), (59, "59s"), (61, "1m01s"), (9000, "2h30m"), (129_600, "1d12h")]
        {
            assert_eq!(span(Duration::from_secs(seconds)), text);
            assert_eq!(sendoff::parse_duration(text).unwrap().as_secs(), seconds);
        }
        let numbers =
            [0.123456, 1e-12, 123456789.0, -0.0, 0.1 + 0.2, 2.5e20, f64::NAN, f64::NEG_INFINITY];
        let shown = ["0.1235", "1e-12", "123456789", "0", "0.3", "2.5e20", "NaN", "-Infinity"];
        assert_eq!(numbers.map(|it| number(it, 4)), shown);
        assert_eq!([1, 512 << 20, 3 << 29].map(size), ["1M", "512M", "1.5G"]);
    }
}
