//! The back ends by name. This is the only place that lists them.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, LazyLock, Mutex},
};

use sendoff_store::{Folder, JobDir, Result, err, lock};
use serde::{Deserialize, Serialize};

use crate::{
    Allocation, Backend, flux, gridengine::GridEngine, inline::Inline, local, pbs::Pbs, qsub, slurm,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum BackendKind {
    Slurm,
    Flux,
    Pbs,
    GridEngine,
    Local,
    Inline,
}

impl BackendKind {
    pub const ALL: [BackendKind; 6] =
        [Self::Slurm, Self::Flux, Self::Pbs, Self::GridEngine, Self::Local, Self::Inline];

    pub fn name(self) -> &'static str {
        match self {
            Self::Slurm => "slurm",
            Self::Flux => "flux",
            Self::Pbs => "pbs",
            Self::GridEngine => "gridengine",
            Self::Local => "local",
            Self::Inline => "inline",
        }
    }

    /// The scheduler to use here. A failing one still counts, so that work never lands
    /// on a login node unasked. Flux comes first, since an instance may run within a Slurm job.
    pub fn detect() -> Self {
        if flux::Flux::encloses_us() {
            Self::Flux
        } else if slurm::Slurm::is_installed() && slurm::Slurm::is_configured() {
            Self::Slurm
        } else if <Pbs as qsub::Scheduler>::CLIENT.is_first_on_path() {
            Self::Pbs
        } else if <GridEngine as qsub::Scheduler>::CLIENT.is_first_on_path() {
            Self::GridEngine
        } else {
            Self::Local
        }
    }

    pub fn why_detected(self) -> &'static str {
        match self {
            Self::Flux => "there is a Flux instance",
            Self::Slurm | Self::Pbs | Self::GridEngine => "it is installed",
            _ if slurm::Slurm::is_installed() => "Slurm's commands here have no cluster configured",
            Self::Local | Self::Inline => "no scheduler is installed",
        }
    }

    /// Refuses, by name, settings that this back end or this build cannot honour.
    pub fn accept(self, folder: &Folder, settings: &crate::Settings) -> Result<()> {
        slurm::require_features(settings)?;
        self.backend(folder).accept(settings)
    }

    /// The process's one instance, so that all jobs share its queries.
    pub fn backend(self, folder: &Folder) -> Arc<dyn Backend> {
        type Instances = HashMap<(BackendKind, Option<Folder>), Arc<dyn Backend>>;
        static INSTANCES: LazyLock<Mutex<Instances>> = LazyLock::new(Default::default);
        let create = || -> Arc<dyn Backend> {
            match self {
                Self::Slurm => Arc::new(slurm::Slurm::default()),
                Self::Flux => Arc::new(flux::Flux::default()),
                Self::Pbs => Arc::new(qsub::Qsub::<Pbs>::default()),
                Self::GridEngine => Arc::new(qsub::Qsub::<GridEngine>::default()),
                Self::Local => Arc::new(local::Local::new(folder.root())),
                Self::Inline => Arc::new(Inline),
            }
        };
        let key = (self, (self == Self::Local).then(|| folder.clone()));
        lock(&INSTANCES).entry(key).or_insert_with(create).clone()
    }

    pub fn allocation(self, folder: &Folder, job: &JobDir) -> Result<Box<dyn Allocation>> {
        match self {
            Self::Slurm => slurm::allocation(folder, job),
            Self::Flux => flux::allocation(),
            Self::Pbs => crate::pbs::allocation(),
            Self::GridEngine => crate::gridengine::allocation(),
            Self::Local => local::allocation(),
            Self::Inline => Err(err!("an inline job has no supervisor")),
        }
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
