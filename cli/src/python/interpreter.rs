//! Inside a job: the interpreter that runs a Python function, and its calls of the `Context`.

use std::{
    cell::RefCell,
    io::{self, BufReader, BufWriter, ErrorKind, Read},
    os::{
        fd::AsRawFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{Child, Command},
    sync::{Mutex, OnceLock, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow};
use nix::{
    fcntl::{FcntlArg, FdFlag, fcntl},
    sys::{signal::Signal, stat::fstat},
    unistd::Pid,
};
use sendoff::{
    __private::{add_torch_variables, captured, variables},
    Context, Value,
};
use serde::{Deserialize, Serialize, Serializer, ser};
use serde_json::json;

use super::{
    frames::{self, Frame, tag},
    value::{Exception, Object},
};

/// How soon the interpreter's death, and a stop that it wants a signal for, are noticed.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The time for its exit handlers, during which the result is not yet on the disk.
const TIME_TO_EXIT: Duration = Duration::from_secs(30);

/// It is set in the process that serves the package, which runs inline jobs and must outlive them.
pub static IS_SERVER: OnceLock<()> = OnceLock::new();

/// What all items of a Python job share.
#[derive(Serialize, Deserialize)]
pub struct Function {
    pub object: Object,
    #[serde(skip_serializing_if = "is_not_compared")]
    pub launch: Launch,
}

fn is_not_compared(_: &Launch) -> bool {
    captured::is_for_a_fingerprint()
}

#[derive(Serialize, Deserialize)]
pub struct Launch {
    python: String,
    /// True if one interpreter runs item after item.
    #[serde(default)]
    pub is_kept: bool,
    /// What only the package reads.
    pub setup: serde_json::Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Request {
    JobId,
    Attempt,
    Dir,
    TimeLeft,
    Interrupted,
    Restore,
    Checkpoint,
    Save,
    Report(Vec<(String, Value)>),
    Progress(u64, u64),
    SignalAtStop,
}

struct Interpreter {
    child: Child,
    from: BufReader<UnixStream>,
    to: BufWriter<UnixStream>,
    logs: [u64; 2],
    wants_signal: bool,
}

/// The inodes of this process's output and errors.
fn logs() -> [u64; 2] {
    [fstat(io::stdout()), fstat(io::stderr())].map(|found| found.map_or(0, |it| it.st_ino))
}

/// What stays the same for all items, and what the interpreter's own children may ask too.
fn rank_of(ctx: &Context) -> Value {
    json!({
        "rank": ctx.rank(),
        "local_rank": ctx.local_rank(),
        "node_rank": ctx.node_rank(),
        "world_size": ctx.world_size(),
        "cpus": ctx.cpus(),
        "hosts": ctx.hosts(),
        "rendezvous": ctx.rendezvous(),
    })
}

impl Function {
    pub fn call(&self, ctx: &Context, input: Object) -> Result<Object> {
        static KEPT: Mutex<Option<Interpreter>> = Mutex::new(None);
        let kept = || KEPT.lock().unwrap_or_else(PoisonError::into_inner);
        let earlier = self.launch.is_kept.then(|| kept().take()).flatten();
        let mut python = earlier.map_or_else(|| Interpreter::start(self, ctx), Ok)?;
        let Ok(outcome) = python.run(ctx, &input) else { return Err(python.share_its_end()) };
        match self.launch.is_kept && IS_SERVER.get().is_none() {
            true => *kept() = Some(python),
            false => python.let_exit(ctx),
        }
        outcome
    }
}

impl Interpreter {
    fn start(Function { object, launch }: &Function, ctx: &Context) -> Result<Self> {
        let cure = "install sendoff for that Python on the nodes, or name another with python=";
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(LOOK_EVERY))?;
        // Standard input stays free, for pdb under `sendoff debug`.
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        let mut command = Command::new(&launch.python);
        command.args(["-u", "-m", "sendoff._worker", &theirs.as_raw_fd().to_string()]);
        add_torch_variables(command.env(variables::PYTHON_COMMAND, std::env::current_exe()?), ctx);
        command.env(variables::PYTHON_RANK, rank_of(ctx).to_string());
        let child =
            command.spawn().with_context(|| format!("cannot start {}; {cure}", launch.python))?;
        drop(theirs);
        let (from, to) = (BufReader::new(ours.try_clone()?), BufWriter::new(ours));
        let mut python = Self { child, from, to, logs: logs(), wants_signal: false };
        if python.receive(ctx).is_err() {
            python.let_exit(ctx);
            return Err(anyhow!("{} cannot run the package sendoff; {cure}", launch.python));
        }
        // If it has died, its first item finds that.
        let _ = frames::write(&mut python.to, tag::FUNCTION, &launch.setup, &[])
            .and_then(|()| object.send(&mut python.to));
        Ok(python)
    }

    fn receive(&mut self, ctx: &Context) -> io::Result<Frame> {
        Frame::read(Patient(self, ctx))
    }

    /// The outer error says that the interpreter is gone.
    fn run(&mut self, ctx: &Context, input: &Object) -> io::Result<Result<Object>> {
        let now = logs();
        if std::mem::replace(&mut self.logs, now) != now {
            frames::write(&mut self.to, tag::NEW_LOGS, &(), &[])?;
        }
        self.wants_signal = false;
        input.send(&mut self.to)?;
        loop {
            let frame = self.receive(ctx)?;
            return Ok(match frame.tag {
                tag::REQUEST => {
                    self.answer(ctx, &frame)?;
                    continue;
                }
                tag::STOPPED => Err(ctx.stop()),
                tag::PRUNED => Err(ctx.prune()),
                tag::ERROR => Err(Exception::of(frame)?.into()),
                _ => Ok(Object::of(frame)?),
            });
        }
    }

    fn answer(&mut self, ctx: &Context, frame: &Frame) -> io::Result<()> {
        let Ok(request) = frame.parse() else {
            let message = "this job was submitted by an older sendoff, which lacks that call";
            return frames::write(&mut self.to, tag::ERROR, &json!({ "message": message }), &[]);
        };
        let plain = |value: Value| Ok(Some(Object::Plain(value)));
        let answer = match request {
            Request::JobId => plain(json!(ctx.job_id())),
            Request::Attempt => plain(json!(ctx.attempt())),
            Request::Dir => plain(json!(ctx.dir().to_string_lossy())),
            Request::TimeLeft => plain(json!(ctx.time_left().map(|left| left.as_secs_f64()))),
            Request::Interrupted => plain(json!(ctx.interrupted())),
            Request::Restore => ctx.restore(),
            Request::Checkpoint => ctx.checkpoint(&State(self.into(), ctx)).map(|()| None),
            Request::Save => ctx.save(&State(self.into(), ctx)).map(|()| None),
            Request::Report(record) => ctx.report(record).map(|()| None),
            Request::Progress(done, total) => {
                ctx.progress(done, total);
                Ok(None)
            }
            Request::SignalAtStop => {
                self.wants_signal = true;
                Ok(None)
            }
        };
        match answer {
            Ok(Some(object)) => object.send(&mut self.to),
            Ok(None) => frames::write(&mut self.to, tag::END, &(), &[]),
            Err(error) if error.kind() == sendoff::ErrorKind::Stopped => {
                frames::write(&mut self.to, tag::STOPPED, &(), &[])
            }
            Err(error) => frames::write(
                &mut self.to,
                tag::ERROR,
                &json!({ "message": error.to_string() }),
                &[],
            ),
        }
    }

    /// Closes its connection, and waits while it flushes its files and runs its exit handlers.
    fn let_exit(&mut self, ctx: &Context) {
        let (_, began) = (self.to.get_ref().shutdown(std::net::Shutdown::Both), Instant::now());
        let patience = || if ctx.interrupted() { 10 * LOOK_EVERY } else { TIME_TO_EXIT };
        while matches!(self.child.try_wait(), Ok(None)) && began.elapsed() < patience() {
            std::thread::sleep((began.elapsed() / 8).clamp(Duration::from_millis(1), LOOK_EVERY));
        }
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }

    /// Ends this process as the interpreter has ended, so that the job fails with that signal or code.
    fn share_its_end(mut self) -> anyhow::Error {
        let _ = self.to.get_ref().shutdown(std::net::Shutdown::Both);
        let Ok(status) = self.child.wait() else { return anyhow!("Python is gone") };
        match (status.signal(), status.code()) {
            _ if IS_SERVER.get().is_some() => {}
            (Some(signal), _) => _ = signal_hook::low_level::emulate_default_handler(signal),
            (_, Some(code @ 1..)) => std::process::exit(code),
            _ => {}
        }
        anyhow!("Python has ended ({status}) before the function returned")
    }
}

/// Reads until the interpreter has died, though a process of its own may still hold the socket.
struct Patient<'a>(&'a mut Interpreter, &'a Context);

impl Read for Patient<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(python, ctx) = self;
        loop {
            if python.wants_signal && ctx.interrupted() {
                python.wants_signal = false;
                nix::sys::signal::kill(Pid::from_raw(python.child.id() as i32), Signal::SIGUSR2)?;
            }
            match python.from.read(buffer) {
                Err(cause) if cause.kind() != ErrorKind::WouldBlock => return Err(cause),
                Err(_) if python.child.try_wait()?.is_none() => {}
                // It may have written just before it ended.
                Err(_) => return python.from.read(buffer),
                read => return read,
            }
        }
    }
}

/// The state that the function has offered. It is pickled only if a save is due.
struct State<'a>(RefCell<&'a mut Interpreter>, &'a Context);

impl Serialize for State<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        let mut python = self.0.borrow_mut();
        let dumped = frames::write(&mut python.to, tag::DUMP, &(), &[])
            .and_then(|()| python.receive(self.1));
        dumped.and_then(Object::of).map_err(ser::Error::custom)?.serialize(to)
    }
}
