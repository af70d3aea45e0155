//! What a Slurm site says of itself, and what that means for a job.

use std::{collections::HashMap, time::Duration};

use nix::unistd::{User, geteuid};
use sendoff_store::Result;

use super::{client, parse};
use crate::{
    Finding, Settings, Span,
    finding::{ok, problem, warning},
};

/// The oldest release that sendoff is tested with.
const OLDEST: (u32, u32) = (22, 5);
/// With less, a large checkpoint may not be written in time.
const TIME_TO_SAVE: u64 = 30;

type Record = HashMap<String, String>;

const ASSOCIATION: &[&str] = &["Account", "Partition", "MaxSubmit", "MaxWall", "DefaultQOS", "QOS"];
const QOS: &[&str] = &["Name", "MaxSubmitPU", "MaxWall", "PreemptMode", "GraceTime"];

struct Site {
    config: Record,
    max_array: Option<u64>,
    partitions: Vec<Record>,
    /// `None` if there is no accounting.
    accounts: Option<Result<Accounts>>,
}

struct Accounts {
    default: String,
    associations: Vec<Record>,
    qos: Vec<Record>,
}

pub(super) fn examine(settings: &Settings) -> Result<Vec<Finding>> {
    let cluster = settings.by_name("clusters").and_then(|names| names.split(',').next());
    let show = |words: &[&str]| client::scontrol(cluster, words, "describe the cluster");
    let config = show(&["show", "config"])?;
    let mut site = Site::parse(&config, &show(&["--all", "--oneliner", "show", "partition"])?);
    if field(&site.config, "AccountingStorageType").is_some_and(|kind| kind.ends_with("slurmdbd")) {
        site.accounts = Some(accounts(field(&site.config, "ClusterName").unwrap_or_default()));
    }
    Ok(site.findings(settings))
}

fn accounts(cluster: &str) -> Result<Accounts> {
    let show = |words: &[&str], names: &[&str]| -> Result<Vec<Record>> {
        let mut sacctmgr = client::tool("sacctmgr", None)?;
        sacctmgr.args(["--noheader", "--parsable2", "show"]).args(words);
        let rows =
            client::call(sacctmgr.arg(format!("format={}", names.join(","))), "show your limits")?;
        Ok(rows.stdout.lines().map(|line| row(names, line)).collect())
    };
    let me = User::from_uid(geteuid()).ok().flatten().map_or(geteuid().to_string(), |me| me.name);
    let (user, cluster) = (format!("user={me}"), format!("cluster={cluster}"));
    let default = show(&["user", "where", &format!("name={me}"), &cluster], &["DefaultAccount"])?;
    let default = default.iter().find_map(|row| field(row, "DefaultAccount"));
    Ok(Accounts {
        default: default.unwrap_or_default().into(),
        associations: show(&["association", "where", &user, &cluster], ASSOCIATION)?,
        qos: show(&["qos"], QOS)?,
    })
}

fn record<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> Record {
    pairs.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())).collect()
}

/// One of sacctmgr's.
fn row(names: &[&str], line: &str) -> Record {
    record(names.iter().copied().zip(line.split('|')))
}

/// `None` also for the ways in which Slurm says that there is no value.
fn field<'a>(record: &'a Record, name: &str) -> Option<&'a str> {
    let is_set = |value: &&str| !["", "(null)", "N/A", "NONE", "UNLIMITED"].contains(value);
    record.get(name).map(String::as_str).filter(is_set)
}

fn number(record: &Record, name: &str) -> Option<u64> {
    field(record, name)?.split(' ').next()?.parse().ok()
}

fn span(record: &Record, name: &str) -> Option<Span> {
    field(record, name)?.parse().ok().filter(|Span(time)| *time < Duration::MAX)
}

impl Site {
    fn parse(config: &str, partitions: &str) -> Self {
        let partition =
            |line: &str| record(line.split(' ').filter_map(|word| word.split_once('=')));
        Self {
            config: record(config.lines().filter_map(|line| line.split_once('='))),
            max_array: parse::max_array(config),
            partitions: partitions.lines().map(partition).collect(),
            accounts: None,
        }
    }

    fn findings(&self, settings: &Settings) -> Vec<Finding> {
        let mut findings = vec![self.version(), self.accounting(settings), self.queue(settings)];
        let name_of = |partition| field(partition, "PartitionName");
        let default = self.partitions.iter().find(|it| field(it, "Default") == Some("YES"));
        let inherited = std::env::var("SBATCH_PARTITION").ok().filter(|name| !name.is_empty());
        let chosen = settings.partition.as_deref().or(settings.by_name("partition"));
        let chosen = chosen.or(inherited.as_deref()).or(default.and_then(name_of));
        let all = self.partitions.iter().filter_map(name_of).collect::<Vec<_>>().join(", ");
        let advice = format!("set `partition` to one of {all}");
        if chosen.is_none() {
            findings.push(warning("partition", "there is no default partition", &advice));
        }
        for name in chosen.iter().flat_map(|names| names.split(',')) {
            let Some(it) = self.partitions.iter().find(|it| name_of(it) == Some(name)) else {
                let found = format!("there is no partition {name:?}");
                findings.push(problem("partition", found, &advice));
                continue;
            };
            findings.push(self.partition(name, it, settings));
            findings.push(self.preemption(name, it, settings));
        }
        findings
    }

    fn version(&self) -> Finding {
        let [version, cluster] = ["SLURM_VERSION", "ClusterName"]
            .map(|name| field(&self.config, name).unwrap_or("unknown"));
        let found = format!("Slurm {version}, cluster {cluster}");
        let mut numbers = version.split('.').map_while(|number| number.parse().ok());
        let advice = "sendoff is tested from 22.05 on; rehearse with `sendoff requeue`";
        match numbers.next().zip(numbers.next()) {
            Some(release) if release < OLDEST => warning("scheduler", found, advice),
            _ => ok("scheduler", found),
        }
    }

    /// The association and the quality of service that a job would have, as far as they are known.
    fn association_and_qos(&self, settings: &Settings) -> (Option<&Record>, Option<&Record>) {
        let Some(Ok(accounts)) = &self.accounts else { return (None, None) };
        let account = settings.account.as_deref().unwrap_or(&accounts.default);
        let mine = accounts.associations.iter().filter(|it| {
            field(it, "Account").is_some_and(|name| name.eq_ignore_ascii_case(account))
        });
        let association = mine.max_by_key(|it| {
            let partition = field(it, "Partition");
            (partition == settings.partition.as_deref(), partition.is_none())
        });
        let default = association.and_then(|it| {
            field(it, "DefaultQOS").or(field(it, "QOS").filter(|only| !only.contains(',')))
        });
        (association, self.qos(settings.qos.as_deref().or(default).unwrap_or("normal")))
    }

    fn qos(&self, name: &str) -> Option<&Record> {
        self.accounts.as_ref()?.as_ref().ok()?.qos.iter().find(|it| field(it, "Name") == Some(name))
    }

    fn enforces(&self, what: &str) -> bool {
        field(&self.config, "AccountingStorageEnforce").is_some_and(|list| list.contains(what))
    }

    fn accounting(&self, settings: &Settings) -> Finding {
        let (association, _) = self.association_and_qos(settings);
        match (&self.accounts, association.and_then(|it| field(it, "Account"))) {
            (None, _) => {
                let age = number(&self.config, "MinJobAge").filter(|age| *age > 0);
                let Some(age) = age else {
                    return ok("accounting", "off, and Slurm keeps ended jobs");
                };
                let age = Span(Duration::from_secs(age));
                let found = format!(
                    "off, so Slurm forgets a job {age} after its end; results are not affected"
                );
                let advice = "keep `sendoff wait` running, so that a job that is killed outright is not reported as lost";
                warning("accounting", found, advice)
            }
            (Some(Err(error)), _) => {
                let advice = "your limits are unchecked; try `sacctmgr show association`";
                warning("accounting", error.to_string(), advice)
            }
            (Some(Ok(_)), Some(account)) => {
                ok("accounting", format!("on; jobs are charged to {account}"))
            }
            (Some(Ok(_)), None) if !self.enforces("associations") => ok("accounting", "on"),
            (Some(Ok(accounts)), None) => {
                let names: Vec<_> =
                    accounts.associations.iter().filter_map(|it| field(it, "Account")).collect();
                let advice = match names.is_empty() {
                    true => "ask the administrators to give you an account".into(),
                    false => format!("set `account` to one of {}", names.join(", ")),
                };
                let account = settings.account.as_deref().unwrap_or(&accounts.default);
                problem("accounting", format!("you may not charge the account {account:?}"), advice)
            }
        }
    }

    fn queue(&self, settings: &Settings) -> Finding {
        let (association, qos) = self.association_and_qos(settings);
        // A quality of service overrides an association.
        let own = qos.and_then(|it| number(it, "MaxSubmitPU"));
        let own = own.or(association.and_then(|it| number(it, "MaxSubmit")));
        let arrays = match self.max_array {
            Some(0) => "there are no arrays, so each item is submitted by itself".into(),
            Some(size) => format!("an array is split into parts of {size}"),
            None => "Slurm gives no limit on arrays".into(),
        };
        match own.filter(|_| self.enforces("limits")) {
            Some(0) => {
                problem("limits", "you may not queue any job", "choose another `account` or `qos`")
            }
            Some(most) if settings.workers.is_none_or(|workers| u64::from(workers) > most) => {
                let found = format!(
                    "you may have {most} jobs queued, and a submission past that waits; {arrays}"
                );
                let advice = format!("pack a larger sweep into at most {most} `workers`");
                warning("limits", found, advice)
            }
            Some(most) => ok("limits", format!("you may have {most} jobs queued; {arrays}")),
            None => ok("limits", arrays),
        }
    }

    fn partition(&self, name: &str, partition: &Record, settings: &Settings) -> Finding {
        if let Some(state) = field(partition, "State").filter(|state| *state != "UP") {
            let advice = "choose another `partition`, or wait";
            return problem("partition", format!("{name} is {state}"), advice);
        }
        let (association, qos) = self.association_and_qos(settings);
        let holders = [field(partition, "QoS").and_then(|name| self.qos(name)), qos, association];
        let own = holders.into_iter().flatten().find_map(|it| span(it, "MaxWall"));
        let limits =
            own.filter(|_| self.enforces("limits")).into_iter().chain(span(partition, "MaxTime"));
        let Some(longest) = limits.min() else {
            return ok("partition", format!("{name} is up, and has no time limit"));
        };
        let Some(asked) = settings.timeout.filter(|asked| *asked > longest) else {
            let found = format!("{name} is up, and allows you {longest} for each attempt");
            return ok("partition", found);
        };
        let found =
            format!("{name} allows you {longest}, so a job that asks for {asked} never starts");
        let why = "a resumable job is requeued at the limit, `max_timeouts` times";
        problem("partition", found, format!("set `timeout` to {longest}; {why}"))
    }

    fn preemption(&self, name: &str, partition: &Record, settings: &Settings) -> Finding {
        let kind = field(&self.config, "PreemptType").filter(|kind| !kind.ends_with("none"));
        let (mode, grace) = match kind {
            None => (Some("OFF"), None),
            Some(kind) if kind.ends_with("qos") => {
                let qos = self.association_and_qos(settings).1;
                let mode =
                    qos.and_then(|it| field(it, "PreemptMode")).filter(|mode| *mode != "cluster");
                let grace = qos.and_then(|it| span(it, "GraceTime"));
                (mode, grace.map(|it| it.0.as_secs()))
            }
            Some(_) => (field(partition, "PreemptMode"), number(partition, "GraceTime")),
        };
        let mode = mode.or(field(&self.config, "PreemptMode")).unwrap_or("OFF").to_uppercase();
        if mode.contains("SUSPEND") {
            let found = format!("a preempted job in {name} is suspended, and loses nothing");
            return ok("preemption", found);
        }
        if !mode.contains("REQUEUE") && !mode.contains("CANCEL") {
            return ok("preemption", format!("jobs in {name} are not preempted"));
        }
        // The notice reaches only the steps that srun starts.
        let grace = grace.filter(|_| settings.no_srun != Some(true)).unwrap_or(0);
        let kill_wait = number(&self.config, "KillWait").unwrap_or(30);
        let found = format!(
            "a job in {name} can be preempted (mode {mode}), with {grace} s of grace and {kill_wait} s more \
             before SIGKILL; sendoff queues it again"
        );
        let time @ ..TIME_TO_SAVE = grace.saturating_add(kill_wait) else {
            return ok("preemption", found);
        };
        let cure = "save often, which a closure does by checkpoint_interval, or ask for a longer GraceTime";
        warning("preemption", found, format!("if saving takes more than {time} s, {cure}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Options, finding::Severity::*};

    const CONFIG: &str = "AccountingStorageEnforce = associations,limits\nKillWait = 10 sec\n\
        MaxArraySize = 101\nMinJobAge = 300 sec\nPreemptMode = REQUEUE\nPreemptType = preempt/qos\n\
        SLURM_VERSION = 21.08.8\n";
    const PARTITIONS: &str = "PartitionName=a Default=YES GraceTime=900 MaxTime=1-00:00:00 QoS=N/A State=UP\n\
        PartitionName=b Default=NO MaxTime=UNLIMITED State=DRAIN\n";

    #[test]
    fn an_association_and_its_qos_decide_the_limits() {
        let accounts = Accounts {
            default: "lab".into(),
            associations: vec![row(ASSOCIATION, "lab||50|02:00:00||normal,long")],
            qos: ["normal|||cluster|00:00:05", "long|8|3-00:00:00|cancel|00:02:00"]
                .map(|line| row(QOS, line))
                .into(),
        };
        let site = Site { accounts: Some(Result::Ok(accounts)), ..Site::parse(CONFIG, PARTITIONS) };
        let (new, hours) =
            (|| Options::new().partition("a"), |n: u64| Duration::from_secs(n * 3600));
        let table = [
            (new(), "scheduler", Warning, "21.08.8"),
            (new(), "accounting", Ok, "charged to lab"),
            (new().account("x"), "accounting", Problem, "one of lab"),
            (new(), "limits", Warning, "at most 50"),
            (new().qos("long").workers(8), "limits", Ok, "8 jobs"),
            (new().timeout(hours(3)), "partition", Problem, "`timeout` to 2h"),
            (new().timeout(hours(3)).qos("long"), "partition", Ok, "allows you 1d"),
            (new().partition("b"), "partition", Problem, "DRAIN"),
            (new().partition("c"), "partition", Problem, "one of a, b"),
            (new(), "preemption", Warning, "more than 15 s"),
            (new().qos("long"), "preemption", Ok, "(mode CANCEL), with 120 s"),
            (new().qos("long").no_srun(true), "preemption", Warning, "with 0 s"),
        ];
        for (options, check, severity, words) in table {
            let findings = site.findings(&options.into());
            let finding = findings.iter().find(|finding| finding.check == check).unwrap();
            assert!(
                finding.severity == severity && format!("{finding:?}").contains(words),
                "{finding:?}"
            );
        }
    }

    #[test]
    fn answers_that_make_no_sense_are_no_problem() {
        let findings = Site::parse("=\nKillWait = x", "No partitions in the system\n=")
            .findings(&Settings::default());
        assert!(findings.iter().all(|finding| finding.severity != Problem), "{findings:?}");
    }

    #[test]
    fn fuzz_what_a_site_says() {
        let sample =
            format!("{CONFIG}~{PARTITIONS}~lab||50|02:00:00||long~long|8|3-00|cancel|02:00");
        let settings = Options::new().timeout(Duration::from_secs(9000)).into();
        sendoff_testing::fuzz(&[sample], 0, |text| {
            let mut parts = text.split('~');
            let mut next = || parts.next().unwrap_or_default();
            let site = Site::parse(next(), next());
            let [associations, qos] = [ASSOCIATION, QOS].map(|names| vec![row(names, next())]);
            let accounts = Some(Result::Ok(Accounts { default: "lab".into(), associations, qos }));
            assert!(Site { accounts, ..site }.findings(&settings).len() > 3);
        });
    }
}
