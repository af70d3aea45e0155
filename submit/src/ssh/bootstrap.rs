//! Starting ssh, and bringing the other end from a login shell to a running agent.

use std::{
    io::{self, BufRead, IsTerminal, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use nix::{
    sys::{
        signal::{Signal, killpg},
        wait::{Id, WaitPidFlag, WaitStatus, waitid},
    },
    unistd::Pid,
};
use sendoff_backend::{Program, tree};
use sendoff_job::build::{self, Content, Snapshot};
use sendoff_store::{
    Error,
    ErrorKind::{Invalid, Unreachable},
    Folder, Result, bail, err, error,
};

use super::wire::{AGENT_ROLE, GREETING};

/// Replaces `ssh` with other words, as `GIT_SSH_COMMAND` does for git.
const SSH_VARIABLE: &str = "SENDOFF_SSH";

/// The command that ssh gives to the user's shell. It has only quoting that sh, csh and fish read alike.
///
/// A login shell has the PATH and the modules that the user has at a prompt. Its start-up files get
/// no standard input, which is for the script that follows.
const SHELL: &str = r#"sh -c 'SENDOFF_PATH=$PATH; export SENDOFF_PATH; exec bash -lc "echo; echo sendoff-shell; exec bash -s <&3 3<&-" 3<&0 </dev/null'"#;

/// A banner and the start-up files may print this much.
const MAX_BANNER_BYTES: u64 = 16 << 20;
const PROMPTED: &str = "a jump host or a proxy asked a question on the terminal";

fn ssh_command() -> Result<Command> {
    let chosen = std::env::var(SSH_VARIABLE).ok().filter(|words| !words.trim().is_empty());
    let words = shlex::split(chosen.as_deref().unwrap_or("ssh")).unwrap_or_default();
    let Some((program, arguments)) = words.split_first() else {
        bail!("{SSH_VARIABLE} is not a command line; check its quotes");
    };
    let mut ssh = Command::new(program);
    ssh.args(arguments);
    Ok(ssh)
}

fn cannot_run(ssh: &Command, cause: io::Error) -> Error {
    err!(
        Unreachable,
        "cannot run {}: {cause}; install an OpenSSH client",
        ssh.get_program().display()
    )
}

/// Runs a program on the login node with this process's streams, and gives its exit code.
pub(crate) fn run_in_the_foreground(login: &str, words: &[String]) -> Result<i32> {
    let line = shlex::try_join(words.iter().map(String::as_str))
        .map_err(|why| error::invalid(why.to_string()))?;
    let mut ssh = ssh_command()?;
    ssh.arg(if io::stdin().is_terminal() { "-t" } else { "-T" });
    ssh.args(["-o", "RemoteCommand=none", "--", login, &line]);
    ssh.status().map(tree::exit_code).map_err(|cause| cannot_run(&ssh, cause))
}

pub(super) fn spawn_ssh(login: &str) -> Result<Child> {
    let mut ssh = ssh_command()?;
    ssh.args(["-T", "-x", "-e", "none"]);
    for option in ["BatchMode=yes", "ClearAllForwardings=yes", "RemoteCommand=none"] {
        ssh.args(["-o", option]);
    }
    // In a group of its own, it outlasts a Ctrl-C that this program handles.
    ssh.args(["--", login, SHELL]).process_group(0);
    ssh.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    ssh.spawn().map_err(|cause| cannot_run(&ssh, cause))
}

/// Kills ssh if it has been stopped for using the terminal, after giving `note` the reason.
///
/// `BatchMode` does not reach the ssh that a `ProxyJump` starts, so that one may ask for a password.
pub(super) fn end_if_prompting(ssh: &Child, note: impl FnOnce(&str)) {
    let pid = Pid::from_raw(ssh.id().cast_signed());
    let state = waitid(Id::Pid(pid), WaitPidFlag::WSTOPPED | WaitPidFlag::WNOHANG);
    if let Ok(WaitStatus::Stopped(_, Signal::SIGTTIN | Signal::SIGTTOU)) = state {
        note(PROMPTED);
        let _ = killpg(pid, Signal::SIGKILL);
    }
}

/// The names that `uname -m` has for this build's architecture, as a shell pattern.
fn architecture() -> &'static str {
    match std::env::consts::ARCH {
        "powerpc64" => "ppc64*",
        "x86" => "i?86|x86_64",
        "arm" => "arm*|aarch64",
        other => other,
    }
}

/// The script that uploads the parts of the snapshot that are missing, and starts it as the agent.
///
/// It is one compound command, so that the shell has read all of it before their bytes follow.
/// A draft is named as a pending file is, so that gc removes one that is left behind.
fn script(program: &Program, snapshot: &Snapshot, folder: &Path) -> Result<String> {
    let quote = |word: &str| {
        shlex::try_quote(word).map(String::from).map_err(|why| error::invalid(why.to_string()))
    };
    let quote_path = |path: &Path| {
        quote(path.to_str().ok_or_else(|| err!("the path {path:?} is not UTF-8; rename it"))?)
    };
    let words: Vec<String> =
        program.argv(&[AGENT_ROLE])[1..].iter().map(|word| quote(word)).collect::<Result<_>>()?;
    let variables =
        program.env.iter().map(|(name, value)| Ok(format!("{name}={} ", quote(value)?)));
    let variables: String = variables.collect::<Result<_>>()?;
    // The program's path is that in a folder at the root, and only the agent knows the real one.
    let snapshots: PathBuf = program.path.parent().into_iter().flatten().skip(1).collect();
    let dir = quote(&Path::new(".").join(folder).join(snapshots).to_string_lossy())?;
    let mut steps = String::new();
    for (number, part) in snapshot.parts.iter().enumerate() {
        let path = quote_path(&part.path)?;
        steps += &match &part.content {
            Content::Link(target) => format!("keep_link \"$dir\"/{path} {}\n", quote_path(target)?),
            file => format!("keep_file \"$dir\"/{path} {} {number}\n", file.length()?),
        };
    }
    let name = &snapshot.name;
    let (architecture, words) = (architecture(), words.join(" "));
    Ok(format!(
        r#"{{
PATH=$PATH:$SENDOFF_PATH; unset SENDOFF_PATH; umask go-w
case $(uname -m) in {architecture}) ;; *) echo "sendoff-architecture $(uname -m)"; exit ;; esac
keep_file() {{
  [ -f "$1" ] && [ "$(wc -c <"$1")" = "$2" ] && return
  mkdir -p "${{1%/*}}" && draft=$(mktemp "${{1%/*}}/.tmp.upload.XXXXXX") || exit
  echo "sendoff-upload $3"
  head -c "$2" >"$draft" && [ "$(wc -c <"$draft")" = "$2" ] && chmod +rx "$draft" && sync "$draft" && mv "$draft" "$1" || {{ rm -f "$draft"; exit 1; }}
}}
keep_link() {{
  [ -L "$1" ] || {{ mkdir -p "${{1%/*}}" && ln -sn -- "$2" "$1"; }} || [ -L "$1" ] || exit
}}
dir={dir}
{steps}{variables}exec "$dir/{name}" {words}
}}
"#
    ))
}

/// Uploads this build unless `folder` has it, and starts it.
///
/// It returns `true` once the agent has greeted, and `false` if the connection closed before that.
pub(super) fn start_agent(
    login: &str,
    folder: &Path,
    mut to: impl Write,
    from: impl BufRead,
) -> Result<bool> {
    let program = build::program(&Folder::new(Path::new("/"))?)?;
    let snapshot = Snapshot::get()?;
    let (script, mut is_announced) = (script(&program, snapshot, folder)?, false);
    for line in from.take(MAX_BANNER_BYTES).split(b'\n').map_while(io::Result::ok) {
        let line = String::from_utf8_lossy(&line);
        let sent = match line.trim_end().split(' ').collect::<Vec<_>>().as_slice() {
            ["sendoff-shell"] => to.write_all(script.as_bytes()),
            ["sendoff-upload", number] => {
                let part = number.parse().ok().and_then(|number: usize| snapshot.parts.get(number));
                let Some(part) = part else { continue };
                if !std::mem::replace(&mut is_announced, true) {
                    sendoff_store::info!("uploading this build to {login}");
                }
                part.content.write_to(&mut to)?
            }
            ["sendoff-architecture", theirs] => {
                let (ours, target) = (std::env::consts::ARCH, theirs.replace("ppc64", "powerpc64"));
                bail!(
                    "this program is built for {ours}, and {login} is {theirs}; a job runs the very program that \
                     submits it, so build it with `--target {target}-unknown-linux-musl` and run that on an \
                     {theirs} machine or under qemu-user"
                );
            }
            [GREETING] => return Ok(true),
            _ => Ok(()),
        };
        if sent.is_err() {
            break;
        }
    }
    Ok(false)
}

/// The error for a connection that closed, and whether trying again could help.
pub(super) fn explain(login: &str, stderr: &str) -> (Error, bool) {
    let has = |words: &[&str]| words.iter().any(|word| stderr.contains(word));
    let rebuild = format!(
        "build it with `cargo build --target {}-unknown-linux-musl`, which needs no library there, or on the cluster",
        std::env::consts::ARCH
    );
    let (kind, what, may_retry) = if has(&["GLIBC_"]) {
        let cure = format!(
            "build it with `cargo zigbuild --target {}-unknown-linux-gnu.2.17`, or on the cluster",
            std::env::consts::ARCH
        );
        (Invalid, format!("{login} has an older glibc than this program needs; {cure}"), false)
    } else if has(&["error while loading shared libraries", "cannot execute", "Exec format error"])
    {
        (Invalid, format!("{login} cannot run this program; {rebuild}"), false)
    } else if has(&[PROMPTED]) {
        let cure = "load a key for that host, or open a ControlMaster connection first";
        (
            Unreachable,
            format!(
                "ssh cannot reach {login} without a password, a code or a new host key; {cure}"
            ),
            false,
        )
    } else if has(&["Host key verification failed"]) {
        let cure = format!("run `ssh {login}` once, and check its key");
        (Unreachable, format!("ssh does not trust {login}; {cure}"), false)
    } else if has(&["Permission denied (", "Too many authentication failures"]) {
        // Trying again could lock the account.
        let cure = "it cannot ask for a password or a code, so load a key, or open a ControlMaster connection first";
        (Unreachable, format!("ssh cannot log in to {login}; {cure}"), false)
    } else {
        (Unreachable, format!("cannot start sendoff on {login}"), true)
    };
    (error::new(kind, format!("{what}\n{stderr}").trim_end()), may_retry)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_network_fault_is_worth_another_try() {
        let table = [
            (
                "./bin/x: /lib64/libc.so.6: version `GLIBC_2.34' not found (required by ./bin/x)",
                "older glibc",
                false,
            ),
            (
                "./bin/x: error while loading shared libraries: libssl.so.3: cannot open",
                "-linux-musl",
                false,
            ),
            ("Host key verification failed.", "check its key", false),
            (
                "me@login: Permission denied (publickey,keyboard-interactive).",
                "ControlMaster",
                false,
            ),
            (
                "ssh: connect to host login port 22: Network is unreachable",
                "Network is unreachable",
                true,
            ),
        ];
        for (said, cure, may_pass) in table {
            let (error, is_worth_it) = explain("login", said);
            assert!(error.to_string().contains(cure), "{error}");
            assert_eq!(is_worth_it, may_pass, "{said}");
        }
    }
}
