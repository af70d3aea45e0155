//! For tests of many items, ranks or jobs. In a job, a bare file name is the test's [`Bed::path`].

use std::{
    fmt::Display,
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    path::Path,
    thread::sleep,
    time::Duration,
};

use sendoff::{Context, Executor, Failure, Options, Task, task};

use crate::{Bed, until, until_some};

/// Appends a line in one write, so that processes can share the file.
pub fn note(path: impl AsRef<Path>, line: impl Display) {
    let mut file = fs::OpenOptions::new().create(true).append(true).open(path).unwrap();
    file.write_all(format!("{line}\n").as_bytes()).unwrap();
}

/// The lines noted so far.
pub fn notes(path: impl AsRef<Path>) -> Vec<String> {
    fs::read_to_string(path).unwrap_or_default().lines().map(String::from).collect()
}

#[track_caller]
pub fn await_notes(path: impl AsRef<Path>, count: usize) {
    let path = path.as_ref();
    until(&format!("{} has {count} lines", path.display()), || notes(path).len() >= count);
}

#[track_caller]
pub fn failure_of<R>(result: sendoff::Result<R>) -> Failure {
    let error = result.err().expect("it has a result");
    error.failure().cloned().unwrap_or_else(|| panic!("the call failed, not the job: {error}"))
}

/// The lines noted since the last call, in the order of the alphabet.
pub fn take_notes(path: impl AsRef<Path>) -> Vec<String> {
    let mut lines = notes(&path);
    let _ = fs::remove_file(path);
    lines.sort();
    lines
}

/// Runs closures as other processes on this host, which can come and go as a user's programs do.
pub fn other_process(bed: &Bed) -> Executor {
    let options = Options::new().cwd(bed.path("")).env("SENDOFF_LOCAL_CPUS", "16");
    Executor::local(bed.folder()).unwrap().with(options)
}

/// The test's executor as it is, and with maps packed. Each comes with a name for its files and caches.
fn shapes(bed: &Bed) -> [(String, Executor); 2] {
    let packed = bed.with(Options::new().workers(1).slots(3));
    [("plain".into(), Executor::clone(bed)), ("packed".into(), packed)]
}

/// Runs `test` for an array and a packed map at once, since each mostly waits.
pub fn in_each_shape(
    bed: &Bed,
    test: impl Fn(String, Executor) -> anyhow::Result<()> + Sync,
) -> anyhow::Result<()> {
    std::thread::scope(|scope| {
        let test = &test;
        let start = |(name, executor): (String, Executor)| {
            scope.spawn(move || anyhow::Context::context(test(name.clone(), executor), name))
        };
        let ended = shapes(bed).map(start).map(|thread| thread.join());
        ended
            .into_iter()
            .try_for_each(|it| it.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

/// The test's executor, in a form that a task can capture and give to [`executor_of`].
pub fn recipe(bed: &Bed) -> (String, Options) {
    (bed.name().to_owned(), bed.options())
}

pub fn executor_of((back_end, options): &(String, Options)) -> Executor {
    Executor::named(back_end, "logs").unwrap().with(options.clone())
}

/// Rank 0's connections to all others, or another's to rank 0.
pub fn meet(ctx: &Context) -> std::io::Result<Vec<TcpStream>> {
    if ctx.rank() > 0 {
        return Ok(vec![until_some("rank 0 listens", || {
            TcpStream::connect(ctx.rendezvous()).ok()
        })]);
    }
    TcpListener::bind(ctx.rendezvous())?.incoming().take(ctx.world_size() as usize - 1).collect()
}

/// Ranks that exchange their step at each step, until they have been interrupted once.
///
/// Each notes in `stepping` that it is under way, and returns the step that it resumed at, its last
/// step, and the sum of all steps.
pub fn lockstep() -> Task<(u64, u64, u64)> {
    task!(|ctx| {
        let (mut step, mut sum): (u64, u64) = ctx.restore()?.unwrap_or_default();
        let (first, mut peers) = (step, meet(ctx)?);
        while ctx.attempt() == 1 || step < first + 5 {
            // Uneven, so that the ranks hear of the stop at different points of a step.
            sleep(Duration::from_millis((step + u64::from(ctx.rank())) % 3 * 10));
            for peer in &mut peers {
                let mut theirs = [0; 8];
                peer.write_all(&step.to_le_bytes())?;
                peer.read_exact(&mut theirs)?;
                assert_eq!(u64::from_le_bytes(theirs), step, "the ranks are out of step");
            }
            (step, sum) = (step + 1, sum + step);
            ctx.checkpoint(&(step, sum))?;
            if step == 3 {
                note("stepping", ctx.rank());
            }
        }
        Ok((first, step, sum))
    })
}

/// Checks what the ranks of [`lockstep`] returned.
#[track_caller]
pub fn assert_resumed_together(results: &[(u64, u64, u64)], ranks: usize) {
    let first = results[0].0;
    assert!(first >= 3, "they started over: {results:?}");
    assert_eq!(results, vec![(first, first + 5, (0..first + 5).sum()); ranks]);
}
