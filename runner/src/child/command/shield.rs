//! Keeping the scheduler's SIGTERM from a command that has chosen another stop signal.
//!
//! That SIGTERM goes to every process. The command starts with it ignored and blocked. The block
//! spares even a process that sets its own action, as a DataLoader's worker does, because the mask
//! passes through `fork` and `exec`.

use std::{
    env,
    ffi::{OsStr, OsString},
    io,
    os::unix::process::CommandExt,
    path::Path,
    process::Command,
};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use sendoff_job::variables;
use sendoff_store::{
    IoContext, PendingFile, Result, Stat, err,
    files::{self, READABLE},
};

use super::member::{self, Kind, Member};
use crate::Context;

pub(crate) const SHIELD_ROLE: &str = "shield";

/// The words before the command. Where a program clears the mask, this part still holds.
pub(super) const IGNORING: [&str; 4] = ["bash", "-c", "trap '' TERM; exec -- \"$@\"", "sendoff"];

pub(super) fn spawn(command: &mut Command, is_shielded: bool) -> io::Result<u32> {
    let blocked = SigSet::from_iter(is_shielded.then_some(Signal::SIGTERM));
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let child = command.spawn();
    before.thread_set_mask()?;
    Ok(child?.id())
}

/// `micromamba run` resets both parts, and then starts bash. So bash is told to restore them there.
pub(super) fn restore_behind_mamba(command: &mut Command, context: &Context) -> Result<()> {
    let (job, setup) = (&context.shared.job, &context.shared.setup);
    let path = job.unit(setup.unit).bash_start_file();
    // bash expands the variable, and then reads the file that it names.
    if path.to_string_lossy().contains(['$', '`', '\\']) {
        return Ok(());
    }
    if !files::exists(&path)? {
        let words = job.spec.program.argv(&[SHIELD_ROLE]);
        let role = shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default();
        let text = format!(
            r#"if read -r sendoff_parent 2>/dev/null </proc/$PPID/comm &&
  [[ $sendoff_parent == *mamba && ${{SENDOFF_SHIELDED-}} != "$$" && ! ${{BASH_EXECUTION_STRING-}} ]]; then
  export SENDOFF_SHIELDED=$$
  mapfile -d '' -t sendoff_words </proc/$$/cmdline
  trap '' TERM
  exec {role} "${{sendoff_words[@]}}"
fi
unset sendoff_parent
if [[ -f ${{SENDOFF_BASH_ENV-}} ]]; then . "$SENDOFF_BASH_ENV"; fi
"#
        );
        PendingFile::holding(&path, READABLE, text.as_bytes())?.claim()?;
    }
    let own = command.get_envs().find(|(name, _)| *name == "BASH_ENV").and_then(|(_, own)| own);
    let earlier = own.map(OsStr::to_owned).or_else(|| env::var_os("BASH_ENV"));
    let earlier = earlier.filter(|earlier| Path::new(earlier).file_name() != path.file_name());
    command.envs(earlier.map(|earlier| (variables::BASH_ENV, earlier))).env("BASH_ENV", path);
    Ok(())
}

/// The role that becomes the program in its last `count` arguments, with SIGTERM blocked.
pub(crate) fn main(count: usize) -> Result<i32> {
    let all = Vec::from_iter(env::args_os());
    let words: &[OsString] = &all[all.len().saturating_sub(count)..];
    let (program, arguments) = words.split_first().ok_or_else(|| err!("there is no program"))?;
    let _ = SigSet::from(Signal::SIGTERM).thread_block();
    Err(Command::new(program).args(arguments).exec()).doing("start", Path::new(program))
}

fn has(mask: u64) -> bool {
    mask & Stat::bit(Signal::SIGTERM as i32) != 0
}

/// Whether the process would have obeyed a SIGTERM that the shield is holding back.
pub(super) fn holds_back_sigterm(process: &Stat) -> bool {
    has(process.blocked & !process.ignored) && member::has_pending(process.pid, Signal::SIGTERM)
}

/// Whether a shell has cleared the mask, as dash does, of a subprocess that SIGTERM would then reach.
pub(super) fn is_undone_by_a_shell(processes: &[Stat]) -> bool {
    let parent = |child: &Stat| processes.iter().find(|it| it.pid == child.parent).copied();
    let is_shell = |process: &Stat| Member::of(*process).kind == Kind::Shell;
    let mut exposed = processes.iter().filter(|it| it.is_fork() && !has(it.blocked | it.ignored));
    exposed.any(|process| {
        let mut above = std::iter::successors(parent(process), parent).take(processes.len());
        above.any(|ancestor| !has(ancestor.blocked) && is_shell(&ancestor))
    })
}
