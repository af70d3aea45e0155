//! Lengths of time.

use std::{fmt, str::FromStr, time::Duration};

use sendoff_store::{Error, Result, err};

use super::number::{is_digits, scale, split_number};

const SECOND: u64 = 1_000_000_000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const DAY: u64 = 24 * HOUR;

/// Each unit in nanoseconds, largest first. The first name is the one printed.
const UNITS: [(u64, &[&str]); 7] = [
    (DAY, &["d", "day", "days"]),
    (HOUR, &["h", "hr", "hrs", "hour", "hours"]),
    (MINUTE, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "sec", "secs", "second", "seconds"]),
    (1_000_000, &["ms"]),
    (1_000, &["us", "µs"]),
    (1, &["ns"]),
];

const FORMS: &str =
    "write it like 90s, 2h30m or 2d, or as Slurm does: minutes, hh:mm:ss or d-hh:mm:ss";

/// Slurm's words for no limit.
const UNLIMITED: [&str; 2] = ["UNLIMITED", "INFINITE"];

/// A length of time that reads as Slurm writes it (`90`, `1-12:00:00`) and as people do (`2h30m`).
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Span(pub Duration);

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0 == Duration::MAX {
            return f.pad(UNLIMITED[0]);
        }
        let mut rest = self.0.as_nanos();
        let mut text = String::new();
        for (unit, names) in UNITS {
            let count = rest / u128::from(unit);
            rest %= u128::from(unit);
            if count > 0 {
                text += &format!("{count}{}", names[0]);
            }
        }
        f.pad(if text.is_empty() { "0s" } else { &text })
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| err!("{text:?} is not a time: {why}");
        let trimmed = text.trim();
        if UNLIMITED.iter().any(|word| word.eq_ignore_ascii_case(trimmed)) {
            return Ok(Self(Duration::MAX));
        }
        let nanos = match is_digits(trimmed) || trimmed.contains([':', '-']) {
            true => clock_form(trimmed).ok_or(FORMS),
            false => unit_form(trimmed),
        };
        let nanos = nanos.map_err(refuse)?;
        let seconds = u64::try_from(nanos / u128::from(SECOND));
        let seconds = seconds.map_err(|_| refuse("it is too long; give a shorter one"))?;
        Ok(Self(Duration::new(seconds, (nanos % u128::from(SECOND)) as u32)))
    }
}

/// Reads `minutes`, `mm:ss`, `hh:mm:ss` or `d-[hh[:mm[:ss]]]` as nanoseconds.
fn clock_form(text: &str) -> Option<u128> {
    let (days, clock) =
        text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let clock = if days.is_some() && clock.is_empty() { "0" } else { clock };
    let fields: Vec<&str> = days.into_iter().chain(clock.split(':')).collect();
    let units: &[u64] = match (days, fields.len()) {
        (Some(_), ..=4) => &[DAY, HOUR, MINUTE, SECOND],
        (None, ..=2) => &[MINUTE, SECOND],
        (None, 3) => &[HOUR, MINUTE, SECOND],
        _ => return None,
    };
    fields.iter().zip(units).try_fold(0_u128, |sum, (field, &unit)| {
        Some(sum.saturating_add(scale(field, unit).filter(|_| is_digits(field))?))
    })
}

/// Reads numbers with units, such as `2h30m`, as nanoseconds.
fn unit_form(mut rest: &str) -> Result<u128, &'static str> {
    let (mut sum, mut previous) = (0_u128, u64::MAX);
    loop {
        let (number, tail) = split_number(rest);
        let tail = tail.trim_start();
        let (name, tail) =
            tail.split_at(tail.find(|c: char| !c.is_alphabetic()).unwrap_or(tail.len()));
        if name == "M" {
            return Err("M could be minutes or months; write m for minutes");
        }
        if name.is_empty() && tail.is_empty() && !number.is_empty() {
            return Err("its last number needs a unit, as in 1.5h or 2h30m");
        }
        let name = name.to_lowercase();
        let &(unit, _) =
            UNITS.iter().find(|(_, names)| names.contains(&name.as_str())).ok_or(FORMS)?;
        if unit >= previous {
            return Err("give each unit once, largest first, as in 2h30m");
        }
        sum = sum.saturating_add(scale(number, unit).ok_or(FORMS)?);
        (previous, rest) = (unit, tail.trim_start());
        if rest.is_empty() {
            return Ok(sum);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_notations_are_read() {
        for (text, same) in [
            ("90", "1h30m"),
            ("1:30", "1m30s"),
            ("36:00:05", "1d12h5s"),
            ("1-", "1d"),
            ("infinite", "UNLIMITED"),
            ("1-12", "1d12h"),
            ("1-12:30", "1d12h30m"),
            ("1-12:30:15", "1d12h30m15s"),
            ("90s", "1m30s"),
            ("250ms", "250ms"),
            ("1.5h", "1h30m"),
            ("0.1s", "100ms"),
            (" 2 Hours 30 min ", "2h30m"),
            ("0", "0s"),
        ] {
            assert_eq!(text.parse::<Span>().unwrap().to_string(), same, "{text}");
        }
    }

    #[test]
    fn the_ambiguous_and_the_endless_are_refused() {
        let huge = "9".repeat(60);
        let texts =
            ["", "1.5", "2h30", "3M", "1y", "30m2h", "1h1h", "-5", "1:2:3:4", "-", "1.5:00", "h"];
        for text in texts.into_iter().chain(["1..2s", "1-2-3", "1h,", "٣s", &huge]) {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }

    #[test]
    fn every_duration_survives_text() {
        for duration in [Duration::ZERO, Duration::new(86_461, 1_002_003), Duration::MAX] {
            assert_eq!(Span(duration).to_string().parse::<Span>().unwrap().0, duration);
        }
    }
}
