//! The flags that the table of options describes. The SDK reads and checks the values, through serde.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use sendoff::{
    __private::{FlagValue, FlagValue::*, OPTIONS, OptionFlag, OptionRow},
    Executor, Options, Value,
};
use serde_json::{Map, json};

use crate::{CliError, Result};

fn flags() -> impl Iterator<Item = (&'static OptionRow, OptionFlag)> {
    OPTIONS.iter().filter_map(|row| Some((row, row.flag?)))
}

/// The options that were given as flags.
#[derive(Clone, Default, serde::Deserialize)]
#[serde(try_from = "Map<String, Value>")]
pub struct OptionFlags(Map<String, Value>);

/// Keywords are as in `sendoff.toml`, and one that is given as text is read as its flag would be.
impl TryFrom<Map<String, Value>> for OptionFlags {
    type Error = String;

    fn try_from(keywords: Map<String, Value>) -> Result<Self, String> {
        let mut fields = Map::new();
        for (name, value) in keywords {
            if !OPTIONS.iter().any(|row| row.name == name) {
                return Err(unknown(&name));
            }
            let takes = flags().find(|(row, _)| row.name == name).map(|(_, flag)| flag.value);
            let own = match (takes, value) {
                (Some(takes), Value::String(text)) => parse(&name, takes, &text),
                (Some(OneJob | Jobs), value) => Ok(json!({ &name: value })),
                (_, value) => {
                    let own = json!({ &name: value });
                    serde_json::from_value::<Options>(own.clone())
                        .map(|_| own)
                        .map_err(|why| why.to_string())
                }
            };
            let own = own.map_err(|why| format!("the option {name}: {why}"))?;
            fields.extend(own.as_object().cloned().into_iter().flatten());
        }
        Ok(Self(fields))
    }
}

fn unknown(name: &str) -> String {
    let spelt_as =
        |name: &str| flags().find(|(_, flag)| flag.spellings.split(' ').any(|it| it == name));
    let spelt = spelt_as(&name.replace('_', "-"));
    let within =
        flags().filter(|(row, _)| name.contains(row.name)).max_by_key(|(row, _)| row.name.len());
    let alike =
        flags().find(|(row, _)| name.get(..5).is_some_and(|start| row.name.starts_with(start)));
    match spelt.or(within).or(alike).or_else(|| spelt_as(name.split('_').next()?)) {
        Some((row, _)) => format!("there is no option {name}; did you mean {}?", row.name),
        None => format!("there is no option {name}; `sendoff submit --help` lists them"),
    }
}

impl OptionFlags {
    fn of_line(line: &str) -> Result<Self, String> {
        let command = Command::new("").no_binary_name(true).disable_help_flag(true);
        let matches = Self::augment_args(command).try_get_matches_from(words(line)?);
        matches.and_then(|matches| Self::from_arg_matches(&matches)).map_err(|why| {
            why.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ").into()
        })
    }

    /// Each layer overrides those before it.
    pub fn resolve_all(layers: &[Self], executor: &Executor) -> Result<Options> {
        layers.iter().try_fold(Options::new(), |all, next| Ok(all.merge(next.resolve(executor)?)))
    }

    /// The options, with the jobs that they name looked up in the executor's folder.
    pub fn resolve(&self, executor: &Executor) -> Result<Options> {
        let mut fields = self.0.clone();
        for (row, _) in flags().filter(|(_, flag)| matches!(flag.value, OneJob | Jobs)) {
            let named = match fields.get_mut(row.name) {
                Some(Value::Array(several)) => several.as_mut_slice(),
                Some(one) => std::slice::from_mut(one),
                None => continue,
            };
            for job in named {
                *job = json!(executor.find(job.as_str().unwrap_or_default())?.id());
            }
        }
        serde_json::from_value(fields.into()).map_err(CliError::usage)
    }
}

/// The fields that one use of a flag sets.
fn parse(field: &str, takes: FlagValue, text: &str) -> Result<Value, String> {
    let fields = match takes {
        Switch if field == "exclusive" && ["user", "mcs", "topo"].contains(&text) => {
            json!({ "sbatch": { field: text } })
        }
        Switch => json!({ field: text.parse::<bool>().map_err(|_| "give true or false")? }),
        Text(_) | Joined(_) | OneJob => json!({ field: text }),
        Count => json!({ field: count(text)? }),
        List(_) | Jobs => json!({ field: [text] }),
        Commas(_) => json!({ field: between_commas(text).collect::<Vec<_>>() }),
        Codes => json!({ field: between_commas(text).map(count).collect::<Result<Vec<_>, _>>()? }),
        Flags => json!({ field: [OptionFlags::of_line(text)?.0] }),
        Words => json!({ field: words(text)? }),
        Pairs | LongOptions => match text.split_once('=') {
            Some((name, value)) => json!({ field: { name.trim_start_matches("--"): value } }),
            None if matches!(takes, LongOptions) => {
                json!({ field: { text.trim_start_matches("--"): "" } })
            }
            None => return Err("write it as NAME=VALUE".into()),
        },
        Gpus => match text.rsplit_once(':') {
            Some((kind, number)) => json!({ field: count(number)?, "gpu_type": kind }),
            None => json!({ field: count(text)? }),
        },
    };
    if !matches!(takes, OneJob | Jobs) {
        _ = serde_json::from_value::<Options>(fields.clone()).map_err(|why| why.to_string())?;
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

fn argument((row, flag): (&'static OptionRow, OptionFlag)) -> Arg {
    let (field, OptionFlag { spellings, value: takes, help }) = (row.name, flag);
    let own = field.replace('_', "-");
    let (shorts, longs): (Vec<&str>, Vec<&str>) =
        spellings.split_whitespace().partition(|spelling| spelling.len() == 1);
    let mut longs = longs.into_iter().map(String::from).chain([own]);
    let argument = Arg::new(field)
        .long(longs.next().unwrap_or_default())
        .aliases(longs)
        .short(shorts.first().and_then(|short| short.chars().next()))
        .help(help)
        .help_heading(row.group)
        .action(ArgAction::Append)
        .value_parser(move |text: &str| parse(field, takes, text));
    match takes {
        Switch => {
            let optional = argument.num_args(0..=1).require_equals(true);
            optional.default_missing_value("true").value_name("BOOL")
        }
        Text(name) | List(name) | Commas(name) | Joined(name) => argument.value_name(name),
        Pairs => argument.value_name("NAME=VALUE"),
        LongOptions => argument.value_name("NAME[=VALUE]").allow_hyphen_values(true),
        Count => argument.value_name("N"),
        Gpus => argument.value_name("[TYPE:]N"),
        Words => argument.value_name("WORDS").allow_hyphen_values(true),
        Flags => argument.value_name("FLAGS").allow_hyphen_values(true),
        Codes => argument.value_name("CODES"),
        OneJob | Jobs => argument.value_name("ID"),
    }
}

impl Args for OptionFlags {
    fn augment_args(command: Command) -> Command {
        command.args(flags().map(argument))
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

    /// Lists and maps grow with each use. For any other flag the last use counts.
    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        let uses = flags().filter_map(|(row, _)| matches.get_many::<Value>(row.name)).flatten();
        for (field, value) in uses.filter_map(Value::as_object).flatten() {
            let is_joined =
                flags().any(|(row, flag)| row.name == field && matches!(flag.value, Joined(_)));
            match (self.0.entry(field).or_insert(Value::Null), value.clone()) {
                (Value::String(all), Value::String(more)) if is_joined => {
                    *all += &format!(",{more}")
                }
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
        // `--array` is among the flags of a sweep.
        let flags = flags().map(|(row, _)| row.name).chain(global).chain(["array"]);
        let flags: BTreeSet<&str> = flags.collect();
        assert_eq!(fields, flags, "give each row of the table of options a flag");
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
    fn a_value_that_sbatch_takes_means_the_same() {
        let line = "--mail-type BEGIN --mail-type FAIL --exclusive=user -t UNLIMITED";
        let expected = Options::new().mail_type("BEGIN,FAIL").sbatch("exclusive", "user");
        assert_eq!(read(line).unwrap(), expected.timeout(Duration::MAX));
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
