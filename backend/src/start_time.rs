//! The option `begin`, for the back ends whose schedulers cannot read it themselves.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use sendoff_store::{Result, err};

/// The time that `text` names, or its refusal in the name of `backend`.
pub(crate) fn resolve(backend: &str, text: &str, now: i64) -> Result<i64> {
    parse(text, now, TimeZone::system).ok_or_else(|| {
        err!("{backend} jobs do not understand begin = {text:?}; write now+90, now+2hours or 2030-01-31T18:00")
    })
}

/// The same time in a form that does not count from `now`.
pub fn fixed(text: &str, now: Timestamp) -> Option<String> {
    Some(
        Timestamp::from_millisecond(parse(text, now.as_millisecond(), TimeZone::system)?)
            .ok()?
            .to_string(),
    )
}

/// Reads a start time, in milliseconds since 1970. As for sbatch, a time with no offset is local.
pub(crate) fn parse(text: &str, now: i64, zone: impl FnOnce() -> TimeZone) -> Option<i64> {
    let lower = text.to_ascii_lowercase();
    if lower == "now" {
        return Some(now);
    }
    if let Some(delay) = lower.strip_prefix("now+") {
        let (count, unit) =
            delay.split_at(delay.find(|c: char| !c.is_ascii_digit()).unwrap_or(delay.len()));
        let seconds = match unit.trim_start() {
            "" | "second" | "seconds" => 1,
            "minute" | "minutes" => 60,
            "hour" | "hours" => 3600,
            "day" | "days" => 86_400,
            "week" | "weeks" => 604_800,
            _ => return None,
        };
        return now.checked_add(count.parse::<i64>().ok()?.checked_mul(seconds * 1000)?);
    }
    let local =
        || text.parse::<DateTime>().ok()?.to_zoned(zone()).ok().map(|time| time.timestamp());
    text.parse::<Timestamp>().ok().or_else(local).map(|time| time.as_millisecond())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn start_times() {
        let table = [
            ("now", Some(5)),
            ("now+90", Some(95)),
            ("now+2hours", Some(7205)),
            ("NOW+1Minute", Some(65)),
            ("1970-01-02", Some(82_800)),
            ("1970-01-01T02:00", Some(3600)),
            ("1970-01-01T02:00:30Z", Some(7230)),
            ("teatime", None),
            ("16:00", None),
            ("now+", None),
            ("now+-5", None),
            ("now+5é", None),
            ("now+9223372036854775807weeks", None),
        ];
        for (text, seconds) in table {
            let zone = || TimeZone::fixed(jiff::tz::offset(1));
            assert_eq!(parse(text, 5000, zone), seconds.map(|seconds| seconds * 1000), "{text}");
        }
    }
}
