//! What a program becomes when sendoff, and not its user, has started it.

use std::io::Write;

use sendoff_backend::{LOCAL_ROLE, ROLE_MARKER, local};
use sendoff_job::build;
use sendoff_store::{Result, err, notice::log_error};

use crate::{child, debug, supervisor, wire::TASK_ROLE};

/// A role's name, and its `main`, which gets the words after the name.
pub type Role = (&'static str, fn(&[String]) -> Result<i32>);

/// Returns in a program that its user started. In any other it plays the role and exits.
///
/// `others` are the roles of the crates above this one, and `task_roles` are those of them that run
/// a user's code. `setup` is called before any such code, and before this returns.
pub fn init(others: &[Role], task_roles: &[&str], setup: impl FnOnce()) {
    build::note_way_in();
    let args: Vec<String> =
        std::env::args_os().skip(1).map(|arg| arg.to_string_lossy().into_owned()).collect();
    // The marker is first, or follows the four arguments that select a test.
    let words = match args.as_slice() {
        [marker, words @ ..] if marker == ROLE_MARKER => words,
        [_, exact, _, _, marker, words @ ..] if exact == "--exact" && marker == ROLE_MARKER => {
            words
        }
        _ => return setup(),
    };
    let runs_a_task = |role: &String| {
        [TASK_ROLE, debug::DEBUG_ROLE].iter().chain(task_roles).any(|it| it == role)
    };
    if words.first().is_some_and(runs_a_task) {
        setup();
    }
    let other = others.iter().find(|(name, _)| words.first().is_some_and(|role| role == name));
    let code = other
        .map_or_else(|| play(words), |(_, main)| main(&words[1..]))
        .inspect_err(log_error)
        .unwrap_or(1);
    let _ = std::io::stdout().flush();
    std::process::exit(code)
}

fn play(words: &[String]) -> Result<i32> {
    match words.split_first().map(|(role, args)| (role.as_str(), args)) {
        Some((sendoff_job::SUPERVISOR_ROLE, args)) => supervisor::main(args),
        Some((TASK_ROLE, _)) => child::main(),
        Some((child::shield::SHIELD_ROLE, args)) => child::shield::main(args.len()),
        Some((child::step::STEP_ROLE, args)) => child::step::main(args),
        Some((debug::DEBUG_ROLE, args)) => debug::main(args),
        Some((LOCAL_ROLE, args)) => local::main(args),
        _ => Err(err!("{words:?} is no role of this build")),
    }
}
