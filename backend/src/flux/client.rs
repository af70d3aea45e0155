//! Finding an instance, and calling `flux` on it.

use std::{
    env,
    ffi::OsStr,
    io::ErrorKind as Io,
    os::unix::net::UnixStream,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use sendoff_store::{Error, ErrorKind, Result, err, error, process::host};

use super::id::FluxId;
use crate::{
    SchedulerId, Settings,
    command::{self, CommandOutput},
};

pub(super) const DEADLINE: Duration = Duration::from_secs(45);
pub(super) const URI_VARIABLE: &str = "FLUX_URI";
pub(super) const PROGRAM_VARIABLE: &str = "SENDOFF_FLUX_PROGRAM";
/// Flux's commands send all their requests at once, and abort at a little over a thousand.
pub(super) const IDS_PER_CALL: usize = 500;

/// The way to one instance. With no URI, `flux` looks for the system's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Instance(pub Option<String>);

impl Instance {
    /// The one that this process is in.
    pub fn enclosing() -> Self {
        Self(env::var(URI_VARIABLE).ok().filter(|uri| !uri.is_empty()))
    }

    /// The one that the option `env` names, or else the one that this process is in.
    pub fn chosen(settings: &Settings) -> Self {
        let named = settings.env.as_ref().and_then(|env| env.get(URI_VARIABLE));
        named.map_or_else(Self::enclosing, |uri| Self(Some(uri.clone())))
    }

    /// The one that has `job`.
    pub fn of(job: &SchedulerId) -> Self {
        let Some(address) = job.cluster.as_deref() else { return Self::enclosing() };
        if let Some(socket) = socket_on(host(), address) {
            return Self(Some(format!("local://{socket}")));
        }
        // Each node of an instance has a socket of its own, which saves the way through ssh.
        let near = Self::enclosing();
        let is_the_same = FluxId::parse(&job.id).is_some_and(|id| {
            near.call(["job", "eventlog", &id.to_string()], "show a job").is_ok()
        });
        if is_the_same { near } else { Self(Some(address.to_owned())) }
    }

    /// A URI that holds on any host. An error says what is missing.
    pub fn address(&self) -> Result<String> {
        let attribute = |name| self.call(["getattr", name], "find the instance");
        let local = attribute("local-uri")?.trim().to_owned();
        let socket = local.trim_start_matches("local://");
        Ok(match &self.0 {
            Some(uri) if uri.starts_with("ssh://") => uri.clone(),
            _ if Path::new(socket).exists() => format!("ssh://{}{socket}", host()),
            // Behind `flux proxy`, whose own socket ends with it.
            _ => format!("ssh://{}{socket}", attribute("hostname")?.trim()),
        })
    }

    /// Whether it was a user's instance on this host, and is no more. The system's, whose socket
    /// is `local`, comes back with its jobs.
    pub fn has_ended(&self) -> bool {
        let socket = self.0.as_deref().and_then(|uri| uri.strip_prefix("local://"));
        socket.filter(|socket| !socket.ends_with("/local")).is_some_and(|socket| {
            UnixStream::connect(socket)
                .is_err_and(|cause| matches!(cause.kind(), Io::NotFound | Io::ConnectionRefused))
        })
    }

    pub fn flux(&self) -> Result<Command> {
        let mut flux = program()?;
        self.aim(&mut flux);
        // Inside a job, this would hide all that is not the job's own.
        flux.env_remove("FLUX_KVS_NAMESPACE");
        flux.envs([("LC_ALL", "C"), ("FLUX_F58_FORCE_ASCII", "1")]);
        Ok(flux)
    }

    pub fn aim(&self, flux: &mut Command) {
        match &self.0 {
            Some(uri) => flux.env(URI_VARIABLE, uri),
            None => flux.env_remove(URI_VARIABLE),
        };
    }

    pub fn run(&self, words: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<CommandOutput> {
        command::run(self.flux()?.args(words), DEADLINE)
    }

    /// Runs a command that must succeed, and gives what it printed. `action` follows "could not".
    pub fn call(
        &self,
        words: impl IntoIterator<Item: AsRef<OsStr>>,
        action: &str,
    ) -> Result<String> {
        self.answer(self.run(words)?, action)
    }

    /// What a command printed, or its failure.
    pub fn answer(&self, output: CommandOutput, action: &str) -> Result<String> {
        if output.succeeded() { Ok(output.stdout) } else { Err(self.failure(&output, action)) }
    }

    /// The error of a failed command, in Flux's own words.
    pub fn failure(&self, output: &CommandOutput, action: &str) -> Error {
        let words = output.words();
        let message = match (&self.0, is_unconnected(&words)) {
            (None, true) => format!(
                "there is no Flux instance: {URI_VARIABLE} is not set, and the system has none \
                 ({words}); run this inside `flux start` or `flux alloc`, or use another executor"
            ),
            (Some(uri), true) => format!(
                "there is no Flux instance at {uri} ({words}); start one, or correct {URI_VARIABLE}"
            ),
            _ if output.code().is_none() || is_silence(&words) => {
                format!("could not reach Flux to {action}: {words}; check it with `flux uptime`")
            }
            _ => return refusal(action, &words),
        };
        error::new(ErrorKind::Unreachable, message)
    }
}

/// `flux`, from `PATH` or else from where the job's submitter had it: a setup line may change `PATH`.
pub(super) fn program() -> Result<Command> {
    command::program("Flux", "flux").or_else(|missing| {
        let mut flux = Command::new(env::var_os(PROGRAM_VARIABLE).ok_or(missing)?);
        flux.stdin(Stdio::null());
        Ok(flux)
    })
}

pub(super) fn refusal(action: &str, words: &str) -> Error {
    err!(Refused, "Flux refused to {action}: {words}")
}

fn is_unconnected(words: &str) -> bool {
    words.contains("flux_open") || words.contains("Unable to connect to Flux")
}

/// Whether the broker went away, or lacks a service, as it does while it starts or stops.
pub(super) fn is_silence(words: &str) -> bool {
    let signs = [
        "Connection reset",
        "Broken pipe",
        "No route to host",
        "Function not implemented",
        "No service matching",
        "Upstream Flux broker is offline",
    ];
    is_unconnected(words) || signs.iter().any(|sign| words.contains(sign))
}

/// The path in `address`, if it names `host`.
fn socket_on<'a>(host: &str, address: &'a str) -> Option<&'a str> {
    address.strip_prefix("ssh://")?.strip_prefix(host).filter(|path| path.starts_with('/'))
}

#[cfg(test)]
mod tests {
    use std::os::unix::{net::UnixListener, process::ExitStatusExt};

    use super::*;

    #[test]
    fn only_this_hosts_socket_is_opened_directly() {
        assert_eq!(socket_on("n1", "ssh://n1/run/flux/local"), Some("/run/flux/local"));
        assert_eq!(socket_on("n1", "ssh://n10/run/flux/local"), None);
    }

    #[test]
    fn an_instance_has_ended_once_nothing_listens() {
        let dir = tempfile::tempdir().unwrap();
        let at = |name| Instance(Some(format!("local://{}/{name}", dir.path().display())));
        let _broker = UnixListener::bind(dir.path().join("local-0")).unwrap();
        let ended = ["local-0", "local-1", "local"].map(|name| at(name).has_ended());
        assert_eq!(ended, [false, true, false]);
    }

    #[test]
    fn silence_is_told_from_refusal() {
        for (stderr, kind, words) in [
            (
                "flux: flux_open: No such file or directory",
                ErrorKind::Unreachable,
                "no Flux instance",
            ),
            ("[Errno 1] Invalid queue 'nosuch' specified", ErrorKind::Refused, "Invalid queue"),
        ] {
            let status = Some(ExitStatusExt::from_raw(256));
            let output = CommandOutput { status, stdout: String::new(), stderr: stderr.into() };
            let error = Instance(None).failure(&output, "take the job");
            assert_eq!((error.kind(), error.to_string().contains(words)), (kind, true), "{error}");
        }
    }
}
