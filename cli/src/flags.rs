//! A flag for each field of `Options`. The SDK reads and checks the values, through serde.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use sendoff::{Executor, Options, Value};
use serde_json::{Map, json};

use crate::exit::{Error, Result};

/// How a flag's text becomes its field's value. The text is the value's name in the help.
#[derive(Clone, Copy)]
enum Takes {
    /// Nothing, or `=false` to undo a profile.
    Switch,
    Text(&'static str),
    Count,
    /// A count, with the type before it as sbatch allows.
    Gpus,
    /// One more element each time.
    List(&'static str),
    /// Several elements, with commas between those that are not in brackets.
    Commas(&'static str),
    /// Several exit codes, with commas between.
    Codes,
    /// One more element each time, which is itself options.
    Flags,
    /// Several elements, quoted as in a shell.
    Words,
    /// One more entry each time.
    Pairs(&'static str),
    /// Anything that names a job.
    Job,
    Jobs,
}
use Takes::*;

/// The field; its spellings, of which the first long one is shown; what it takes; and its help.
type Flag = (&'static str, &'static str, Takes, &'static str);

const TIME: Takes = Text("TIME");
const SIZE: Takes = Text("SIZE");
const SCRIPT: Takes = Text("SCRIPT");
const NAME: Takes = Text("NAME");

/// A flag is spelled as sbatch spells it, and its field's name works too.
#[rustfmt::skip]
const GROUPS: &[(&str, &[Flag])] = &[
    ("Resources and placement", &[
        ("name", "J job-name", NAME, "The job's name"),
        ("partition", "p", NAME, "The partition"),
        ("constraint", "C", Text("FEATURES"), "Features that the nodes must have"),
        ("timeout", "t time", TIME, "The limit of each attempt: 90 (minutes), 1-12:00:00, 2h30m, 45s"),
        ("cpus", "c cpus-per-task", Count, "CPUs for each rank"),
        ("memory", "mem", SIZE, "Memory on each node: 512M, 7G, 1.5GB"),
        ("memory_per_cpu", "mem-per-cpu", SIZE, "Memory for each CPU"),
        ("memory_per_gpu", "mem-per-gpu", SIZE, "Memory for each GPU"),
        ("gpus", "G", Gpus, "GPUs for the whole job"),
        ("gpus_per_node", "", Gpus, "GPUs on each node"),
        ("gpus_per_task", "", Gpus, "GPUs for each rank"),
        ("gpu_type", "", Text("TYPE"), "The type of those GPUs"),
        ("gres", "", Text("LIST"), "Generic resources on each node"),
        ("nodes", "N", Count, "Nodes"),
        ("tasks_per_node", "ntasks-per-node", Count, "Ranks on each node"),
        ("account", "A", NAME, "The account to charge"),
        ("qos", "q", NAME, "The quality of service"),
        ("reservation", "", NAME, "The reservation to run in"),
        ("nodelist", "w", Text("NODES"), "Nodes to run on"),
        ("exclude", "x", Text("NODES"), "Nodes to stay off"),
        ("exclusive", "", Switch, "Share no node"),
        ("comment", "", Text("TEXT"), "A note that the scheduler keeps"),
        ("mail_user", "", Text("ADDRESS"), "Who gets the scheduler's mail"),
        ("mail_type", "", Text("TYPES"), "When mail is sent, such as END,FAIL"),
        ("begin", "b", Text("WHEN"), "The earliest start, such as now+1hour"),
        ("hold", "H", Switch, "Wait until released"),
        ("licenses", "L", Commas("LICENSES"), "Licences or hierarchical resources, such as matlab:2,power:full"),
        ("components", "component", Flags, "A component of a heterogeneous job, as flags: '-N 2 --mem 4G'"),
        ("ignore_unsupported", "", Switch, "Go on without the options that the scheduler lacks"),
        ("sbatch", "", Pairs("NAME[=VALUE]"), "Any other sbatch option, by its long name"),
    ]),
    ("How the job runs", &[
        ("env", "", Pairs("NAME=VALUE"), "A variable, on top of your environment"),
        ("cwd", "D chdir", Text("DIR"), "The working directory"),
        ("setup", "", List("LINE"), "A bash line before the job, such as 'module load cuda'"),
        ("teardown", "", List("LINE"), "A bash line after each attempt"),
        ("node_prolog", "", SCRIPT, "Bash to run on each node before its ranks"),
        ("node_epilog", "", SCRIPT, "Bash to run on each node after its ranks, however they ended"),
        ("rank_prolog", "", SCRIPT, "Bash to run before each rank"),
        ("rank_epilog", "", SCRIPT, "Bash to run after each rank"),
        ("hook_timeout", "", TIME, "The limit of each prolog and epilog [default: 5m]"),
        ("launcher", "", Words, "Words before the command, such as 'apptainer exec image.sif'"),
        ("srun_args", "", Words, "More arguments for srun"),
        ("no_srun", "", Switch, "Do without srun, for a command that calls mpirun or srun"),
        ("merge_stderr", "", Switch, "One log for both streams"),
        ("snapshot", "", List("PATH"), "Run a copy of this file or folder, so that later edits do not reach the job"),
        ("codec", "", NAME, "The encoding of a closure's values; commands do not use it"),
    ]),
    ("Interruptions", &[
        ("resumable", "", Switch, "The command saves in $SENDOFF_DIR when signalled, and resumes from there"),
        ("stop_signal", "", Text("SIGNAL"), "What tells it to save and exit; with another than TERM, it starts with TERM ignored [default: TERM]"),
        ("checkpoint_interval", "", TIME, "The time between a closure's periodic saves"),
        ("warning_lead", "", TIME, "How long before its limit it is signalled [default: 90s]"),
        ("max_timeouts", "", Count, "Requeues at the time limit [default: 3]"),
        ("max_requeues", "", Count, "Preemptions and node failures that it survives [default: any preemptions, 5 node failures]"),
        ("retries", "", Count, "Further tries after a failure"),
        ("requeue_on_exit", "", Codes, "Exit codes after which it is requeued"),
        ("hold_on_exit", "", Codes, "Exit codes after which it is requeued and held"),
        ("max_exit_requeues", "", Count, "Requeues for those codes [default: 10]"),
        ("resume_from", "", Job, "Start from what this job saved"),
    ]),
    ("Sweeps and pipelines", &[
        ("workers", "", Count, "Pack the items into this many scheduler jobs"),
        ("slots", "", Count, "Items that each worker runs at once"),
        ("max_running", "", Count, "The most scheduler jobs that run at once"),
        ("max_jobs", "", Count, "The most scheduler jobs to queue [default: 10000]"),
        ("after", "", Jobs, "Start once this job has completed; fail if it does not"),
        ("after_any", "", Jobs, "Start once this job has ended in any way"),
        ("max_pending", "", TIME, "Fail the job if it has not started in this time"),
    ]),
    ("Slurm's records in Kafka, in a build with the feature `kafka`", &[
        ("kafka_brokers", "", Commas("HOST:PORT,..."), "The site's brokers, so that whoever waits hears of changes at once"),
        ("kafka_topics", "", Commas("TOPICS"), "The topics that Slurm publishes to"),
    ]),
];

fn flags() -> impl Iterator<Item = &'static Flag> {
    GROUPS.iter().flat_map(|(_, flags)| *flags)
}

/// The options that were given as flags.
#[derive(Clone, Default)]
pub struct OptionFlags(Map<String, Value>);

impl OptionFlags {
    fn of_line(line: &str) -> Result<Self, String> {
        let command = Command::new("").no_binary_name(true).disable_help_flag(true);
        let matches = Self::augment_args(command).try_get_matches_from(words(line)?);
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|why| {
            why.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
        })
    }

    /// The options, with the jobs that they name looked up in the executor's folder.
    pub fn resolve(&self, executor: &Executor) -> Result<Options> {
        let mut fields = self.0.clone();
        for (field, ..) in flags().filter(|(_, _, takes, _)| matches!(takes, Job | Jobs)) {
            let named = match fields.get_mut(*field) {
                Some(Value::Array(several)) => several.as_mut_slice(),
                Some(one) => std::slice::from_mut(one),
                None => continue,
            };
            for job in named {
                *job = json!(executor.find(job.as_str().unwrap_or_default())?.id());
            }
        }
        serde_json::from_value(fields.into()).map_err(Error::usage)
    }
}

/// The fields that one use of a flag sets.
fn parse(&(field, _, takes, _): &Flag, text: &str) -> Result<Value, String> {
    let fields = match takes {
        Switch => json!({ field: text.parse::<bool>().map_err(|_| "give true or false")? }),
        Text(_) | Job => json!({ field: text }),
        Count => json!({ field: count(text)? }),
        List(_) | Jobs => json!({ field: [text] }),
        Commas(_) => json!({ field: between_commas(text).collect::<Vec<_>>() }),
        Codes => json!({ field: between_commas(text).map(count).collect::<Result<Vec<_>, _>>()? }),
        Flags => json!({ field: [OptionFlags::of_line(text)?.0] }),
        Words => json!({ field: words(text)? }),
        Pairs(form) => match text.split_once('=') {
            Some((name, value)) => json!({ field: { name.trim_start_matches("--"): value } }),
            None if form.ends_with(']') => json!({ field: { text.trim_start_matches("--"): "" } }),
            None => return Err(format!("write it as {form}")),
        },
        Gpus => match text.rsplit_once(':') {
            Some((kind, number)) => json!({ field: count(number)?, "gpu_type": kind }),
            None => json!({ field: count(text)? }),
        },
    };
    if !matches!(takes, Job | Jobs) {
        serde_json::from_value::<Options>(fields.clone())
            .map(drop)
            .map_err(|why| why.to_string())?;
    }
    Ok(fields)
}

fn words(text: &str) -> Result<Vec<String>, &'static str> {
    shlex::split(text).ok_or("a quote is not closed")
}

fn between_commas(text: &str) -> impl Iterator<Item = &str> {
    let mut is_bracketed = false;
    let separates = move |character| {
        is_bracketed = character == '[' || is_bracketed && character != ']';
        character == ',' && !is_bracketed
    };
    text.split(separates).map(str::trim).filter(|element| !element.is_empty())
}

fn count(text: &str) -> Result<u64, &'static str> {
    text.trim().parse().map_err(|_| "give a whole number, such as 4")
}

fn argument(flag: &'static Flag) -> Arg {
    let &(field, spellings, takes, help) = flag;
    let own = field.replace('_', "-");
    let (shorts, longs): (Vec<&str>, Vec<&str>) =
        spellings.split_whitespace().partition(|spelling| spelling.len() == 1);
    let mut longs = longs.into_iter().map(String::from).chain([own]);
    let argument = Arg::new(field)
        .long(longs.next().unwrap_or_default())
        .aliases(longs)
        .short(shorts.first().and_then(|short| short.chars().next()))
        .help(help)
        .action(ArgAction::Append)
        .value_parser(move |text: &str| parse(flag, text));
    match takes {
        Switch => argument
            .num_args(0..=1)
            .require_equals(true)
            .default_missing_value("true")
            .value_name("BOOL"),
        Text(name) | List(name) | Commas(name) => argument.value_name(name),
        Pairs(form) => argument.value_name(form).allow_hyphen_values(field == "sbatch"),
        Count => argument.value_name("N"),
        Gpus => argument.value_name("[TYPE:]N"),
        Words => argument.value_name("WORDS").allow_hyphen_values(true),
        Flags => argument.value_name("FLAGS").allow_hyphen_values(true),
        Codes => argument.value_name("CODES"),
        Job | Jobs => argument.value_name("ID"),
    }
}

impl Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(GROUPS.iter().flat_map(|(heading, flags)| {
            flags.iter().map(move |flag| argument(flag).help_heading(heading))
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for OptionFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Self::default();
        given.update_from_arg_matches(matches).map(|()| given)
    }

    /// Lists and maps grow with each use. For any other flag the last use counts, as in sbatch.
    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let uses = flags().filter_map(|(field, ..)| matches.get_many::<Value>(field)).flatten();
        for (field, value) in uses.filter_map(Value::as_object).flatten() {
            match (self.0.entry(field).or_insert(Value::Null), value.clone()) {
                (Value::Array(all), Value::Array(more)) => all.extend(more),
                (Value::Object(all), Value::Object(more)) => all.extend(more),
                (earlier, later) => *earlier = later,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, time::Duration};

    use clap::CommandFactory;
    use sendoff::{Memory, Signal};

    use super::*;

    fn read(line: &str) -> Result<Options, String> {
        Ok(serde_json::from_value(OptionFlags::of_line(line)?.0.into()).unwrap())
    }

    #[test]
    fn every_field_of_options_has_a_flag() {
        let refusal = serde_json::from_value::<Options>(json!({ "?": 0 })).unwrap_err().to_string();
        let fields: BTreeSet<&str> = refusal.split('`').skip(3).step_by(2).collect();
        let cli = crate::Cli::command();
        let global =
            cli.get_arguments().map(|flag| flag.get_id().as_str()).filter(|id| fields.contains(id));
        let flags: BTreeSet<&str> = flags().map(|(field, ..)| *field).chain(global).collect();
        assert_eq!(fields, flags, "add a line to GROUPS for each new field");
    }

    #[test]
    fn no_two_flags_of_a_verb_clash() {
        crate::Cli::command().debug_assert();
    }

    #[test]
    fn sbatchs_spellings_and_the_fields_names_agree() {
        let expected =
            Options::new().name("x").partition("low").constraint("a|b").nodelist("n[1-2]");
        let expected =
            expected.timeout(Duration::from_secs(5400)).cpus(4).memory(Memory::mib(1536));
        let expected = expected.nodes(2).tasks_per_node(3).gpus(2).gpu_type("a100").hold(true);
        for line in [
            "-J x -p low -C 'a|b' -w n[1-2] -t 90 -c4 --mem=1536 -N 2 --ntasks-per-node 3 -G a100:2 -H",
            "--name x --partition low --constraint 'a|b' --nodelist n[1-2] --timeout 1h30m --cpus 4 \
             --memory 1.5GB --nodes 2 --tasks-per-node 3 --gpus 2 --gpu-type a100 --hold",
        ] {
            assert_eq!(read(line).unwrap(), expected);
        }
    }

    #[test]
    fn lists_grow_and_the_last_single_value_counts() {
        let line = "--env A=b=c --env D= --sbatch --nice=5 --sbatch no-requeue --setup 'a b' --setup c \
                    --srun-args '--label -K' --launcher \"env 'X=a b'\" -c 1 -c 2 --exclusive=false \
                    --stop-signal usr1";
        let expected = Options::new().env("A", "b=c").env("D", "").sbatch("nice", "5");
        let expected = expected.sbatch("no-requeue", "").setup("a b").setup("c").cpus(2);
        let expected = expected.srun_args(["--label", "-K"]).launcher(["env", "X=a b"]);
        assert_eq!(read(line).unwrap(), expected.exclusive(false).stop_signal(Signal::USR1));
    }

    #[test]
    fn licences_codes_and_components_are_lists() {
        let line = "-L 'a:2,b:1[x=1,y=2]' -L c --requeue-on-exit 3,4 --component '-N 2 -c 3' --component=-c1";
        let licenses = ["a:2", "b:1[x=1,y=2]", "c"].map(|text| text.parse().unwrap());
        let expected = Options::new().licenses(licenses).requeue_on_exit([3, 4]);
        let expected = expected.component(Options::new().nodes(2).cpus(3));
        assert_eq!(read(line).unwrap(), expected.component(Options::new().cpus(1)));
    }

    #[test]
    fn a_wrong_value_is_refused_by_its_flag() {
        for (line, said) in [
            ("-t 1.5", "'--time <TIME>': \"1.5\" is not a time"),
            ("--mem 1,5G", "'--mem <SIZE>': \"1,5G\" is not an amount"),
            ("-N 1-2", "'--nodes <N>': give a whole number"),
            ("-c 99999999999", "'--cpus-per-task <N>'"),
            ("--env A", "write it as NAME=VALUE"),
        ] {
            let refusal = read(line).unwrap_err();
            assert!(refusal.contains(said), "{refusal}");
        }
    }
}
