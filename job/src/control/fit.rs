//! Fitting an executor's settings to one job, once it is known what kind of work that is.

use std::path::Path;

use sendoff_backend::{Numbers, Settings};
use sendoff_store::{Result, bail};

use crate::{Contents, Shape};

/// squeue shows 8 characters unless it is asked for more.
const MAX_NAME_CHARACTERS: usize = 64;

pub(super) fn numbers(options: &Settings) -> Option<Numbers> {
    options.array.as_ref()?.parse().ok()
}

/// Refuses settings that work of this shape and length cannot honour.
pub(super) fn check(options: &Settings, shape: Shape, len: u64) -> Result<()> {
    let for_commands = ["output", "error", "input", "open_mode", "array"];
    let misplaced = options.names().into_iter().find(|name| for_commands.contains(name));
    if let Some(name) = misplaced.filter(|_| !shape.is_command()) {
        bail!("the option {name} is for commands, and this is a closure; unset it");
    } else if options.tasks() > options.ranks() && !shape.is_command() {
        bail!(
            "the option no_srun cannot start the ranks of nodes, tasks_per_node or components \
             for a closure; unset it"
        );
    }
    if options.labels_lines() && !shape.is_command() {
        sendoff_store::warn!(
            "srun's --label does not reach a closure; each rank has a log of its own"
        );
    }
    match numbers(options).map(|numbers| numbers.len as u64) {
        Some(count) if !shape.is_array() || count != len => bail!(
            "the option array has {count} numbers, and the job has {len} commands; give an array \
             with one command for each number"
        ),
        _ => Ok(()),
    }
}

/// Fills in what follows from other options.
pub(super) fn complete(options: &mut Settings, shape: Shape) {
    let slots = options.slots.filter(|_| shape.is_array()).unwrap_or(1);
    match options.gpus_per_slot {
        Some(each) if !options.asks_for_gpus() => options.gpus = Some(each.saturating_mul(slots)),
        None if slots > 1 && options.asks_for_gpus() => sendoff_store::warn!(
            "the {slots} slots of a worker share all of its GPUs, and most programs take the \
             first; set gpus_per_slot to give each its own"
        ),
        _ => {}
    }
    if !shape.is_array() {
        // One executor serves maps and single jobs alike, so its workers are for maps only.
        (options.workers, options.slots, options.gpus_per_slot) = (None, None, None);
    }
    let throttle = numbers(options).and_then(|numbers| numbers.max_running);
    options.max_running = options.max_running.or(throttle);
}

/// The job's key, or what its command runs, or the name of the program that holds its closure.
pub(super) fn default_name(key: Option<&str>, contents: &Contents) -> Option<String> {
    // Inside a job, the program is a snapshot and has a hash for its name.
    let is_a_name =
        |name: &&str| name.len() != 32 || name.contains(|c: char| !c.is_ascii_hexdigit());
    let own = || Some(contents.program.as_deref().map(file_name).filter(is_a_name)?.to_owned());
    let subject = || contents.command.as_deref().map_or_else(own, subject);
    let name = key.map(String::from).or_else(subject)?;
    let name = name.chars().filter(|c| !c.is_control()).take(MAX_NAME_CHARACTERS);
    Some(name.collect()).filter(|name: &String| !name.trim().is_empty())
}

fn file_name(path: &str) -> &str {
    Path::new(path).file_name().and_then(|name| name.to_str()).unwrap_or(path)
}

/// The script, module or program that a command is about, behind interpreters and wrappers.
fn subject(command: &[String]) -> Option<String> {
    const GO_BETWEENS: &str = "bash sh zsh env time timeout nice exec srun mpirun mpiexec uv conda \
        mamba micromamba pixi poetry run torchrun accelerate launch python Rscript julia perl node";
    const SCRIPTS: [&str; 6] = [".py", ".sh", ".R", ".jl", ".pl", ".ipynb"];
    let is_go_between = |word: &str| {
        let name = file_name(word).trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        GO_BETWEENS.split(' ').any(|known| known == name)
    };
    let first = command.first()?;
    if !is_go_between(first) {
        return Some(file_name(first).into());
    }
    let words = command.iter().flat_map(|word| word.split([' ', '\n', ';', '|', '&']));
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).collect();
    let is_script = |word: &str| SCRIPTS.iter().any(|end| word.ends_with(end));
    let named = words.windows(2).find(|pair| is_script(pair[1]) || pair[0] == "-m");
    let is_program = |word: &&str| {
        let is_plain = |c: char| c.is_alphanumeric() || "._-/".contains(c);
        let name = file_name(word);
        !is_go_between(word) && name.starts_with(char::is_alphabetic) && word.chars().all(is_plain)
    };
    // Python's `-c` is followed by code, whose first word says nothing.
    let before_code = words.iter().take_while(|word| !file_name(word).starts_with("python"));
    let word = named.map(|pair| pair[1]).or(before_code.copied().find(is_program));
    Some(file_name(word.unwrap_or(first)).into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_command_is_named_after_what_it_runs() {
        for (command, name) in [
            ("./bin/simulate in.py", "simulate"),
            ("python3.12 -u src/train.py --lr 1", "train.py"),
            ("conda run -n ml python -m tool.fit", "tool.fit"),
            ("bash -c 'cd a && python train.py | tee log'", "train.py"),
            ("env A=1 timeout 5 ./solve", "solve"),
            ("python3 -c 'import time'", "python3"),
        ] {
            assert_eq!(super::subject(&shlex::split(command).unwrap()).unwrap(), name);
        }
    }
}
