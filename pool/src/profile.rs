//! The kinds of worker that a pool may ask for, and which of them covers a call.

use std::{collections::BTreeSet, time::Duration};

use sendoff_backend::{BackendKind, Memory, Options, Settings};
use sendoff_store::{Result, bail, err, error};
use serde::{Deserialize, Serialize};

use crate::{
    Needs,
    needs::{Resources, describe},
};

/// A profile as its user gave it. `WorkerProfile` documents the fields.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProfileSpec {
    pub name: String,
    pub options: Options,
    pub labels: BTreeSet<String>,
    pub max_workers: u32,
    pub max_idle: Duration,
    pub provision_timeout: Option<Duration>,
    pub max_tries: u32,
}

/// A profile that has been checked and laid over its executor's options.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ResolvedProfile {
    pub spec: ProfileSpec,
    pub(crate) share: Resources,
    pub(crate) time_limit: Option<Duration>,
    /// The settings of a worker's job.
    pub(crate) settings: Settings,
    /// The settings that say how often a call runs again.
    pub(crate) call_settings: Settings,
}

impl ProfileSpec {
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            options: Options::new(),
            labels: BTreeSet::new(),
            max_workers: 4,
            max_idle: Duration::from_secs(300),
            provision_timeout: None,
            max_tries: 5,
        }
    }

    /// Checks every field but `options`.
    pub fn check(&self) -> Result<(), &'static str> {
        let zero = Some(Duration::ZERO);
        let faults = [
            (self.name.is_empty(), "give it a name"),
            (self.max_workers == 0, "max_workers is zero; give at least 1"),
            (self.max_tries == 0, "max_tries is zero; give at least 1"),
            (self.max_idle.is_zero(), "max_idle is zero; give a worker time to get a call"),
            (self.provision_timeout == zero, "provision_timeout is zero; give more"),
        ];
        faults.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, why)| Err(why))
    }

    pub fn resolve(self, base: &Options, backend: BackendKind) -> Result<ResolvedProfile> {
        let name = &self.name;
        let refuse = |why: &str| err!("the pool's profile {name:?}: {why}");
        self.check().map_err(refuse)?;
        let options = base.clone().merge(Options::new().name(format!("pool-{name}")));
        let mut options = options.merge(self.options.clone());
        if matches!(backend, BackendKind::Slurm | BackendKind::Pbs | BackendKind::GridEngine) {
            // These would requeue a preempted worker that the pool has already replaced.
            options = options.sbatch("no-requeue", "");
        }
        let (base, asked) = (Settings::from(base.clone()), Settings::from(options));
        sendoff_backend::validate(&asked).map_err(|why| refuse(&why.to_string()))?;
        if asked.ranks() > 1 {
            let why = "a worker is one process on one node; unset nodes and tasks_per_node";
            return Err(refuse(why));
        }
        if asked.login != base.login {
            return Err(refuse("`login` belongs to the pool's executor; set it there"));
        }
        if asked.may_grow() {
            return Err(refuse(
                "a call cannot move to a larger worker, so unset max_memory and max_timeout",
            ));
        }
        let cpus = asked.cpus.unwrap_or(1);
        let gpus = asked.gpus.or(asked.gpus_per_node).or(asked.gpus_per_task).unwrap_or(0);
        let each = [(asked.memory, 1), (asked.memory_per_cpu, cpus), (asked.memory_per_gpu, gpus)];
        let total = |(each, count)| Some(Memory::as_bytes(each?).saturating_mul(u64::from(count)));
        let memory = each.into_iter().find_map(total);
        Ok(ResolvedProfile {
            spec: self,
            share: Resources { cpus, gpus, memory: memory.unwrap_or(0) },
            time_limit: asked.timeout.map(|timeout| timeout.0),
            call_settings: asked.clone(),
            // A worker's job is never started twice, since the pool asks for a new one.
            settings: Settings {
                retries: None,
                max_timeouts: Some(0),
                max_requeues: Some(0),
                resumable: None,
                resume_from: None,
                login: None,
                codec: base.codec,
                ..asked
            },
        })
    }
}

/// The smallest profile that covers `needs`. Among equals it is the one with the fewest labels,
/// then the shortest time limit, then the first.
pub fn smallest_covering(profiles: &[ResolvedProfile], needs: &Needs) -> Result<usize> {
    if needs.share.cpus == 0 {
        bail!("a call needs at least one CPU; leave `cpus` unset for 1");
    }
    let covering = profiles.iter().enumerate();
    let covering =
        covering.filter(|(_, it)| needs.are_met_by(it.share, &it.spec.labels, it.time_limit));
    let smallest = covering.min_by_key(|(_, profile)| {
        (profile.share, profile.spec.labels.len(), profile.time_limit.unwrap_or(Duration::MAX))
    });
    smallest.map(|(at, _)| at).ok_or_else(|| error::invalid(refusal(profiles, needs)))
}

fn refusal(profiles: &[ResolvedProfile], needs: &Needs) -> String {
    if profiles.is_empty() {
        return "the pool has no profiles; add a WorkerProfile, or [pool.profile.NAME] to sendoff.toml"
            .into();
    }
    let listed = profiles.iter().map(|ResolvedProfile { spec, share, time_limit, .. }| {
        format!("{:?} has {}", spec.name, describe(*share, &spec.labels, *time_limit))
    });
    let listed = listed.collect::<Vec<_>>().join("; ");
    if !profiles.iter().any(|it| needs.are_met_by(it.share, &it.spec.labels, None)) {
        return format!(
            "no profile covers a call that needs {needs} ({listed}); add one that does"
        );
    }
    format!(
        "a call that needs {needs} is longer than any worker for it lives ({listed}); \
         raise a profile's timeout, or submit it as a job"
    )
}

#[cfg(test)]
mod tests {
    use sendoff_backend::Memory;

    use super::*;

    fn spec(name: &str, options: Options) -> ProfileSpec {
        ProfileSpec { options, ..ProfileSpec::new(name) }
    }

    const MINUTE: Duration = Duration::from_secs(60);

    #[test]
    fn the_smallest_profile_that_covers_a_call() {
        let options = |cpus, minutes| Options::new().cpus(cpus).timeout(MINUTE * minutes);
        let profiles = [
            spec("gpu", options(2, 60).gpus(2)),
            spec("wide", options(32, 10).memory(Memory::gib(64))),
            ProfileSpec { labels: ["matlab".into()].into(), ..spec("licensed", options(4, 10)) },
            spec("long", options(4, 600)),
            spec("small", options(4, 10)),
        ]
        .map(|profile| profile.resolve(&Options::new(), BackendKind::Local).unwrap());
        let needs = Needs::new;
        for (needs, expected) in [
            (needs(), Ok("small")),
            (needs().cpus(4), Ok("small")),
            (needs().cpus(5), Ok("wide")),
            (needs().memory(Memory::mib(1)), Ok("wide")),
            (needs().gpus(1), Ok("gpu")),
            (needs().label("matlab"), Ok("licensed")),
            (needs().duration(MINUTE * 9), Ok("small")),
            (needs().duration(MINUTE * 10), Ok("long")),
            (needs().cpus(33), Err("no profile covers")),
            (needs().cpus(3).gpus(1), Err("no profile covers")),
            (needs().memory(Memory::gib(65)), Err("no profile covers")),
            (needs().label("matlab").label("other"), Err("no profile covers")),
            (needs().gpus(1).duration(MINUTE * 61), Err("longer than any worker")),
            (needs().duration(Duration::MAX), Err("longer than any worker")),
            (needs().cpus(0), Err("at least one CPU")),
        ] {
            match (smallest_covering(&profiles, &needs), expected) {
                (Ok(at), Ok(name)) => assert_eq!(profiles[at].spec.name, name, "{needs}"),
                (Err(error), Err(words)) => assert!(error.to_string().contains(words), "{error}"),
                (found, _) => panic!("{needs}: {found:?}"),
            }
        }
        assert!(smallest_covering(&[], &needs()).unwrap_err().to_string().contains("no profiles"));
    }

    #[test]
    fn a_profile_lies_over_the_executor() {
        let base = Options::new().cpus(8).memory_per_cpu(Memory::gib(2)).retries(2);
        let profile = spec("a", Options::new().cpus(3).gpus(1));
        let resolved = profile.resolve(&base, BackendKind::Local).unwrap();
        assert_eq!(resolved.share, Resources { cpus: 3, gpus: 1, memory: 6 << 30 });
        assert_eq!((resolved.call_settings.retries, resolved.settings.retries), (Some(2), None));

        let profile = || ProfileSpec::new("a");
        for (wrong, word) in [
            (spec("a", Options::new().cpus(0)), "cpus"),
            (ProfileSpec { max_workers: 0, ..profile() }, "max_workers"),
            (ProfileSpec { max_tries: 0, ..profile() }, "max_tries"),
            (ProfileSpec { max_idle: Duration::ZERO, ..profile() }, "max_idle"),
            (spec("a", Options::new().nodes(2)), "one node"),
        ] {
            let error = wrong.resolve(&base, BackendKind::Local).unwrap_err().to_string();
            assert!(error.contains("profile \"a\"") && error.contains(word), "{error}");
        }
    }
}
