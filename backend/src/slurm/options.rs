//! The sbatch option that each of sendoff's options becomes, and the checks of the options that are
//! written in Slurm's own terms: `sbatch`, `gres`, `no_srun` and those for Kafka.

use std::time::Duration;

use sendoff_options::{
    GPU_COUNTS, License, MEMORY_AMOUNTS, Memory, NO_REQUEUE, Settings, Span, names_gpus,
    plain_text, refuse, whole_mib,
};
use sendoff_store::Result;

/// Slurm turns minutes into seconds in a signed 32-bit number.
const MAX_MINUTES: u128 = i32::MAX as u128 / 60 - 1;

/// An sbatch option's long name; the options that it conflicts with if it is also given by name;
/// and its value for some settings. The value of a flag is empty.
type Directive = (&'static str, &'static [&'static str], fn(&Settings) -> Option<String>);

/// To have Slurm honour a new option, add a row here. The script has its lines in this order.
#[rustfmt::skip]
pub(super) const DIRECTIVES: &[Directive] = &[
    ("job-name", &["name"], |job| job.name.clone()),
    ("partition", &["partition"], |job| job.partition.clone()),
    ("constraint", &["constraint"], |job| job.constraint.clone()),
    ("time", &["timeout"], |job| job.timeout.map(time)),
    ("nodes", &["nodes"], nodes),
    ("ntasks", &["nodes", "tasks_per_node", "gpus_per_task"], tasks),
    ("ntasks-per-node", &["tasks_per_node"], |job| number(job.tasks_per_node)),
    ("cpus-per-task", &["cpus"], |job| number(job.cpus)),
    ("mem", MEMORY_AMOUNTS, |job| size(job.memory)),
    ("mem-per-cpu", MEMORY_AMOUNTS, |job| size(job.memory_per_cpu)),
    ("mem-per-gpu", MEMORY_AMOUNTS, |job| size(job.memory_per_gpu)),
    ("gpus", GPU_COUNTS, |job| gpus(job, job.gpus)),
    ("gpus-per-node", GPU_COUNTS, |job| gpus(job, job.gpus_per_node)),
    ("gpus-per-task", GPU_COUNTS, |job| gpus(job, job.gpus_per_task)),
    ("gres", &["gres"], |job| job.gres.clone()),
    ("account", &["account"], |job| job.account.clone()),
    ("qos", &["qos"], |job| job.qos.clone()),
    ("reservation", &["reservation"], |job| job.reservation.clone()),
    ("nodelist", &["nodelist"], |job| job.nodelist.clone()),
    ("exclude", &["exclude"], |job| job.exclude.clone()),
    ("exclusive", &["exclusive"], |job| (job.exclusive == Some(true)).then(String::new)),
    ("licenses", &["licenses"], |job| licenses(job).filter(|list| !list.is_empty())),
    ("comment", &["comment"], |job| job.comment.clone()),
    ("mail-user", &["mail_user"], |job| job.mail_user.clone()),
    ("mail-type", &["mail_type"], |job| job.mail_type.clone()),
    ("begin", &["begin"], |job| job.begin.clone()),
    ("hold", &["hold"], |job| job.is_held().then(String::new)),
    // Its value needs the parents' scheduler ids, so `render` writes it.
    ("dependency", &["after", "after_any"], |_| None),
];

/// The sbatch options that sendoff must control, each with what to do instead.
const RESERVED: &[(&str, &str)] = &[
    ("output", "set the option output"),
    ("error", "set the option error"),
    ("open-mode", "set the option open_mode"),
    ("array", "submit a map, or set the option array"),
    ("wrap", "submit a command"),
    ("wait", "wait on the job's handle"),
    ("export", "set env"),
    ("export-file", "set env"),
    ("get-user-env", "set env, or add a setup line"),
    ("chdir", "set cwd"),
    ("test-only", "call check"),
    ("requeue", "remove it: it is sent unless no-requeue is given"),
    ("parsable", "remove it"),
    ("quiet", "remove it"),
    ("help", "remove it"),
    ("usage", "remove it"),
    ("version", "remove it"),
];

/// Without srun, the command may have the environment that these give the batch step.
const FOR_THE_BATCH_STEP: [&str; 2] = ["export", "get-user-env"];

/// These reserve tasks, and sendoff's srun starts only the ranks.
const TASK_COUNTS: [&str; 7] = [
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "tasks-per-node",
    "ntasks-per-core",
    "ntasks-per-socket",
    "ntasks-per-gpu",
];

/// sendoff looks for these by their full name, so they may not be abbreviated.
const WATCHED: [&str; 2] = [NO_REQUEUE, "clusters"];

fn number(count: Option<u32>) -> Option<String> {
    count.map(|count| count.to_string())
}

fn size(memory: Option<Memory>) -> Option<String> {
    memory.map(|memory| format!("{}M", whole_mib(memory)))
}

fn gpus(job: &Settings, count: Option<u32>) -> Option<String> {
    let kind = job.gpu_type.as_ref().map(|kind| format!("{kind}:")).unwrap_or_default();
    count.filter(|&count| count > 0).map(|count| format!("{kind}{count}"))
}

fn nodes(job: &Settings) -> Option<String> {
    // Without a count of nodes, Slurm would spread `--gpus` over nodes that have no rank.
    let needs_one = gpus(job, job.gpus).is_some() && job.by_name("nodes").is_none();
    number(job.nodes.or(needs_one.then_some(1)))
}

/// Slurm refuses `--gpus-per-task` without `--ntasks`.
fn tasks(job: &Settings) -> Option<String> {
    let is_needed = gpus(job, job.gpus_per_task).is_some() && job.by_name("ntasks").is_none();
    number(is_needed.then(|| job.tasks()))
}

pub(super) fn licenses(job: &Settings) -> Option<String> {
    Some(job.licenses.as_ref()?.iter().map(License::to_string).collect::<Vec<_>>().join(","))
}

/// Rounds up, because Slurm has no finer limit than a minute, and takes 0 for no limit.
fn whole_minutes(limit: Span) -> u128 {
    limit.0.as_nanos().div_ceil(60_000_000_000)
}

pub(super) fn time(limit: Span) -> String {
    if limit.0 == Duration::MAX {
        return limit.to_string();
    }
    let minutes = whole_minutes(limit);
    let clock = format!("{:02}:{:02}:00", minutes / 60 % 24, minutes % 60);
    if minutes < 1440 { clock } else { format!("{}-{clock}", minutes / 1440) }
}

pub(super) fn check_timeout(settings: &Settings) -> Result<()> {
    let is_too_long = |limit: &Span| limit.0 < Duration::MAX && whole_minutes(*limit) > MAX_MINUTES;
    let Some(limit) = settings.timeout.filter(is_too_long) else { return Ok(()) };
    refuse("timeout", format_args!("is {limit}, more than Slurm can count; shorten or unset it"))
}

pub fn is_reserved(name: &str) -> bool {
    RESERVED.iter().any(|(reserved, _)| *reserved == name) && !FOR_THE_BATCH_STEP.contains(&name)
}

/// Lays `later` over `job`, as a flag of sbatch's replaces a directive however either is held.
pub(super) fn override_with(job: &mut Settings, later: Settings) {
    let set = later.names();
    // A count of tasks goes with one of nodes, and a dependency with sendoff's own.
    let rows = DIRECTIVES.iter().filter(|row| !matches!(row.0, "ntasks" | "dependency"));
    for (name, options, _) in rows {
        if options.iter().any(|option| set.contains(option)) {
            job.sbatch.iter_mut().for_each(|named| _ = named.remove(*name));
        }
        if later.by_name(name).is_some() {
            let counts_gpus = options.contains(&"gpus");
            job.take_fields(|field| options.contains(&field) || counts_gpus && field == "gpu_type");
        }
    }
    job.overlay(later);
    job.sbatch.take_if(|named| named.is_empty());
}

/// Refuses, or gives notice of, the raw options of a new job that would have no effect on it.
pub(super) fn check_effects(job: &Settings) -> Result<()> {
    for (name, value) in job.sbatch.iter().flatten() {
        let option = &format!("sbatch {name:?}");
        if name.len() > 2 && "input".starts_with(name) {
            return refuse(option, "would not reach the task; set the option input");
        } else if name == "external" {
            return refuse(option, "would run nothing; submit such a job with sbatch");
        } else if TASK_COUNTS.contains(&name.as_str()) && value != "1" && !job.is_stepless() {
            sendoff_store::warn!(
                "sbatch's {name}={value} only reserves room, and starts no more ranks; for a rank \
                 in each place set nodes and tasks_per_node, or no_srun if the command starts its own"
            );
        }
    }
    super::srun_args::check(job.srun_args.as_deref().unwrap_or_default())
}

/// Refuses the first wrong value or conflict, by name.
///
/// It holds on every back end, so that a mistake shows in a local trial too.
pub fn validate(settings: &Settings) -> Result<()> {
    validate_values(settings)?;
    settings.check_components()?;
    let has = |list: &Option<Vec<String>>| list.as_ref().is_some_and(|list| !list.is_empty());
    if has(&settings.kafka_brokers) && !has(&settings.kafka_topics) {
        let why = "needs kafka_topics; `scontrol show config` has them in JobCompParams";
        return refuse("kafka_brokers", why);
    }
    settings.check_each_component(|job| {
        validate_values(job)?;
        job.check_conflicts()?;
        check_conflicts(job)
    })
}

/// Runs the checks that also hold for a layer that is not complete, such as a profile.
pub fn validate_values(settings: &Settings) -> Result<()> {
    settings.check_values()?;
    check_kafka_values(settings)?;
    let set = settings.names();
    settings.sbatch.iter().flatten().try_for_each(|(name, value)| {
        let is_free = name == "ntasks" || FOR_THE_BATCH_STEP.contains(&name.as_str());
        match is_free && settings.is_stepless() {
            true => plain_text(&format!("sbatch {name:?}"), value),
            false => check_named(name, value, &set),
        }
    })
}

/// Checks one entry of the option `sbatch`, beside the options that are `set`.
fn check_named(name: &str, value: &str, set: &[&str]) -> Result<()> {
    let option = &format!("sbatch {name:?}");
    let is_word = name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-');
    if !is_word || name.len() < 2 || name.starts_with('-') {
        return refuse(option, "is no long name; give one such as \"nice\", and its value apart");
    }
    plain_text(option, value)?;
    if let Some((full, cure)) = RESERVED.iter().find(|(full, _)| full.starts_with(name)) {
        return refuse(option, format_args!("is --{full}, which sendoff must control; {cure}"));
    }
    // sbatch takes a name for itself before it takes it for an abbreviation.
    let is_exact = DIRECTIVES.iter().any(|row| row.0 == name);
    let is_meant = |full: &str| if is_exact { full == name } else { full.starts_with(name) };
    let mut rivals = DIRECTIVES.iter().filter(|row| is_meant(row.0)).flat_map(|row| row.1);
    if let Some(rival) = rivals.find(|rival| set.contains(rival)) {
        return refuse(option, format_args!("conflicts with the option {rival}; set only one"));
    }
    let mut known = WATCHED.into_iter().chain(DIRECTIVES.iter().map(|row| row.0));
    match known.find(|&full| full != name && is_meant(full)) {
        Some(full) => refuse(option, format_args!("abbreviates --{full}; write it in full")),
        None => Ok(()),
    }
}

fn check_conflicts(job: &Settings) -> Result<()> {
    let by_gres = job.gres.as_deref().or(job.by_name("gres")).is_some_and(names_gpus);
    if by_gres && job.counts_gpus() {
        refuse("gres", "asks for GPUs, and so does a gpus option; set only one")
    } else if job.memory_per_gpu.is_some() && !job.asks_for_gpus() && job.gpus_per_slot.is_none() {
        refuse("memory_per_gpu", "has no GPUs to count; ask for some, or set memory instead")
    } else if job.is_stepless() && job.srun_args.as_ref().is_some_and(|words| !words.is_empty()) {
        refuse("no_srun", "conflicts with srun_args; set only one")
    } else {
        Ok(())
    }
}

fn check_kafka_values(settings: &Settings) -> Result<()> {
    let is_plain = |text: &str, others: &str| {
        !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || others.contains(c))
    };
    let is_address = |broker: &str| {
        let (host, port) = broker.rsplit_once(':').unwrap_or_default();
        is_plain(host, "._-[]:") && port.parse::<u16>().is_ok_and(|port| port > 0)
    };
    if let Some(broker) = settings.kafka_brokers.iter().flatten().find(|one| !is_address(one)) {
        let cure = "give each broker as HOST:PORT, such as kafka1:9092";
        return refuse("kafka_brokers", format_args!("holds {broker:?}; {cure}"));
    }
    let cure = "give each topic by itself, in letters, digits and ._-";
    match settings.kafka_topics.iter().flatten().find(|topic| !is_plain(topic, "._-")) {
        Some(topic) => refuse("kafka_topics", format_args!("holds {topic:?}; {cure}")),
        None => Ok(()),
    }
}

/// Refuses an option that needs a cargo feature which this build lacks.
pub(crate) fn require_features(settings: &Settings) -> Result<()> {
    if cfg!(feature = "kafka") || settings.kafka_brokers.iter().all(Vec::is_empty) {
        return Ok(());
    }
    let why = "is set, and this program was built without sendoff's feature `kafka`; build it \
               with that feature, or set kafka_brokers to an empty list";
    refuse("kafka_brokers", why)
}

#[cfg(test)]
mod tests {
    use sendoff_options::Options;

    use super::*;

    #[test]
    fn each_fault_is_named() {
        let (new, gib) = (Options::new, Memory::gib(1));
        for (options, words) in [
            (new().cpus(0), "cpus is zero"),
            (new().slots(2), "set workers"),
            (new().gpus(1).gres("tmp:1,gpu:a100:1"), "gres asks for GPUs"),
            (new().memory_per_gpu(gib), "memory_per_gpu has no GPUs"),
            (new().sbatch("export", "NONE"), "is --export"),
            (new().no_srun(true).srun_args(["-l"]), "srun_args"),
            (new().component(new().retries(1)), "sets retries in component 0"),
            (new().component(new()).component(new().cpus(0)), "in component 1, the option cpus"),
            (new().sbatch("nice=5", ""), "no long name"),
            (new().sbatch("nice", "5\r"), "control character"),
            (new().sbatch("out", "x"), "is --output"),
            (new().sbatch("part", "x").partition("y"), "conflicts with the option partition"),
            (new().sbatch("mem", "0").memory_per_cpu(gib), "memory_per_cpu"),
            (new().sbatch("no-req", ""), "abbreviates --no-requeue"),
        ] {
            let message = validate(&options.into()).expect_err(words).to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn the_unusual_is_not_refused() {
        let new = Options::new;
        for options in [
            new().name("run(4,2*7)#1 \"é\"").env("A", "two\nlines").setup("a\tb"),
            new().sbatch("mem", "0").sbatch("no-requeue", "").sbatch("wait-all-nodes", "1"),
            new().timeout(Duration::MAX).sbatch("time-min", "5").gres("gpumem:1").gpus(1),
            new().gres("gpu:2").memory_per_gpu(Memory::gib(1)),
            new().no_srun(true).sbatch("nodes", "2").sbatch("ntasks", "8"),
            new().no_srun(true).nodes(2).sbatch("ntasks", "8").sbatch("export", "NONE"),
        ] {
            validate(&options.into()).unwrap();
        }
    }

    #[test]
    fn wrong_kafka_settings_are_refused_by_name() {
        let settings = |brokers: &[&str], topics: &[&str]| -> Settings {
            let (brokers, topics) = (brokers.iter().copied(), topics.iter().copied());
            Options::new().kafka_brokers(brokers).kafka_topics(topics).into()
        };
        for (brokers, topics, said) in [
            (&["kafka1"][..], &["jobs"][..], "HOST:PORT"),
            (&["a:1,b:2"], &["jobs"], "HOST:PORT"),
            (&["ssl://a:1"], &["jobs"], "HOST:PORT"),
            (&["a:1"], &["jobs,starts"], "each topic by itself"),
            (&["a:1"], &[], "needs kafka_topics"),
        ] {
            let refusal = validate(&settings(brokers, topics)).unwrap_err().to_string();
            assert!(refusal.contains(said), "{refusal}");
        }
        let sound = settings(&["kafka-1.site:9092", "[::1]:9092"], &["slurm.jobs"]);
        validate(&sound).unwrap();
        assert_eq!(require_features(&sound).is_ok(), cfg!(feature = "kafka"));
        require_features(&settings(&[], &["jobs"])).unwrap();
    }
}
