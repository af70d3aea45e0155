//! No wait is held up by another wait or by a connection, and the agent stays small.

mod common;

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    pin::pin,
    sync::{Arc, Barrier, mpsc},
    task::{Context, Wake, Waker},
    thread,
    time::Duration,
};

use common::{PATIENCE, as_child, await_quiet, child, local, test_name, until};
use futures_core::Stream;
use nix::{
    sys::{
        signal::{Signal, kill},
        stat::Mode,
    },
    unistd::{Pid, mkfifo},
};
use sendoff::{ErrorKind, Executor, Options, State, WaitSet};

/// Far more than a call needs that does not block, and less than ssh takes to give up.
const AT_ONCE: Duration = Duration::from_secs(20);

/// Stands in for ssh: it notes its process id, and becomes the agent on this machine.
const SSH: &str = r#"echo $$ >>"$HOME/agents"; for last; do :; done; cd; eval "exec $last""#;

/// Runs `test` in a process of its own, in which a login leads to this machine.
fn apart(test: impl FnOnce(&Path)) {
    sendoff::init();
    if let Some(dir) = as_child() {
        return test(&dir);
    }
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join("ssh"), SSH).unwrap();
    let status = child(&test_name(), dir.path())
        .env("SENDOFF_SSH", format!("sh {}/ssh", dir.path().display()))
        .env("HOME", dir.path())
        .status();
    assert!(status.unwrap().success());
    await_quiet(dir.path());
}

fn remote(dir: &Path, folder: &str) -> Executor {
    Executor::local(folder).unwrap().with(local(dir).options().login("here"))
}

fn held(executor: &Executor) -> Executor {
    executor.with(Options::new().hold(true))
}

/// The agent's process, which is killed when this is dropped.
struct Agent(Pid);

impl Agent {
    fn of(dir: &Path) -> Self {
        let pids = fs::read_to_string(dir.join("agents")).unwrap();
        Self(Pid::from_raw(pids.lines().last().unwrap().parse().unwrap()))
    }

    fn status(&self, field: &str) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).unwrap();
        let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
        value.split_whitespace().next().unwrap().parse().unwrap()
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGKILL);
    }
}

#[track_caller]
fn at_once<T: Send + 'static>(what: &str, call: impl FnOnce() -> T + Send + 'static) -> T {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(call()));
    receiver.recv_timeout(AT_ONCE).unwrap_or_else(|_| panic!("{what} blocks"))
}

/// Says when it is woken, and then panics, as it does again when it is dropped.
struct PanickingWaker(mpsc::Sender<()>);

impl Wake for PanickingWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.0.send(()).unwrap();
        panic!("this waker panics");
    }
}

impl Drop for PanickingWaker {
    fn drop(&mut self) {
        assert!(thread::panicking(), "this waker panics when it is dropped");
    }
}

#[test]
fn a_waker_that_panics_harms_no_other_wait() {
    apart(|dir| {
        let [first, second] = [(); 2].map(|()| held(&local(dir)).command(["true"]).unwrap());
        let (sender, woken) = mpsc::channel();
        let mut future = pin!((&first).into_future());
        let waker = Waker::from(Arc::new(PanickingWaker(sender)));
        assert!(future.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
        drop(waker);
        first.release().unwrap();
        woken.recv_timeout(PATIENCE).unwrap();

        let mut other = pin!((&second).into_future());
        let mut context = Context::from_waker(Waker::noop());
        assert!(other.as_mut().poll(&mut context).is_pending());
        second.cancel().unwrap();
        until("the other wait ends", || other.as_mut().poll(&mut context).is_ready());
        assert!(future.poll(&mut context).is_ready());
    });
}

#[test]
fn a_timeout_is_kept_while_the_agent_is_silent() {
    apart(|dir| {
        let job = held(&remote(dir, "logs")).command(["true"]).unwrap();
        let agent = Agent::of(dir);
        kill(agent.0, Signal::SIGSTOP).unwrap();
        let waiter = job.clone();
        let state = at_once("the wait", move || waiter.wait_timeout(Duration::from_millis(50)));
        assert_eq!(state.unwrap(), None);
        kill(agent.0, Signal::SIGCONT).unwrap();
        job.cancel().unwrap();
        assert_eq!(job.wait().unwrap(), State::Cancelled);
    });
}

#[test]
fn a_stream_is_polled_at_once_while_the_agent_is_silent() {
    apart(|dir| {
        let array = remote(dir, "logs").map_commands([["true"], ["true"]]).unwrap();
        assert_eq!(array.wait().unwrap(), State::Completed);
        let agent = Agent::of(dir);
        kill(agent.0, Signal::SIGSTOP).unwrap();
        let mut stream = at_once("making a stream", move || Box::pin(array.stream()));
        // The agent is stopped for each poll, whichever step the stream has reached.
        let mut results = 0;
        while results < 2 {
            kill(agent.0, Signal::SIGSTOP).unwrap();
            let is_ready;
            (is_ready, stream) = at_once("a poll", move || {
                let polled = stream.as_mut().poll_next(&mut Context::from_waker(Waker::noop()));
                (polled.map(|next| next.unwrap().1.unwrap()).is_ready(), stream)
            });
            results += usize::from(is_ready);
            kill(agent.0, Signal::SIGCONT).unwrap();
            thread::sleep(Duration::from_millis(20));
        }
    });
}

#[test]
fn short_waits_end_with_an_error_when_the_login_is_slow_to_refuse() {
    apart(|dir| {
        let job = held(&remote(dir, "logs")).command(["true"]).unwrap();
        let refusal = "sleep 3; echo 'Permission denied (publickey).' >&2; exit 255";
        fs::write(dir.join("ssh"), refusal).unwrap();
        drop(Agent::of(dir));
        until("a wait fails", || {
            let waited = job.wait_timeout(Duration::ZERO);
            waited.is_err_and(|error| error.kind() == ErrorKind::Unreachable)
        });
        fs::write(dir.join("ssh"), SSH).unwrap();
        until("it connects again", || job.cancel().is_ok());
        assert_eq!(job.wait().unwrap(), State::Cancelled);
    });
}

#[test]
fn a_set_waits_for_many_jobs_here_and_on_a_login_node_with_few_threads() {
    apart(|dir| {
        let submit = |executor| held(&executor).command(["true"]).unwrap();
        let here: Vec<_> = (0..40).map(|_| submit(local(dir))).collect();
        let (there, mut set) = (submit(remote(dir, "logs")), WaitSet::new());
        here.iter().chain([&there]).for_each(|job| set.insert(job));
        assert!(set.next_timeout(Duration::ZERO).is_none());
        let threads = fs::read_dir("/proc/self/task").unwrap().count();

        // A silent agent delays only the job that is behind it.
        let agent = Agent::of(dir);
        kill(agent.0, Signal::SIGSTOP).unwrap();
        for job in here.iter().rev() {
            job.cancel().unwrap();
            let (ended, state) = set.next_timeout(AT_ONCE).unwrap();
            assert_eq!((ended.id(), state.unwrap()), (job.id(), State::Cancelled));
        }
        kill(agent.0, Signal::SIGCONT).unwrap();
        assert!(set.pending().map(|job| job.id()).eq([there.id()]));

        there.release().unwrap();
        set.insert(&local(dir).map_commands([["true"]; 0]).unwrap());
        let states: Vec<_> = set.map(|(_, state)| state.unwrap()).collect();
        assert_eq!(states, [State::Completed; 2]);
        assert!(threads < 16, "the wait has {threads} threads");
    });
}

/// Makes a folder whose only job has a pipe as its description, so that reading it never ends.
fn folder_that_hangs(dir: &Path) -> PathBuf {
    let job = dir.join("hangs/jobs/dcqm/w2/dcqmw21ww7");
    fs::create_dir_all(&job).unwrap();
    mkfifo(&job.join("job.json"), Mode::S_IRWXU).unwrap();
    job.join("job.json")
}

#[test]
fn long_requests_take_few_threads_and_starve_no_cancel() {
    apart(|dir| {
        let job = held(&remote(dir, "logs")).command(["true"]).unwrap();
        let (agent, started) = (Agent::of(dir), Arc::new(Barrier::new(201)));
        let pipe = folder_that_hangs(dir);
        for _ in 0..200 {
            let (executor, started) = (remote(dir, "hangs"), started.clone());
            thread::spawn(move || {
                started.wait();
                executor.garbage(Duration::ZERO)
            });
        }
        started.wait();
        until("the requests are under way", || agent.status("Threads:") > 16);
        let states = at_once("a short request", move || {
            let before = job.state()?;
            job.cancel().and_then(|()| Ok((before, job.wait()?)))
        });
        let threads = agent.status("Threads:");
        // The requests are sent again to the next agent, which must not hang.
        fs::remove_file(pipe).unwrap();
        assert_eq!(states.unwrap(), (State::Held, State::Cancelled));
        assert!(threads < 40, "the agent has {threads} threads");
    });
}

#[test]
fn the_agent_forgets_the_jobs_whose_handles_are_dropped() {
    apart(|dir| {
        let large = sendoff::Command::new("true").args(vec!["x".repeat(50_000); 20]);
        let job = held(&remote(dir, "logs")).command(large).unwrap();
        let agent = Agent::of(dir);
        let before = agent.status("VmRSS:");
        // Under another name of its folder, it is another job to the agent.
        for name in (0..150).map(|number| format!("link{number}")) {
            symlink("logs", dir.join(&name)).unwrap();
            remote(dir, &name).attach::<()>(job.id()).unwrap().paths().unwrap();
        }
        let growth = agent.status("VmRSS:").saturating_sub(before);
        job.cancel().and_then(|()| job.wait()).unwrap();
        assert!(growth < 75_000, "the agent has grown by {growth} kB");
    });
}
