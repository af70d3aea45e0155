//! The checks of one option's value. Each row of the table names one, and gives it the option's name.

use std::{
    fmt::Display,
    path::{Path, PathBuf},
};

use sendoff_store::{Result, err};

pub use crate::license::validate as licenses;
use crate::{Memory, Numbers, Signal, row::TextMap};

/// A hook is one argument of bash, and the kernel takes none of 128 KiB.
const MAX_HOOK_BYTES: usize = 64 << 10;
/// bash starts every job, and gives these variables values of its own.
const SHELL_VARIABLES: &str = "_ BASH BASHOPTS BASHPID BASH_ARGV0 BASH_COMMAND BASH_COMPAT \
    BASH_EXECUTION_STRING BASH_MONOSECONDS BASH_SUBSHELL BASH_VERSINFO BASH_VERSION BASH_XTRACEFD \
    COMP_WORDBREAKS EPOCHREALTIME EPOCHSECONDS HISTCMD IFS LINENO OLDPWD OPTERR OPTIND PIPESTATUS PPID \
    PS1 PS2 PS4 PWD RANDOM SHELLOPTS SHLVL SRANDOM";
/// A scheduler may drop a variable with a longer name, and say nothing.
const MAX_NAME_BYTES: usize = 255;
/// The kernel takes no longer `NAME=VALUE`, with its terminator.
const MAX_ENTRY_BYTES: usize = 128 << 10;

/// The error that refuses `option`. `why` continues the sentence "the option NAME".
pub fn refuse(option: &str, why: impl Display) -> Result<()> {
    Err(err!("the option {option} {why}"))
}

fn refuse_if(is_wrong: bool, option: &str, why: impl Display) -> Result<()> {
    if is_wrong { refuse(option, why) } else { Ok(()) }
}

pub fn any<T>(_: &str, _: &T) -> Result<()> {
    Ok(())
}

const IS_ZERO: &str = "is zero; give more than that, or leave it unset for the default";

pub fn positive<T: Default + PartialEq>(option: &str, value: &T) -> Result<()> {
    refuse_if(*value == T::default(), option, IS_ZERO)
}

pub fn size(option: &str, memory: &Memory) -> Result<()> {
    let why = "is zero; give more than that, or for all of a node's memory set sbatch mem=0";
    refuse_if(memory.as_bytes() == 0, option, why)
}

/// Refuses text that has a control character, which could end a line of a job's script.
pub fn plain_text(option: &str, text: &str) -> Result<()> {
    match text.chars().find(|c| c.is_control()) {
        Some('\n') => refuse(option, format_args!("holds a newline in {text:?}; remove it")),
        Some(c) => refuse(option, format_args!("holds the control character {c:?}; remove it")),
        None => Ok(()),
    }
}

/// Accepts one line of text that is not blank.
pub fn label(option: &str, text: &str) -> Result<()> {
    refuse_if(text.trim().is_empty(), option, "is empty; leave it unset instead")?;
    plain_text(option, text)
}

pub fn destination(option: &str, text: &str) -> Result<()> {
    label(option, text)?;
    let why = "is not one destination; give user@host, and put ssh's options in ~/.ssh/config";
    refuse_if(text.starts_with('-') || text.contains(' '), option, why)
}

pub fn gpu_type(option: &str, text: &str) -> Result<()> {
    label(option, text)?;
    let why = "holds more than a type; give one such as a100, and the count in gpus";
    refuse_if(text.contains([':', ',']), option, why)
}

pub fn words(option: &str, words: &[String]) -> Result<()> {
    words.iter().try_for_each(|word| plain_text(option, word))
}

pub fn command(option: &str, line: &[String]) -> Result<()> {
    words(option, line)?;
    let why = "starts with an empty word; start it with a program";
    refuse_if(line.first().is_some_and(String::is_empty), option, why)
}

pub fn shell_lines(option: &str, lines: &[String]) -> Result<()> {
    lines.iter().try_for_each(|line| {
        refuse_if(line.contains('\n'), option, "holds a newline; add each line by itself")?;
        plain_text(option, &line.replace('\t', " "))
    })
}

pub fn hook(option: &str, script: &str) -> Result<()> {
    refuse_if(script.contains('\0'), option, "holds a zero byte; remove it")?;
    let why = "is longer than 64 KiB; put it in a file, and call that";
    refuse_if(script.len() > MAX_HOOK_BYTES, option, why)
}

pub fn path(option: &str, path: &Path) -> Result<()> {
    match path.to_str() {
        Some("") => refuse(option, "holds an empty path; name a file or folder"),
        Some(text) => plain_text(option, text),
        None => refuse(option, format_args!("holds {path:?}, which is not UTF-8; rename it")),
    }
}

pub fn paths(option: &str, paths: &[PathBuf]) -> Result<()> {
    paths.iter().try_for_each(|one| path(option, one))
}

pub fn numbers(option: &str, text: &str) -> Result<()> {
    match text.parse::<Numbers>() {
        Ok(numbers) => refuse_if(numbers.max_running == Some(0), option, "has %0; give more"),
        Err(why) => refuse(option, format_args!("is wrong: {why}")),
    }
}

pub fn open_mode(option: &str, mode: &str) -> Result<()> {
    let why = format!("is {mode:?}; give append or truncate");
    refuse_if(!matches!(mode, "append" | "truncate"), option, why)
}

pub fn exit_codes(option: &str, codes: &[u8]) -> Result<()> {
    refuse_if(codes.contains(&0), option, "holds 0, which is success; give codes from 1 to 255")
}

pub fn catchable(option: &str, signal: &Signal) -> Result<()> {
    let why = format!("is {signal}, which no program can catch; choose one such as TERM or USR1");
    refuse_if(matches!(*signal, Signal::KILL | Signal::STOP), option, why)
}

/// Refuses a variable that would not reach the job as it is.
pub fn variables(option: &str, variables: &TextMap) -> Result<()> {
    for (name, value) in variables {
        let is_name = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            && name.starts_with(|first: char| !first.is_ascii_digit())
            && name.len() <= MAX_NAME_BYTES;
        let why = if !is_name {
            format!(
                "sets {name:?}, which is no variable's name; use up to {MAX_NAME_BYTES} letters, \
                 digits and _, and no digit first"
            )
        } else if name.starts_with("sendoff_") || SHELL_VARIABLES.split(' ').any(|it| it == name) {
            format!("sets {name}, which the job's shell would change; choose another name")
        } else if value.contains('\0') {
            format!("gives {name} a zero byte; remove or encode it")
        } else if name.len() + value.len() + 2 > MAX_ENTRY_BYTES {
            format!("gives {name} 128 KiB or more with its name; pass such data in a file")
        } else {
            continue;
        };
        return refuse(option, why);
    }
    Ok(())
}
