//! A program as a job's task, and what it gives back.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use sendoff_store::{Fingerprint, Result, error, json};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// The kernel's limit on one argument or variable, with its terminator.
const MAX_WORD_BYTES: usize = 128 << 10;

/// A command as it is stored.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CommandLine {
    argv: Vec<ByteBuf>,
    env: Vec<(ByteBuf, ByteBuf)>,
    /// JSON text, which either codec can carry.
    pub input: Option<String>,
    /// True if the first word stands for the job's copy of an sbatch script.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_script: bool,
}

fn bytes(text: &OsStr) -> ByteBuf {
    text.as_bytes().to_vec().into()
}

impl CommandLine {
    pub fn push(&mut self, word: &OsStr) {
        self.argv.push(bytes(word));
    }

    pub fn set(&mut self, name: &OsStr, value: &OsStr) {
        self.env.push((bytes(name), bytes(value)));
    }

    pub fn argv(&self) -> impl Iterator<Item = OsString> {
        self.argv.iter().map(|word| OsStr::from_bytes(word).to_owned())
    }

    pub fn env(&self) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        self.env.iter().map(|(name, value)| (OsStr::from_bytes(name), OsStr::from_bytes(value)))
    }

    pub fn with_argv(&self, words: &[OsString]) -> Self {
        Self { argv: words.iter().map(|word| bytes(word)).collect(), ..self.clone() }
    }

    /// What tells this command from another. The order of its variables and of its row's fields does not.
    pub fn fingerprint(&self) -> Result<Fingerprint> {
        let row = self.input.as_ref().and_then(|row| json::parse(row.as_bytes()).ok());
        Fingerprint::of(&(&self.argv, BTreeMap::from_iter(self.env.iter().cloned()), row))
    }

    /// The words, for people to read.
    pub fn words(&self) -> Vec<String> {
        self.argv.iter().map(|word| String::from_utf8_lossy(word).into_owned()).collect()
    }

    /// Refuses what no process could be started with.
    pub fn validate(&self) -> Result<()> {
        let mut words =
            self.argv.iter().chain(self.env.iter().flat_map(|(name, value)| [name, value]));
        let why = if self.argv.first().is_none_or(|program| program.is_empty()) {
            "a command is empty; give a program, and then its arguments"
        } else if words.clone().any(|word| word.contains(&0)) {
            "a command has a zero byte in an argument or a variable; pass such data in a file"
        } else if words.any(|word| word.len() >= MAX_WORD_BYTES) {
            "a command has an argument or a variable of 128 KiB or more; pass such data in a file"
        } else if self.env.iter().any(|(name, _)| name.is_empty() || name.contains(&b'=')) {
            "a command has a variable whose name is empty or holds `=`; rename it"
        } else {
            return Ok(());
        };
        Err(error::invalid(why))
    }
}

/// The result of a command that succeeded. What it printed is in the job's logs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Output {
    /// Its exit code: 0, unless it wrote its result and was then stopped.
    pub code: i32,
    /// The JSON that it wrote to the file `$SENDOFF_RESULT`, if it did.
    pub value: Option<serde_json::Value>,
}

/// A free function, so that it stays out of the public API.
pub fn output(code: i32, value: Option<serde_json::Value>) -> Output {
    Output { code, value }
}
