//! The parts of a request that both schedulers take in the same form.

use std::{fmt::Display, time::Duration};

use jiff::{Timestamp, tz::TimeZone};
use sendoff_store::{Result, bail, err};

use crate::{Settings, slurm::hosts};

/// The arguments of a command.
#[derive(Default)]
pub(crate) struct Words(pub Vec<String>);

impl Words {
    /// Adds the option, if it has a value.
    pub fn add(&mut self, option: &str, value: Option<impl Display>) {
        self.0.extend(value.into_iter().flat_map(|value| [option.to_owned(), value.to_string()]));
    }
}

/// What a job asks of each of its nodes.
pub(crate) struct Shape {
    pub nodes: u64,
    pub tasks: u64,
    pub cpus: u64,
    pub memory: Option<u64>,
    pub gpus: Option<u64>,
    pub hosts: Vec<String>,
}

impl Shape {
    pub fn of(settings: &Settings) -> Result<Self> {
        let count = |count: Option<u32>| u64::from(count.unwrap_or(1));
        let (nodes, tasks) = (count(settings.nodes), count(settings.tasks_per_node));
        let cpus = tasks * count(settings.cpus);
        let per_cpu = settings.memory_per_cpu.map(|each| each.as_bytes().saturating_mul(cpus));
        let gpus = match (settings.gpus.map(u64::from), settings.gpus_per_node) {
            (Some(all), _) if all % nodes != 0 => {
                bail!(
                    "the option gpus is {all}, and each of the {nodes} nodes gets the same number; ask for a multiple of {nodes}"
                )
            }
            (Some(all), _) => all / nodes,
            (_, Some(each)) => each.into(),
            _ => tasks * u64::from(settings.gpus_per_task.unwrap_or(0)),
        };
        Ok(Self {
            nodes,
            tasks,
            cpus,
            memory: settings.memory.map(|size| size.as_bytes()).or(per_cpu),
            gpus: Some(gpus).filter(|count| *count > 0),
            hosts: Self::hosts("nodelist", &settings.nodelist)?,
        })
    }

    pub fn hosts(option: &str, list: &Option<String>) -> Result<Vec<String>> {
        let is_a_name =
            |host: &String| host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        let expanded = list.as_deref().map_or(Some(Vec::new()), hosts::expand);
        expanded
            .filter(|hosts| hosts.iter().all(is_a_name))
            .ok_or_else(|| err!("the option {option} is no list of hosts, such as n1,n[3-5]"))
    }
}

/// The names in the `-l` lists among these arguments of `qsub`.
pub(crate) fn resources(arguments: &[String]) -> impl Iterator<Item = &str> {
    let separate = arguments.windows(2).filter(|pair| pair[0] == "-l").map(|pair| &*pair[1]);
    let lists = separate.chain(arguments.iter().filter_map(|word| word.strip_prefix("-l")));
    lists.flat_map(|list| list.split(',')).filter_map(|it| Some(it.split_once('=')?.0.trim()))
}

/// Whether these arguments of PBS's `qsub` say themselves what the job's nodes are to have.
pub(crate) fn has_chunks(arguments: &[String]) -> bool {
    resources(arguments).any(|name| ["select", "nodes", "ncpus", "mem"].contains(&name))
}

/// Whether these arguments of `qsub` have the job wait for another.
pub(super) fn has_dependency(arguments: &[String]) -> bool {
    let is_one = |word: &String| {
        let mut attributes = word.trim_start_matches("-W").split(',');
        word.starts_with("-hold_jid") || attributes.any(|it| it.trim().starts_with("depend="))
    };
    arguments.iter().any(is_one)
}

/// A time as seconds or as `[h:]m:s`. It is `None` for `INFINITY` and the like.
pub(crate) fn duration(text: &str) -> Option<Duration> {
    let add = |sum: u64, part: &str| {
        sum.checked_mul(60)?.checked_add(if part.is_empty() { 0 } else { part.parse().ok()? })
    };
    text.split('.')
        .next()?
        .split(':')
        .try_fold(0, add)
        .map(Duration::from_secs)
        .filter(|_| !text.is_empty())
}

/// The value of `-m` for the option `mail_type`.
pub(crate) fn mail_points(types: &str) -> Result<String> {
    let points = |word: &str| match &*word.trim().to_uppercase() {
        "BEGIN" => Ok("b"),
        "END" => Ok("e"),
        "FAIL" => Ok("a"),
        "ALL" => Ok("abe"),
        "NONE" => Ok("n"),
        _ => Err(err!("qsub has no mail_type {word}; choose from BEGIN, END, FAIL, ALL and NONE")),
    };
    let all = types.split(',').map(points).collect::<Result<String>>()?;
    Ok("aben".chars().filter(|point| all.contains(*point)).collect())
}

/// The value of `-a` for the option `begin`.
pub(crate) fn start_time(title: &str, text: &str) -> Result<String> {
    let time = crate::start_time::resolve(title, text, Timestamp::now().as_millisecond())?;
    let time = Timestamp::from_millisecond(time.saturating_add(999))
        .map_err(|_| err!("the option begin is too far away"))?;
    Ok(time.to_zoned(TimeZone::system()).strftime("%Y%m%d%H%M.%S").to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_mail_are_read() {
        let seconds = ["90", "1:30", "01:00:05", "1::", "5.5", "INFINITY", ""]
            .map(|text| duration(text).map(|it| it.as_secs()));
        assert_eq!(seconds, [Some(90), Some(90), Some(3605), Some(3600), Some(5), None, None]);
        assert_eq!(mail_points("END,fail,END").unwrap(), "ae");
        assert!(mail_points("TIME_LIMIT").is_err());
    }
}
