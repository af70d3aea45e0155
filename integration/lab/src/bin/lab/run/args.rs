//! The command line of `integration/run`.

use std::{ffi::OsString, num::NonZeroU32, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{CommandFactory, Parser, builder::NonEmptyStringValueParser as Text};
use sendoff_lab::{FileSystem, Placement};

use super::filter::Filter;

#[derive(Debug, PartialEq)]
pub struct Args {
    pub target: Target,
    pub work: Work,
    pub kafka: bool,
}

/// Where the jobs run.
#[derive(Clone, Debug, PartialEq)]
pub enum Target {
    /// A cluster of this run's own, with the Slurm of this host or of a Debian release.
    Throwaway {
        release: Option<String>,
        accounting: bool,
        file_system: FileSystem,
    },
    Site {
        placement: Placement,
        folder: PathBuf,
    },
    Flux,
    /// `gridengine` or `pbs`.
    Qsub(&'static str),
}

#[derive(Debug, PartialEq)]
pub enum Work {
    /// The tests of these binaries, or of all if none is named.
    Tests {
        only: Vec<String>,
        filter: Filter,
    },
    Command {
        words: Vec<OsString>,
        is_unprivileged: bool,
    },
}

#[derive(Parser)]
#[command(bin_name = "integration/run", no_binary_name = true, args_override_self = true)]
#[command(override_help = include_str!("help.txt"))]
struct Flags {
    #[arg(long, value_parser = Text::new())]
    only: Vec<String>,
    #[arg(long)]
    flux: bool,
    #[arg(long, conflicts_with_all = ["flux", "pbs"])]
    gridengine: bool,
    #[arg(long, conflicts_with = "flux")]
    pbs: bool,
    #[arg(long, value_parser = ["trixie", "sid"])]
    slurm: Option<String>,
    #[arg(long)]
    kafka: bool,
    #[arg(long)]
    accounting: bool,
    #[arg(long, num_args = 0..=1, require_equals = true, default_missing_value = "4.2")]
    #[arg(value_parser = ["3", "4.2"], conflicts_with_all = ["moosefs", "slurm", "kafka"])]
    nfs: Option<String>,
    #[arg(long, conflicts_with = "slurm")]
    moosefs: bool,
    #[arg(long)]
    unprivileged: bool,
    #[command(flatten)]
    site: SiteFlags,
}

#[derive(Default, PartialEq, clap::Args)]
struct SiteFlags {
    #[arg(long, value_parser = Text::new())]
    low: Option<String>,
    #[arg(long, value_parser = Text::new())]
    high: Option<String>,
    #[arg(long)]
    node_cpus: Option<NonZeroU32>,
    #[arg(long)]
    folder: Option<PathBuf>,
    #[arg(long, value_parser = Text::new())]
    constraint: Option<String>,
    #[arg(long, value_parser = Text::new())]
    account: Option<String>,
    #[arg(long, value_parser = Text::new())]
    partition: Option<String>,
}

impl Args {
    /// `is_on` says whether a variable is 1, since two of them stand for flags.
    pub fn parse(words: Vec<OsString>, is_on: impl Fn(&str) -> bool) -> Result<Self> {
        let Words { own, for_tests, command } = Words::sort(words);
        let flags = Flags::try_parse_from(own)?;
        let for_tests = for_tests
            .into_iter()
            .map(|word| word.into_string().map_err(|word| anyhow!("{word:?} is not UTF-8")))
            .collect::<Result<Vec<_>>>()?;
        let file_system = match (flags.nfs, flags.moosefs) {
            (Some(version), _) => FileSystem::Nfs { version },
            (None, true) => FileSystem::MooseFs,
            (None, false) => FileSystem::Local,
        };
        let is_networked = file_system != FileSystem::Local;
        let work = match command {
            Some(command) => {
                ensure!(!command.is_empty(), "--exec needs a command");
                let unused = [for_tests, flags.only].concat().join(" ");
                ensure!(unused.is_empty(), "--exec runs no tests, so it has no use for: {unused}");
                Work::Command { words: command, is_unprivileged: flags.unprivileged }
            }
            None if is_networked && flags.only.is_empty() => {
                Work::Tests { only: vec!["conformance".into()], filter: Filter(for_tests) }
            }
            None => Work::Tests { only: flags.only, filter: Filter(for_tests) },
        };

        let (release, accounting) = (flags.slurm, flags.accounting || is_on("ACCOUNTING"));
        let (is_site, is_shaped) =
            (flags.site != SiteFlags::default(), release.is_some() || accounting || is_networked);
        let target = if flags.flux {
            ensure!(!is_site && !is_shaped, "--flux takes none of Slurm's settings");
            Target::Flux
        } else if flags.gridengine || flags.pbs {
            ensure!(!is_site && !is_shaped, "--gridengine and --pbs take none of Slurm's settings");
            Target::Qsub(if flags.pbs { "pbs" } else { "gridengine" })
        } else if is_site {
            ensure!(
                !is_shaped,
                "--slurm, --accounting, --nfs and --moosefs are for the throwaway cluster"
            );
            flags.site.into_target()?
        } else {
            Target::Throwaway { release, accounting, file_system }
        };
        Ok(Self { target, work, kafka: flags.kafka || is_on("KAFKA") })
    }
}

impl SiteFlags {
    fn into_target(self) -> Result<Target> {
        let low = self.low.context("a site's settings need --low")?;
        let placement = Placement {
            partition: self.partition.unwrap_or_else(|| low.clone()),
            low,
            high: self.high.context("a site's settings need --high")?,
            node_cpus: self.node_cpus.context("a site's settings need --node-cpus")?.get(),
            constraint: self.constraint,
            account: self.account,
        };
        Ok(Target::Site {
            placement,
            folder: self.folder.context("a site's settings need --folder")?,
        })
    }
}

/// The words by who reads them. Clap cannot pass on unknown flags that stand between its own.
#[derive(Default)]
struct Words {
    own: Vec<OsString>,
    for_tests: Vec<OsString>,
    /// What follows `--exec`, if that is given.
    command: Option<Vec<OsString>>,
}

impl Words {
    fn sort(words: Vec<OsString>) -> Self {
        let (flags, mut sorted, mut words) = (Flags::command(), Self::default(), words.into_iter());
        while let Some(word) = words.next() {
            let text = word.to_string_lossy().into_owned();
            let name = text.split('=').next().and_then(|name| name.strip_prefix("--"));
            match (text.as_str(), flags.get_arguments().find(|flag| flag.get_long() == name)) {
                ("--", _) => sorted.for_tests.extend(&mut words),
                ("--exec", _) => sorted.command = Some(words.by_ref().collect()),
                ("-h" | "--help", _) => sorted.own.push(word),
                (_, Some(flag)) => {
                    sorted.own.push(word);
                    if flag.get_action().takes_values()
                        && !flag.is_require_equals_set()
                        && !text.contains('=')
                    {
                        sorted.own.extend(words.next());
                    }
                }
                (_, None) => sorted.for_tests.push(word),
            }
        }
        sorted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words<T: for<'a> From<&'a str>>(line: &str) -> Vec<T> {
        line.split_whitespace().map(T::from).collect()
    }

    fn parse(line: &str) -> Result<Args> {
        Args::parse(words(line), |_| false)
    }

    #[test]
    fn what_is_not_known_goes_to_the_tests_wherever_it_stands() -> Result<()> {
        let args = parse("gc --only slurm --nocapture --slurm=sid --only=ssh --skip a -- --flux")?;
        let filter = Filter(words("gc --nocapture --skip a --flux"));
        assert_eq!(args.work, Work::Tests { only: words("slurm ssh"), filter });
        assert_eq!(
            args.target,
            Target::Throwaway {
                release: Some("sid".into()),
                accounting: false,
                file_system: FileSystem::Local
            }
        );
        Ok(())
    }

    #[test]
    fn everything_after_exec_is_the_commands() -> Result<()> {
        let args = parse("--flux --exec ls --help -- --kafka")?;
        let work = Work::Command { words: words("ls --help -- --kafka"), is_unprivileged: false };
        assert_eq!(args, Args { target: Target::Flux, work, kafka: false });
        Ok(())
    }

    #[test]
    fn variables_stand_for_flags() -> Result<()> {
        assert_eq!(Args::parse(Vec::new(), |_| true)?, parse("--kafka --accounting")?);
        Ok(())
    }

    #[test]
    fn a_sites_other_jobs_go_to_its_low_partition() -> Result<()> {
        let target = parse("--low l --high h --node-cpus 8 --folder /f --account a")?.target;
        let Target::Site { placement, folder } = target else { panic!("{target:?}") };
        assert_eq!((placement.partition.as_str(), placement.node_cpus), ("l", 8));
        assert_eq!((placement.account, folder), (Some("a".into()), "/f".into()));
        Ok(())
    }

    #[test]
    fn each_refusal_names_its_cause() {
        for (line, cause) in [
            ("--only", "--only"),
            ("--slurm buster", "trixie, sid"),
            ("--exec", "--exec needs a command"),
            ("gc --only ssh --exec true", "no use for: gc ssh"),
            ("--flux --accounting", "none of Slurm's settings"),
            ("--flux --low l", "none of Slurm's settings"),
            ("--low l --node-cpus 1 --folder f", "need --high"),
            ("--low l --high h --node-cpus 0 --folder f", "--node-cpus"),
            ("--low l --high h --node-cpus 1 --folder f --slurm sid", "for the throwaway cluster"),
        ] {
            let refusal = parse(line).unwrap_err().to_string();
            assert!(refusal.contains(cause), "{line}: {refusal}");
        }
    }
}
