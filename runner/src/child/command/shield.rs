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
    time::{Duration, Instant},
};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use sendoff_backend::tree;
use sendoff_job::variables;
use sendoff_store::{
    IoContext, PendingFile, Result, Stat, err,
    files::{self, READABLE},
    notice::log,
};

use super::member::{self, Kind, Member};
use crate::{Context, child::SIGNAL_LAG};

pub(crate) const SHIELD_ROLE: &str = "shield";

/// How often a shielded command's processes are searched, at most.
pub(super) const SEARCH_EVERY: Duration = Duration::from_secs(2);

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
# A login shell has set its PATH anew.
if [[ ${{SENDOFF_SHIMS-}} && $PATH != "$SENDOFF_SHIMS":* ]]; then PATH=$SENDOFF_SHIMS:$PATH; fi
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

/// Mends what the shield breaks below `root`. It gives the time for the next search, and the words for
/// a gap in the shield if there is one.
pub(super) fn search(root: u32, has_sigterm: &dyn Fn() -> bool) -> (Instant, Option<&'static str>) {
    let began = Instant::now();
    let processes = tree::described();
    // A search reads all of /proc, which takes long on a large node.
    let next = Instant::now() + (began.elapsed() * 1000).clamp(SEARCH_EVERY, 10 * SEARCH_EVERY);
    // A program that ends a subprocess with SIGTERM, as Python does at its exit, would wait for ever.
    for Stat { pid, .. } in
        processes.iter().filter(|it| it.pid != root && has(it.blocked & !it.ignored))
    {
        if member::has_pending(*pid, Signal::SIGTERM) {
            // The scheduler signals a job's processes one by one, so this one's turn may be yet to come.
            std::thread::sleep(SIGNAL_LAG);
            if !has_sigterm() {
                log(format_args!(
                    "process {pid} was sent SIGTERM, which stop_signal blocks, and is killed"
                ));
                tree::send(*pid, Signal::SIGKILL);
            }
        }
    }
    let is_bare_step = |process: &Stat| {
        let is_of_mpi =
            || Stat::of(process.parent).is_some_and(|it| Member::of(it).kind == Kind::Mpi);
        Member::of(*process).kind == Kind::Srun && !process.is_fork() && !is_of_mpi()
    };
    let gap = if processes.iter().any(is_bare_step) {
        Some(
            "a step of srun's is not shielded from SIGTERM, and gets no stop signal when it is preempted; \
              submit a script that calls srun by its bare name, with options as --NAME=VALUE",
        )
    } else if processes.iter().any(|process| Member::of(*process).kind == Kind::Mpi) {
        Some(
            "mpirun ends its ranks at the scheduler's SIGTERM, so they can save only before the time limit; \
              start them with srun to have them save at a preemption too",
        )
    } else {
        is_undone_by_a_shell(&processes).then_some("a shell, such as dash, has unblocked SIGTERM, so the \
              scheduler can kill subprocesses before the save; use bash, or start the program with `exec`")
    };
    (next, gap)
}

/// Whether a shell has cleared the mask, as dash does, of a subprocess that SIGTERM would then reach.
fn is_undone_by_a_shell(processes: &[Stat]) -> bool {
    let parent = |child: &Stat| processes.iter().find(|it| it.pid == child.parent).copied();
    let is_shell = |process: &Stat| Member::of(*process).kind == Kind::Shell;
    let mut exposed = processes.iter().filter(|it| it.is_fork() && !has(it.blocked | it.ignored));
    exposed.any(|process| {
        let mut above = std::iter::successors(parent(process), parent).take(processes.len());
        above.any(|ancestor| !has(ancestor.blocked) && is_shell(&ancestor))
    })
}
