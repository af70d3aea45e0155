//! A cargo project in a temporary directory, with C libraries and a program that needs them.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::LazyLock,
};

use anyhow::{Result, ensure};
use sendoff::Executor;
use tempfile::TempDir;

const TAG: &str = "Signature: 8a477f597d28d172789f06886806bc55
# This file is a cache directory tag created by cargo.
";

/// `program.rs` as a library, so that each test only has to link it.
static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile_program().unwrap());

fn compile_program() -> Result<PathBuf> {
    let deps = env::current_exe()?.parent().unwrap().to_owned();
    let archive = Path::new(env!("CARGO_TARGET_TMPDIR")).join("libprogram.rlib");
    let is_sendoff = |path: &PathBuf| {
        let name = path.file_name().unwrap().to_string_lossy();
        name.starts_with("libsendoff-") && name.ends_with(".rlib")
    };
    let mut builds: Vec<PathBuf> =
        fs::read_dir(&deps)?.flatten().map(|entry| entry.path()).filter(is_sendoff).collect();
    builds.sort_by_key(|path| fs::metadata(path).and_then(|found| found.modified()).ok());
    // Cargo has just brought one up to date, so the newest is of today's source. Another compiler's
    // is passed over.
    let mut compiled = Err(anyhow::anyhow!("{deps:?} has no build of sendoff"));
    while let (Err(_), Some(build)) = (&compiled, builds.pop()) {
        let mut rustc = rustc("sendoff", &build)?;
        rustc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/libraries/program.rs"));
        compiled = output(rustc.args(["--crate-type=rlib", "-o"]).arg(&archive));
    }
    compiled.map(|_| archive)
}

fn rustc(name: &str, library: &Path) -> Result<Command> {
    let mut rustc = Command::new(env::var_os("RUSTC").unwrap_or("rustc".into()));
    rustc.args(["--edition=2024", "--extern"]).arg(format!("{name}={}", library.display()));
    rustc.arg(format!("-Ldependency={}", env::current_exe()?.parent().unwrap().display()));
    Ok(rustc)
}

/// What a command prints, if it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

fn compile(mut compiler: Command, source: &str) -> Result<()> {
    let mut child = compiler.arg("-").stdin(Stdio::piped()).spawn()?;
    child.stdin.take().unwrap().write_all(source.as_bytes())?;
    ensure!(child.wait()?.success(), "{compiler:?} failed");
    Ok(())
}

pub struct Project {
    top: TempDir,
    pub folder: PathBuf,
    /// The program's `LD_LIBRARY_PATH`.
    pub search: Vec<PathBuf>,
}

impl Project {
    pub const PROGRAM: &str = "target/debug/examples/program";

    pub fn new() -> Result<Self> {
        sendoff::init();
        let top = tempfile::tempdir()?;
        let project = Self { folder: top.path().join("my logs: all"), top, search: Vec::new() };
        project.write("Cargo.toml", "").and(project.write("target/CACHEDIR.TAG", TAG))?;
        Ok(project)
    }

    /// A path in the project, or with `..` beside it. Its directory is made.
    pub fn path(&self, name: &str) -> PathBuf {
        let path = self.top.path().join("project").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        path
    }

    pub fn write(&self, name: &str, text: &str) -> Result<()> {
        Ok(fs::write(self.path(name), text)?)
    }

    /// In a flag, `@` stands for the project's directory and a slash.
    fn expand(&self, flags: &[&str]) -> impl Iterator<Item = String> {
        flags.iter().map(|flag| flag.replace('@', self.path("").to_str().unwrap()))
    }

    /// Builds a library that says `word`. The macro `USES` names another library, whose symbol it
    /// uses, and `AT_LOAD` is a statement that it runs as it is loaded.
    pub fn library(&self, name: &str, word: &str, flags: &[&str]) -> Result<()> {
        let (path, mut cc) = (self.path(name), Command::new("cc"));
        let key = path.file_name().unwrap().to_str().unwrap().split('.').next().unwrap();
        cc.args(["-shared", "-fPIC", "-Wl,--no-as-needed", "-o"]);
        cc.arg(&path).args(self.expand(flags)).arg("-xc");
        let source = format!(
            r#"#include <stdio.h>
            #include <stdlib.h>
            #ifdef USES
            void USES(void), (*used)(void) = USES;
            #endif
            void {key}(void) {{}}
            __attribute__((constructor)) static void say(void) {{
                setenv("LIBRARY_WORD_{key}", "{word}", 1);
                #ifdef AT_LOAD
                AT_LOAD;
                #endif
            }}"#
        );
        compile(cc, &source)
    }

    /// Links the program with these flags for `cc`.
    pub fn link(&self, flags: &[&str]) -> Result<()> {
        let mut rustc = rustc("program", &PROGRAM)?;
        let flags = self.expand(flags);
        rustc.args(["-Cstrip=symbols", "-Clink-arg=-Wl,--no-as-needed", "-o"]);
        rustc.arg(self.path(Self::PROGRAM)).args(flags.map(|flag| format!("-Clink-arg={flag}")));
        compile(rustc, "fn main() -> impl std::process::Termination { program::main() }")
    }

    pub fn command(&self, action: &str) -> Command {
        let mut command = Command::new(self.path(Self::PROGRAM));
        command.arg(action).arg(&self.folder).current_dir(self.top.path());
        command.env("LD_LIBRARY_PATH", env::join_paths(&self.search).unwrap());
        command
    }

    pub fn run(&self, action: &str) -> Result<String> {
        output(&mut self.command(action))
    }

    pub fn executor(&self) -> Executor {
        Executor::local(&self.folder).unwrap()
    }

    /// Releases a job, and gives the words of the libraries that it loaded.
    pub fn release(&self, id: &str) -> Result<String> {
        let job = self.executor().attach::<String>(id)?;
        job.release()?;
        ensure!(job.wait_timeout(crate::common::PATIENCE)?.is_some(), "job {id} has not ended");
        Ok(job.result()?)
    }

    /// Removes the program and the libraries in the project.
    pub fn remove(&self) -> Result<()> {
        Ok(fs::remove_dir_all(self.path(""))?)
    }
}

/// The names in a directory, in order.
pub fn names_in(dir: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(dir).unwrap().flatten();
    let mut names: Vec<_> = entries.map(|it| it.file_name().into_string().unwrap()).collect();
    names.sort();
    names
}
