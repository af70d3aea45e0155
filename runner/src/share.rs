//! A task's share of its allocation, and the variables that keep its libraries within it.

use std::{env, fs, num::NonZero, thread::available_parallelism};

use sendoff_backend::{BackendKind, Settings};
use sendoff_job::{CommandLine, variables};
use sendoff_store::{Result, bail};

use crate::wire::TaskSetup;

const OPENMP: &str = "OMP_NUM_THREADS";
/// These libraries follow OpenMP's count unless they have their own.
const BLAS: [&str; 3] = ["MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "BLIS_NUM_THREADS"];
const RAYON: &str = "RAYON_NUM_THREADS";
/// These start several processes, and set or need counts of threads of their own.
const DIVIDE_THE_CPUS: [&str; 4] = ["torchrun", "torch.distributed.run", "mpirun", "mpiexec"];

/// The lists by which a scheduler tells a job its GPUs. It sets those of the node's make.
pub(crate) const DEVICE_LISTS: [&str; 3] =
    ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"];

/// The CPUs of each of a rank's slots. `given` is what the scheduler says that the rank has.
pub(crate) fn cpus(settings: &Settings, rank: u32, given: Option<u32>) -> u32 {
    let of_the_rank = settings.component_of(rank).1.cpus.or(given).unwrap_or(1);
    (of_the_rank / settings.slots.unwrap_or(1).max(1)).max(1)
}

pub(crate) fn machine_cpus() -> u32 {
    available_parallelism().map_or(1, NonZero::get).try_into().unwrap_or(u32::MAX)
}

/// The variables for a task's process. `is_set` tells whether a prolog has set one.
pub(crate) fn variables(setup: &TaskSetup, is_set: &dyn Fn(&str) -> bool) -> Vec<(String, String)> {
    let is_users =
        |name: &str| is_set(name) || env::var_os(name).is_some() && !variables::is_default(name);
    // A command that starts its own tasks divides the CPUs in a way that only `cpus` can tell.
    let is_known =
        !setup.settings.is_stepless() || setup.settings.cpus.is_some() || setup.cpus == 1;
    let blas = BLAS.into_iter().filter(|_| !is_users(OPENMP));
    let names = [OPENMP, RAYON].into_iter().chain(blas).filter(|name| !is_users(name));
    let is_needed =
        is_known && (!is_confined(setup.cpus) || env::var_os(variables::THREADS).is_some());
    let threads = names.filter(|_| is_needed).map(|name| (name.into(), setup.cpus.to_string()));
    let mut all: Vec<(String, String)> = threads.collect();
    let entries = Vec::from_iter(all.iter().map(|(name, count)| format!("{name}={count}")));
    all.extend((!entries.is_empty()).then(|| (variables::THREADS.into(), entries.join(" "))));
    all.extend((!is_users("PYTHONUNBUFFERED")).then(|| ("PYTHONUNBUFFERED".into(), "1".into())));
    all.push((variables::SLOT.into(), setup.slot.to_string()));
    all.push((variables::CPUS.into(), setup.cpus.to_string()));
    all
}

/// The counts of threads that this process has from [`variables`], and that the command must not inherit.
pub(crate) fn counts_to_leave_to(line: &CommandLine, script: &[u8]) -> Vec<&'static str> {
    let (script, words) = (String::from_utf8_lossy(script), line.words());
    let mut all_words =
        words.iter().map(String::as_str).chain([&*script]).flat_map(str::split_whitespace);
    let divides =
        all_words.any(|word| DIVIDE_THE_CPUS.contains(&word.rsplit('/').next().unwrap_or(word)));
    // Our counts for BLAS would outrank the one for OpenMP that the command has chosen.
    let has_own =
        script.contains(&format!("export {OPENMP}=")) || line.env().any(|(name, _)| name == OPENMP);
    let names = [OPENMP, RAYON].into_iter().chain(BLAS);
    let unwanted = names.filter(|name| divides || has_own && BLAS.contains(name));
    unwanted.filter(|name| variables::is_default(name)).collect()
}

/// Whether this process is kept to a part of the machine that is no larger than `cpus`.
#[allow(clippy::disallowed_methods, reason = "it reads only /proc and /sys")]
fn is_confined(cpus: u32) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let allowed = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
    let online = fs::read_to_string("/sys/devices/system/cpu/online").unwrap_or_default();
    let count = |list: &str| {
        let length = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some(last.parse::<u32>().ok()?.checked_sub(first.parse().ok()?)? + 1)
        };
        list.trim().split(',').map(length).sum::<Option<u32>>()
    };
    allowed.and_then(count).zip(count(&online)).is_some_and(|(own, all)| own <= cpus && own < all)
}

/// The lists of devices that leave a slot with only its own GPUs. `get` gives the worker's lists.
pub(crate) fn devices(
    setup: &TaskSetup,
    backend: BackendKind,
    get: &dyn Fn(&str) -> Option<String>,
) -> Result<Vec<(String, String)>> {
    let Some(each) = setup.settings.gpus_per_slot.map(u64::from) else { return Ok(Vec::new()) };
    let Settings { workers, slots, .. } = setup.settings;
    // The local queue gives out no GPUs, so its workers divide the machine's between them.
    let worker =
        if backend == BackendKind::Local { setup.unit % workers.map_or(1, u64::from) } else { 0 };
    let first = (worker * slots.map_or(1, u64::from) + u64::from(setup.slot)).saturating_mul(each);
    let places = first..first.saturating_add(each);
    let mut lists =
        Vec::from_iter(DEVICE_LISTS.into_iter().filter_map(|name| Some((name, get(name)?))));
    let counted = || Vec::from_iter(places.clone().take(1024).map(|at| at.to_string())).join(",");
    if lists.is_empty() {
        return Ok(vec![(DEVICE_LISTS[0].into(), counted())]);
    }
    lists.extend(get("GPU_DEVICE_ORDINAL").map(|list| ("GPU_DEVICE_ORDINAL", list)));
    let own = |(name, list): (&str, String)| {
        let devices = list.split(',').map(str::trim).filter(|it| !matches!(*it, "" | "NoDevFiles"));
        let own = Vec::from_iter((0..).zip(devices).filter(|(at, _)| places.contains(at)));
        if (own.len() as u64) < each {
            bail!(
                "{name} is {list:?}, which has too few GPUs for gpus_per_slot; ask for more GPUs, \
                 or for fewer slots"
            );
        }
        Ok((name.into(), Vec::from_iter(own.into_iter().map(|(_, device)| device)).join(",")))
    };
    lists.into_iter().map(own).collect()
}
