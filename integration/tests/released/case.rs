//! One folder, in which a released command and today's both work.

use std::{
    fs,
    path::PathBuf,
    process::{Command, Output},
    time::Instant,
};

use sendoff::Value;
use sendoff_integration::{Bed, PATIENCE, many::notes, setting, until};
use serde_json::json;

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Single,
    Array,
    Packed,
}

/// One build of the `sendoff` command, in a test's folder.
pub struct Build {
    program: PathBuf,
    back_end: String,
    dir: PathBuf,
}

impl Build {
    /// `line` is quoted as for a shell.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["--executor", &self.back_end, "--folder", "logs"]).current_dir(&self.dir);
        command.args(shlex::split(line).unwrap()).env("SENDOFF_LOCAL_CPUS", "16");
        command
    }

    /// Runs it, and fails the test unless it exits with `code`.
    #[track_caller]
    pub fn exits(&self, code: i32, line: &str) -> Output {
        let output = self.command(line).output().unwrap();
        let (program, said) = (self.program.display(), String::from_utf8_lossy(&output.stderr));
        assert_eq!(output.status.code(), Some(code), "{program} {line}\n{said}");
        output
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        String::from_utf8(self.exits(0, line).stdout).unwrap().trim().to_owned()
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Vec<Value> {
        let printed = self.run(&format!("--json {line}"));
        printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn status(&self, id: &str) -> Value {
        self.json(&format!("status {id}")).remove(0)
    }

    /// The jobs and their histories, as the fields of each JSON line.
    #[track_caller]
    fn view(&self, ids: &[String]) -> Vec<Value> {
        [self.json(&format!("status {}", ids.join(" "))), self.json(&format!("events {}", ids[0]))]
            .concat()
    }
}

pub struct Case {
    pub released: Build,
    pub today: Build,
    pub shape: Shape,
    pub bed: Bed,
}

impl Case {
    pub fn new(back_end: &str, shape: Shape) -> Self {
        let bed = Bed::new(back_end);
        fs::write(bed.path("work.sh"), include_str!("work.sh")).unwrap();
        let build = |name| Build {
            program: setting(name).expect("start these tests with .ci/released").into(),
            back_end: back_end.to_owned(),
            dir: bed.path(""),
        };
        Self { released: build("RELEASED"), today: build("CLI"), shape, bed }
    }

    /// The line that submits `work.sh` in this case's shape.
    pub fn submission(&self, flags: &str) -> String {
        let shape = match self.shape {
            Shape::Single => "",
            Shape::Array => "--array 0-1",
            Shape::Packed => "--array 0-1 --workers 1 --slots 2",
        };
        format!("submit {} {shape} {flags} -- sh work.sh", self.placement())
    }

    /// The flags that any job needs on this run's cluster.
    pub fn placement(&self) -> String {
        let options = json!(self.bed.options());
        let flag = |name| Some(format!("--{name}={} ", options[name].as_str()?));
        ["partition", "account"].into_iter().filter_map(flag).collect()
    }

    /// Has the released command submit the job, and returns its id.
    #[track_caller]
    pub fn submit(&self, flags: &str) -> String {
        self.released.run(&self.submission(flags))
    }

    /// The id of each item. A single job counts as its own item 0.
    pub fn items(&self, id: &str) -> Vec<String> {
        match self.shape {
            Shape::Single => vec![id.to_owned()],
            Shape::Array | Shape::Packed => vec![format!("{id}_0"), format!("{id}_1")],
        }
    }

    /// The values of those items that this shape has.
    pub fn per_item<T>(&self, values: [T; 2]) -> Vec<T> {
        values.into_iter().take(self.items("").len()).collect()
    }

    pub fn touch(&self, name: &str) {
        fs::write(self.bed.path(name), "").unwrap();
    }

    /// For each start of the item's command, its parent's process id and program.
    pub fn parents(&self, item: usize) -> Vec<(i32, PathBuf)> {
        let parent = |line: &String| {
            let (pid, program) = line.split_once(' ').unwrap();
            (pid.parse().unwrap(), program.into())
        };
        notes(self.bed.path(&format!("starts.{item}"))).iter().map(parent).collect()
    }

    /// How often the command of each item has started.
    pub fn starts(&self) -> Vec<usize> {
        self.per_item([0, 1].map(|item| self.parents(item).len()))
    }

    #[track_caller]
    pub fn await_starts(&self, counts: [usize; 2]) {
        until(&format!("the items have started {counts:?} times"), || {
            self.starts() == self.per_item(counts)
        });
    }

    /// Waits until today's command shows every item in `state`, and the released one agrees.
    #[track_caller]
    pub fn await_state(&self, id: &str, state: &str) {
        self.await_states(id, [state; 2]);
    }

    #[track_caller]
    pub fn await_states(&self, id: &str, states: [&str; 2]) {
        let line = format!("status {}", self.items(id).join(" "));
        until(&format!("today's command shows the items as {states:?}"), || {
            self.today.json(&line).iter().map(|item| &item["state"]).eq(self.per_item(states))
        });
        // The released command comes second, or it could do the work that today's has left undone.
        self.await_agreement(id);
    }

    /// Waits until both commands give the same answers. The job may change between two of them.
    #[track_caller]
    fn await_agreement(&self, id: &str) {
        let mut ids = [vec![id.to_owned()], self.items(id)].concat();
        ids.dedup();
        let began = Instant::now();
        until("both commands agree", || {
            let (mut released, today) = (self.released.view(&ids), self.today.view(&ids));
            // Release 0.1.0 wrongly counts a restarted packed item's runs and attempts from 1 again.
            for (old, new) in released.iter_mut().zip(&today).take(ids.len()) {
                if matches!(self.shape, Shape::Packed) && new["run"] != 1 {
                    (old["run"], old["attempts"]) = (new["run"].clone(), new["attempts"].clone());
                }
            }
            let (released, today) = (json!(released), json!(today));
            let agree = is_within(&released, &today);
            assert!(
                agree || began.elapsed() < PATIENCE / 2,
                "released: {released}\ntoday: {today}"
            );
            agree
        });
    }

    /// Lets the job end, and checks its results and that the released build made every attempt.
    ///
    /// Returns each item's result.
    #[track_caller]
    pub fn complete(&self, id: &str) -> Vec<Value> {
        self.touch("gate");
        self.today.run(&format!("wait {id} --timeout {}s", PATIENCE.as_secs()));
        self.await_state(id, "completed");
        let released = fs::read(&self.released.program).unwrap();
        let mut results = Vec::new();
        for (index, item) in self.items(id).iter().enumerate() {
            let result = self.today.json(&format!("result {item}")).remove(0);
            assert_eq!(result["item"], index);
            assert_eq!(self.released.json(&format!("result {item}"))[0], result);
            for (_, program) in self.parents(index) {
                assert!(fs::read(&program).unwrap() == released, "{program:?} is another build");
            }
            results.push(result);
        }
        results
    }
}

/// True if today's JSON has all that the released one has. It may add fields, and reword a reason.
fn is_within(released: &Value, today: &Value) -> bool {
    match (released, today) {
        (Value::Object(fields), Value::Object(_)) => {
            fields.iter().all(|(name, value)| name == "reason" || is_within(value, &today[name]))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_within(old, new))
        }
        _ => released == today,
    }
}
