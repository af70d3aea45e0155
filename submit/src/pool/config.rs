//! The workers that a pool may ask for, and where its hub listens.

use std::{
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use sendoff_backend::{BackendKind, Memory, Options};
use sendoff_pool::{HubConfig, ProfileSpec};
use sendoff_store::{Result, bail};

use crate::Executor;

/// A kind of worker that a [`Pool`](crate::Pool) may ask the scheduler for.
///
/// Its options lie over those of the pool's executor. It has one CPU, no GPU and no memory to
/// share out unless either of them says otherwise.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a profile does nothing until a pool is given it"]
pub struct WorkerProfile(pub(super) ProfileSpec);

impl WorkerProfile {
    /// A profile with nothing set. Its workers' jobs are named `pool-NAME`.
    pub fn new(name: impl Into<String>) -> Self {
        Self(ProfileSpec::new(name))
    }

    /// Lays `options` over those that the workers' jobs have so far. Their `timeout` is a worker's life.
    pub fn options(self, options: Options) -> Self {
        Self(ProfileSpec { options: self.0.options.merge(options), ..self.0 })
    }

    /// Each worker's CPUs.
    pub fn cpus(self, count: u32) -> Self {
        self.options(Options::new().cpus(count))
    }

    /// Each worker's GPUs.
    pub fn gpus(self, count: u32) -> Self {
        self.options(Options::new().gpus(count))
    }

    /// Each worker's memory.
    pub fn memory(self, amount: Memory) -> Self {
        self.options(Options::new().memory(amount))
    }

    /// Adds a bash line to run before each worker, as [`Options::setup`] does.
    pub fn setup(self, line: impl Into<String>) -> Self {
        Self(ProfileSpec { options: self.0.options.setup(line), ..self.0 })
    }

    /// Adds a label, which a call can ask for with [`Needs::label`](crate::Needs::label).
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.0.labels.insert(label.into());
        self
    }

    /// The most workers of this profile at one time. The default is 4.
    pub fn max_workers(self, count: u32) -> Self {
        Self(ProfileSpec { max_workers: count, ..self.0 })
    }

    /// How long a worker stays without a call. The default is 5 minutes.
    pub fn max_idle(self, limit: Duration) -> Self {
        Self(ProfileSpec { max_idle: limit, ..self.0 })
    }

    /// Cancels a worker's job that has not attached in this time. By default it may take any time.
    pub fn provision_timeout(self, limit: Duration) -> Self {
        Self(ProfileSpec { provision_timeout: Some(limit), ..self.0 })
    }

    /// How many requests in a row may bring no worker before the calls that need one fail.
    /// The default is 5.
    pub fn max_tries(self, count: u32) -> Self {
        Self(ProfileSpec { max_tries: count, ..self.0 })
    }
}

/// A pool's profiles, and the address of its hub.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use = "a configuration does nothing until a pool is given it"]
pub struct PoolConfig {
    pub(super) profiles: Vec<WorkerProfile>,
    pub(super) listen: Option<SocketAddr>,
    pub(super) advertise: Option<String>,
}

impl PoolConfig {
    /// No profiles.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a profile, in place of any that has its name.
    pub fn profile(mut self, profile: WorkerProfile) -> Self {
        self.profiles.retain(|earlier| earlier.0.name != profile.0.name);
        self.profiles.push(profile);
        self
    }

    /// Where the hub listens; port 0 is any free port. The default is every IPv4 interface.
    ///
    /// With the local back end it listens on loopback, whatever is set here.
    pub fn listen(self, address: impl Into<SocketAddr>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// The host name or IP address at which the nodes reach the hub. The default is the address of
    /// [`listen`](Self::listen) if that names one interface, and else this machine's name.
    pub fn advertise(self, host: impl Into<String>) -> Self {
        Self { advertise: Some(host.into()), ..self }
    }

    pub(super) fn resolve(self, executor: &Executor) -> Result<HubConfig> {
        // A worker cannot run in the thread that waits for it.
        let kind = executor.kind()?;
        let backend = if kind == BackendKind::Inline { BackendKind::Local } else { kind };
        let (listen, advertise) = self.addresses(backend);
        if advertise.as_ref().is_some_and(|host| host.trim().is_empty()) {
            bail!("the pool's `advertise` is empty; give a host, or unset it");
        }
        let base = executor.options();
        let profiles = self.profiles.into_iter().map(|profile| profile.0.resolve(&base, backend));
        let profiles = profiles.collect::<Result<_>>()?;
        Ok(HubConfig { folder: executor.folder().into(), backend, listen, advertise, profiles })
    }

    fn addresses(&self, backend: BackendKind) -> (SocketAddr, Option<String>) {
        let (listen, advertise) = match backend {
            BackendKind::Local => {
                let asked = self.listen.filter(|address| address.ip().is_loopback());
                (asked.unwrap_or((Ipv4Addr::LOCALHOST, 0).into()), None)
            }
            _ => (self.listen.unwrap_or((Ipv4Addr::UNSPECIFIED, 0).into()), self.advertise.clone()),
        };
        (listen, advertise.or((!listen.ip().is_unspecified()).then(|| listen.ip().to_string())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_local_hub_is_on_loopback_whatever_is_asked() {
        let open = PoolConfig::new().listen(([0, 0, 0, 0], 7000)).advertise("login1");
        let one = PoolConfig::new().listen(([192, 0, 2, 1], 0));
        for (config, backend, listen, advertise) in [
            (&PoolConfig::new(), BackendKind::Local, "127.0.0.1:0", Some("127.0.0.1")),
            (&open, BackendKind::Local, "127.0.0.1:0", Some("127.0.0.1")),
            (&one, BackendKind::Local, "127.0.0.1:0", Some("127.0.0.1")),
            (&PoolConfig::new(), BackendKind::Slurm, "0.0.0.0:0", None),
            (&open, BackendKind::Slurm, "0.0.0.0:7000", Some("login1")),
            (&one, BackendKind::Slurm, "192.0.2.1:0", Some("192.0.2.1")),
        ] {
            let expected = (listen.parse().unwrap(), advertise.map(String::from));
            assert_eq!(config.addresses(backend), expected, "{config:?} on {backend}");
        }
    }
}
