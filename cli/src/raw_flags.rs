//! sbatch's options that sendoff has no row for. Each is a hidden flag for `--sbatch NAME=VALUE`.

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use sendoff::{
    __private::{
        OPTIONS, is_reserved,
        spellings::{self, Spelling, Takes},
    },
    Options,
};

use crate::{CliError, Result, tips};

/// `--profile` is a flag of every verb, and the others have no meaning for a job of sendoff's.
const LEFT_OUT: [&str; 3] = ["profile", "verbose", "external"];

fn all() -> impl Iterator<Item = Spelling> {
    let has_a_row = |long: &str| {
        OPTIONS.iter().any(|row| {
            let spellings = row.flag.map_or("", |flag| flag.spellings);
            row.name.replace('_', "-") == long || spellings.split(' ').any(|own| own == long)
        })
    };
    spellings::all().filter(move |option| {
        !has_a_row(option.long) && !is_reserved(option.long) && !LEFT_OUT.contains(&option.long)
    })
}

#[derive(Clone, Default)]
pub struct RawFlags(Vec<(&'static str, String)>);

impl RawFlags {
    /// For a plain command, a flag that sendoff has a better way for is refused with that way.
    pub fn options(&self, has_script: bool) -> Result<Options> {
        self.0.iter().try_fold(Options::new(), |options, (name, value)| {
            match tips::instead_of(&format!("--{name}")).filter(|_| !has_script) {
                Some(tip) => {
                    Err(CliError::usage(format!("--{name} is for --script\n  tip: {tip}")))
                }
                None => Ok(options.sbatch(*name, value)),
            }
        })
    }
}

fn argument(Spelling { long, short, takes }: Spelling) -> Arg {
    let argument = Arg::new(long).long(long).short(short).hide(true).action(ArgAction::Append);
    match takes {
        Takes::Value => argument,
        Takes::Nothing => argument.num_args(0).default_missing_value(""),
        Takes::OptionalValue => {
            argument.num_args(0..=1).require_equals(true).default_missing_value("")
        }
    }
}

impl Args for RawFlags {
    fn augment_args(command: Command) -> Command {
        command.args(all().map(argument))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for RawFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let last = |Spelling { long, .. }| {
            Some((long, matches.get_many::<String>(long)?.next_back()?.clone()))
        };
        Ok(Self(all().filter_map(last).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|more| self.0.extend(more.0))
    }
}
