//! A program to run as a job.

use std::{ffi::OsStr, sync::Arc};

use sendoff_job::CommandLine;
use serde_json::Value;

/// A program and its arguments. No shell is involved, so each word arrives as it is.
///
/// Wherever a `Command` is wanted, an array or a `Vec` of words will do.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::local(&folder)?;
/// let script = r#"echo "[$1, $RATE]" > "$SENDOFF_RESULT""#;
/// let command = sendoff::Command::new("sh").args(["-c", script, "-", "7"]).env("RATE", "0.5");
/// let output = executor.command(command)?.result()?;
/// assert_eq!(output.value, Some(serde_json::json!([7, 0.5])));
/// # anyhow::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "a command does nothing until it is submitted"]
pub struct Command {
    pub(crate) line: CommandLine,
    pub(crate) key: Option<String>,
    pub(crate) cache: Option<String>,
    /// The text of the sbatch script that it runs, which a job stores once.
    pub(crate) script: Option<Arc<[u8]>>,
}

impl Command {
    /// A program, by its path or by a name that is looked up in the job's `PATH`.
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self::from([program])
    }

    /// Adds an argument.
    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    /// Adds arguments.
    pub fn args(mut self, arguments: impl IntoIterator<Item: AsRef<OsStr>>) -> Self {
        arguments.into_iter().for_each(|word| self.line.push(word.as_ref()));
        self
    }

    /// Sets a variable for this command alone.
    ///
    /// Whoever can read the job's folder can read it; put secrets in [`Options::env`](crate::Options::env).
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.line.set(name.as_ref(), value.as_ref());
        self
    }

    /// Records what this command of an array was made from, for [`Array::inputs`](crate::Array::inputs).
    pub fn input(mut self, input: Value) -> Self {
        self.line.input = Some(input.to_string());
        self
    }

    /// Names the job, as [`Task::key`](crate::Task::key) does.
    pub fn key(mut self, key: impl Into<String>) -> Self {
        self.key = Some(key.into());
        self
    }

    /// Runs the command once for each `name`, as [`MapTask::cache`](crate::MapTask::cache) does.
    ///
    /// What is compared is its words, its variables, its [`input`](Self::input), and the options
    /// `cwd`, `env` and `input`. The files that it reads are not.
    pub fn cache(mut self, name: impl Into<String>) -> Self {
        self.cache = Some(name.into());
        self
    }
}

impl<Word: AsRef<OsStr>> FromIterator<Word> for Command {
    fn from_iter<Words: IntoIterator<Item = Word>>(words: Words) -> Self {
        Self { line: CommandLine::default(), key: None, cache: None, script: None }.args(words)
    }
}

impl<Word: AsRef<OsStr>, const N: usize> From<[Word; N]> for Command {
    fn from(words: [Word; N]) -> Self {
        words.into_iter().collect()
    }
}

impl<Word: AsRef<OsStr>, const N: usize> From<&[Word; N]> for Command {
    fn from(words: &[Word; N]) -> Self {
        words.iter().collect()
    }
}

impl<Word: AsRef<OsStr>> From<Vec<Word>> for Command {
    fn from(words: Vec<Word>) -> Self {
        words.into_iter().collect()
    }
}

impl<Word: AsRef<OsStr>> From<&[Word]> for Command {
    fn from(words: &[Word]) -> Self {
        words.iter().collect()
    }
}
