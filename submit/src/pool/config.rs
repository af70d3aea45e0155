//! The workers that a pool may ask for, and where its hub listens.

mod file;

use std::{
    collections::BTreeSet,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
};

use sendoff_backend::{BackendKind, Settings};
use sendoff_store::error;

use super::{
    hub::{Offer, Plan},
    needs::Share,
};
use crate::{Executor, Memory, Options, Result};

const MAX_WORKERS: u32 = 4;
const MAX_IDLE: Duration = Duration::from_secs(300);
const MAX_TRIES: u32 = 5;
/// So that a call that stops its own worker's job cannot do so for ever.
const MAX_INTERRUPTIONS: u32 = 20;

/// A kind of worker that a [`Pool`](crate::Pool) may ask the scheduler for.
///
/// Its options lie over those of the pool's executor. It has one CPU, no GPU and no memory to
/// share out unless either of them says otherwise.
#[derive(Clone, Debug, PartialEq)]
#[must_use = "a profile does nothing until a pool is given it"]
pub struct WorkerProfile {
    name: String,
    options: Options,
    labels: BTreeSet<String>,
    max_workers: u32,
    max_idle: Duration,
    provision_timeout: Option<Duration>,
    max_tries: u32,
}

impl WorkerProfile {
    /// A profile with nothing set. Its workers' jobs are named `pool-NAME`.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            options: Options::new(),
            labels: BTreeSet::new(),
            max_workers: MAX_WORKERS,
            max_idle: MAX_IDLE,
            provision_timeout: None,
            max_tries: MAX_TRIES,
        }
    }

    /// Lays `options` over those that the workers' jobs have so far. Their `timeout` is a worker's life.
    pub fn options(self, options: Options) -> Self {
        Self { options: self.options.merge(options), ..self }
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
        Self { options: self.options.setup(line), ..self }
    }

    /// Adds a label, which a call can ask for with [`Needs::label`](crate::Needs::label).
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.labels.insert(label.into());
        self
    }

    /// The most workers of this profile at one time. The default is 4.
    pub fn max_workers(self, count: u32) -> Self {
        Self { max_workers: count, ..self }
    }

    /// How long a worker stays without a call. The default is 5 minutes.
    pub fn max_idle(self, limit: Duration) -> Self {
        Self { max_idle: limit, ..self }
    }

    /// Cancels a worker's job that has not attached in this time. By default it may take any time.
    pub fn provision_timeout(self, limit: Duration) -> Self {
        Self { provision_timeout: Some(limit), ..self }
    }

    /// How many requests in a row may bring no worker before the calls that need one fail.
    /// The default is 5.
    pub fn max_tries(self, count: u32) -> Self {
        Self { max_tries: count, ..self }
    }

    /// Checks what is not an option.
    fn check(&self) -> Result<(), &'static str> {
        let faults = [
            (self.name.is_empty(), "give it a name"),
            (self.max_workers == 0, "max_workers is zero; give at least 1"),
            (self.max_tries == 0, "max_tries is zero; give at least 1"),
            (self.max_idle.is_zero(), "max_idle is zero; give a worker time to get a call"),
            (
                self.provision_timeout == Some(Duration::ZERO),
                "provision_timeout is zero; give more",
            ),
        ];
        faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, why)| Err(why))
    }

    pub(super) fn offer(self, base: &Options, backend: BackendKind) -> Result<Offer> {
        let name = self.name.clone();
        let refuse = |why: &str| error::invalid(format!("the pool's profile {name:?}: {why}"));
        self.check().map_err(refuse)?;
        let options = base.clone().merge(Options::new().name(format!("pool-{name}")));
        let mut options = options.merge(self.options);
        if backend == BackendKind::Slurm {
            // Slurm would requeue a preempted worker that the pool has already replaced.
            options = options.sbatch("no-requeue", "");
        }
        let asked = Settings::from(options);
        asked.validate().map_err(|why| refuse(&why.to_string()))?;
        if asked.ranks() > 1 {
            return Err(refuse(
                "a worker is one process on one node; unset nodes and tasks_per_node",
            ));
        }
        if asked.login != Settings::from(base.clone()).login {
            return Err(refuse("`login` belongs to the pool's executor; set it there"));
        }
        let cpus = asked.cpus.unwrap_or(1);
        let gpus = asked.gpus.or(asked.gpus_per_node).or(asked.gpus_per_task).unwrap_or(0);
        let amounts =
            [(asked.memory, 1), (asked.memory_per_cpu, cpus), (asked.memory_per_gpu, gpus)];
        let memory = amounts
            .into_iter()
            .find_map(|(each, count)| Some(each?.as_bytes().saturating_mul(count.into())));
        Ok(Offer {
            share: Share { cpus, gpus, memory: memory.unwrap_or(0) },
            life: asked.timeout.map(|timeout| timeout.0),
            labels: self.labels,
            max_workers: self.max_workers,
            max_idle: self.max_idle,
            provision_timeout: self.provision_timeout,
            max_tries: self.max_tries,
            retries: asked.retries.unwrap_or(0),
            max_timeouts: asked.timeouts_allowed(),
            max_interruptions: asked.max_requeues.unwrap_or(MAX_INTERRUPTIONS),
            // The budgets are the calls'. A worker's job is never started twice: the pool asks anew.
            settings: Settings {
                retries: None,
                max_timeouts: Some(0),
                max_requeues: Some(0),
                resumable: None,
                resume_from: None,
                login: None,
                codec: Settings::from(base.clone()).codec,
                ..asked
            },
            name,
        })
    }
}

/// A pool's profiles, and the address of its hub.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use = "a configuration does nothing until a pool is given it"]
pub struct PoolConfig {
    profiles: Vec<WorkerProfile>,
    listen: Option<SocketAddr>,
    advertise: Option<String>,
}

impl PoolConfig {
    /// No profiles.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a profile, in place of any that has its name.
    pub fn profile(mut self, profile: WorkerProfile) -> Self {
        self.profiles.retain(|earlier| earlier.name != profile.name);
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

    pub(super) fn plan(self, executor: &Executor) -> Result<Plan> {
        // A worker cannot run in the thread that waits for it.
        let backend = Some(executor.kind()?)
            .filter(|kind| *kind != BackendKind::Inline)
            .unwrap_or(BackendKind::Local);
        let (listen, advertise) = self.addresses(backend);
        if advertise.as_ref().is_some_and(|host| host.trim().is_empty()) {
            return Err(error::invalid(
                "the pool's `advertise` is empty; give a host, or unset it",
            ));
        }
        let base = executor.options();
        let offers = self.profiles.into_iter().map(|profile| profile.offer(&base, backend));
        let offers = offers.collect::<Result<_>>()?;
        Ok(Plan { folder: executor.folder().into(), backend, listen, advertise, offers })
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

    #[test]
    fn a_profile_lies_over_the_executor() {
        let base = Options::new().cpus(8).memory_per_cpu(Memory::gib(2)).retries(2);
        let offer =
            WorkerProfile::new("a").cpus(3).gpus(1).offer(&base, BackendKind::Local).unwrap();
        assert_eq!(offer.share, Share { cpus: 3, gpus: 1, memory: 6 << 30 });
        assert_eq!((offer.retries, offer.settings.retries), (2, None));

        let profile = || WorkerProfile::new("a");
        for (wrong, word) in [
            (profile().cpus(0), "cpus"),
            (profile().max_workers(0), "max_workers"),
            (profile().max_tries(0), "max_tries"),
            (profile().max_idle(Duration::ZERO), "max_idle"),
            (profile().options(Options::new().nodes(2)), "one node"),
        ] {
            let error = wrong.offer(&base, BackendKind::Local).unwrap_err().to_string();
            assert!(error.contains("profile \"a\"") && error.contains(word), "{error}");
        }
    }
}
