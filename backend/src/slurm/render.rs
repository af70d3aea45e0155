//! From a launch to an sbatch file, and to the environment that sbatch runs in.

use std::{ffi::OsString, path::Path};

use sendoff_options::{names_gpus, refuse};
use sendoff_store::{Result, bail, err, job_dir::scheduler_log};

use super::{
    client,
    options::{self, DIRECTIVES},
    parse::SlurmId,
    spellings,
};
use crate::{Launch, Settings, script};

/// The controller refuses a longer name, comment and the like, and does not say which it was.
const MAX_LABEL_BYTES: usize = 1024;

/// The line by which a script says that it starts no step.
pub(super) const NO_SRUN: &str = "# There is no srun: the job runs in the batch step.";

/// Tells the job which cluster sbatch's receipt named.
pub(super) const CLUSTER_VARIABLE: &str = "SENDOFF_SLURM_CLUSTER";

/// srun would take these for every component that has no value of its own.
const OF_THE_FIRST_COMPONENT: [&str; 6] = [
    "SLURM_CPUS_PER_TASK",
    "SLURM_TRES_PER_TASK",
    "SLURM_MEM_PER_CPU",
    "SLURM_MEM_PER_GPU",
    "SLURM_MEM_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
];

pub(super) fn script(launch: &Launch) -> Result<String> {
    options::validate(&launch.settings)?;
    text("the job's script", &launch.script)?;
    text("the program", &launch.program.path)?;
    let mut script = String::from("#!/bin/bash\n");
    let components = launch.settings.each_component();
    for (at, component) in components.iter().enumerate() {
        script += if at == 0 { "" } else { "#SBATCH hetjob\n" };
        script.extend(directives(launch, component)?.iter().map(|(name, value)| line(name, value)));
    }
    script.push('\n');
    if clusters(launch).is_some() {
        script += &format!("export {CLUSTER_VARIABLE}=$SLURM_CLUSTER_NAME\n");
    }
    let drops_the_path = components.iter().any(|own| own.by_name("export").is_some());
    if let Some(folder) = client::folder().filter(|_| drops_the_path) {
        let folder = script::quote(text("Slurm's own folder", &folder)?);
        script += &format!("export {}={folder}\n", client::FOLDER_VARIABLE);
    }
    let mut start = script::start(launch, &[]);
    if launch.settings.is_stepless() {
        script += &format!("{NO_SRUN}\n");
    } else {
        let step = |(at, settings): (usize, &Settings)| {
            let group = launch.settings.is_heterogeneous().then_some(at);
            format!("{} \\\n  {start}", srun(settings, group))
        };
        let steps: Vec<_> = components.iter().enumerate().map(step).collect();
        start = format!("srun {}", steps.join(" \\\n  : "));
        if launch.settings.is_heterogeneous() {
            start = format!("env -u {} \\\n  {start}", OF_THE_FIRST_COMPONENT.join(" -u "));
        }
    }
    let slot = if launch.slots.is_some() { "$SLURM_ARRAY_TASK_ID" } else { "0" };
    Ok(script + &script::body(launch, slot, &start, script::BatchSignals::PassedOn))
}

fn line(name: &str, value: &str) -> String {
    let plain = value.chars().all(|c| c.is_ascii_alphanumeric() || "-_/.,:%+@".contains(c));
    match (value.is_empty(), plain) {
        (true, _) => format!("#SBATCH --{name}\n"),
        (_, true) => format!("#SBATCH --{name}={value}\n"),
        _ => format!("#SBATCH --{name}=\"{}\"\n", value.replace('\\', "\\\\").replace('"', "\\\"")),
    }
}

/// srun's options for a job, or for the component `group` of a heterogeneous one.
fn srun(settings: &Settings, group: Option<usize>) -> String {
    let mut line = format!("--nodes={} --ntasks={}", settings.nodes.unwrap_or(1), settings.ranks());
    if settings.ranks() > 1 {
        line += &format!(" --ntasks-per-node={}", settings.tasks_per_node.unwrap_or(1));
    }
    // Some versions do not inherit the count. A count of 1 would shut the task out of a whole node.
    let suffix = group.map(|group| format!("_HET_GROUP_{group}")).unwrap_or_default();
    let variable = format!("SLURM_CPUS_PER_TASK{suffix}");
    line += &match settings.cpus {
        // Slurm meets MaxMemPerCPU by giving more CPUs than were asked for.
        Some(cpus) => format!(" --cpus-per-task=${{{variable}:-{cpus}}}"),
        None => format!(" ${{{variable}:+--cpus-per-task=${variable}}}"),
    };
    if group.is_some() && settings.by_name("mem-per-gpu").is_some() {
        // The component also has a variable for the site's default, and srun refuses to choose.
        line += &format!(" --mem-per-gpu=$SLURM_MEM_PER_GPU{suffix}");
    }
    // The step has all of the job's CPUs and memory, for which a task's own srun would wait for ever.
    if !settings.srun_args.iter().flatten().any(|word| word.starts_with("--exclus")) {
        line += " --overlap";
    }
    line += " --export=ALL --kill-on-bad-exit=1 --wait=0";
    for word in settings.srun_args.iter().flatten() {
        line += &format!(" {}", script::quote(word));
    }
    line
}

fn text<'a>(what: &str, path: &'a Path) -> Result<&'a str> {
    path.to_str().filter(|text| !text.contains(char::is_control)).ok_or_else(|| {
        err!("Slurm cannot be given {what} {path:?}, which holds a control character or is not UTF-8; \
             choose another folder")
    })
}

/// One component's `#SBATCH` lines, as long names and values. A flag's value is empty.
fn directives<'a>(launch: &Launch, settings: &'a Settings) -> Result<Vec<(&'a str, String)>> {
    options::check_timeout(settings)?;
    let logs = text("the log folder", &launch.log_dir)?;
    if logs.contains('\\') {
        bail!("Slurm cannot write logs to {logs}, which holds a backslash; choose another folder");
    }
    let Settings { name, comment, constraint, .. } = settings;
    for (option, text) in [("name", name), ("comment", comment), ("constraint", constraint)] {
        if text.as_ref().is_some_and(|text| text.len() > MAX_LABEL_BYTES) {
            let why = format!("is longer than Slurm's {MAX_LABEL_BYTES} bytes; shorten it");
            refuse(option, why)?;
        }
    }
    let log = if launch.slots.is_some() { "%A_%a" } else { "%j" };
    let throttle = settings.max_running.map(|most| format!("%{most}")).unwrap_or_default();
    let array = match (launch.slots, &launch.numbers) {
        (None, _) => None,
        (Some(0), _) => {
            bail!("Slurm has no empty arrays; submit at least one item");
        }
        (Some(_), Some(numbers)) => Some(ranges(numbers) + &throttle),
        (Some(slots), None) => Some(format!("0-{}{throttle}", slots - 1)),
    };
    let parents = launch.after.iter().map(|job| job.id.as_str());
    let parents: Vec<_> = parents.filter(|id| SlurmId::parse(id).is_some()).collect();
    let parents = (!parents.is_empty()).then(|| format!("afterany:{}", parents.join(":")));
    let dependency: Vec<&str> =
        parents.as_deref().into_iter().chain(settings.by_name("dependency")).collect();

    let output = scheduler_log(Path::new(&logs.replace('%', "%%")), log);
    let of_the_launch = [
        ("array", array),
        ("dependency", (!dependency.is_empty()).then(|| dependency.join(","))),
        ("chdir", Some(text("the working directory", &launch.cwd)?.to_owned())),
        ("output", Some(output.display().to_string())),
        ("open-mode", Some("append".to_owned())),
        ("requeue", (!settings.forbids_requeue()).then(String::new)),
    ];
    let named = settings.sbatch.iter().flatten().filter(|(name, _)| *name != "dependency");
    let lines = DIRECTIVES.iter().map(|(name, _, value)| (*name, value(settings)));
    let lines = lines.chain(of_the_launch).filter_map(|(name, value)| Some((name, value?)));
    Ok(lines.chain(named.map(|(name, value)| (name.as_str(), value.clone()))).collect())
}

fn ranges(numbers: &[u64]) -> String {
    let range = |run: &[u64]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run.iter().map(u64::to_string).collect(),
    };
    let runs = numbers.chunk_by(|one, next| one.checked_add(1) == Some(*next));
    Vec::from_iter(runs.map(range)).join(",")
}

/// The name for a job whose options and variables give none. Slurm's would be that of our script.
pub(super) fn default_name(launch: &Launch) -> Option<&str> {
    let is_named = launch.settings.name.is_some()
        || launch.settings.each_component().iter().any(|own| own.by_name("job-name").is_some())
        || launch.env.iter().any(|(name, _)| name == "SBATCH_JOB_NAME");
    // Lightning takes a job with one of these names for an interactive one.
    let is_plain = |name: &&str| !matches!(*name, "bash" | "interactive");
    launch.default_name.as_deref().filter(is_plain).filter(|_| !is_named)
}

/// The clusters that the submission is sent to, if it names any.
pub(super) fn clusters(launch: &Launch) -> Option<&str> {
    let variable = |wanted| launch.env.iter().find(|(name, _)| name == wanted)?.1.to_str();
    let named = launch.settings.by_name("clusters");
    named.or(variable("SBATCH_CLUSTERS")).or(variable("SLURM_CLUSTERS"))
}

/// The job's environment, less the variables that sbatch would let override a line or break the job.
pub(super) fn environment(launch: &Launch) -> Result<Vec<(OsString, OsString)>> {
    const ALWAYS: [&str; 8] =
        ["ARRAY_INX", "ERROR", "EXPORT", "GET_USER_ENV", "INPUT", "NO_REQUEUE", "REQUEUE", "WAIT"];
    const MEMORY: [&str; 3] = ["mem", "mem-per-cpu", "mem-per-gpu"];
    const GPUS: [&str; 3] = ["gpus", "gpus-per-node", "gpus-per-task"];
    let mut dropped = ALWAYS.map(String::from).to_vec();
    let components = launch.settings.each_component();
    let lines = components.iter().map(|own| directives(launch, own)).collect::<Result<Vec<_>>>()?;
    for (name, _) in lines.into_iter().flatten() {
        let rivals = [MEMORY, GPUS].into_iter().find(|group| group.contains(&name));
        dropped.extend(rivals.unwrap_or([name; 3]).into_iter().flat_map(spellings::variables));
    }
    let is_dropped = |name: &str| dropped.iter().any(|own| own == name);
    let counts_gpus = components.iter().any(Settings::counts_gpus);
    let overrides = |(name, value): &(OsString, OsString)| match &*name.to_string_lossy() {
        "SLURM_CLUSTERS" => is_dropped("CLUSTERS"),
        "SLURM_HINT" => is_dropped("HINT"),
        "SBATCH_GRES" if counts_gpus && names_gpus(&value.to_string_lossy()) => true,
        name => name.strip_prefix("SBATCH_").is_some_and(is_dropped),
    };
    Ok(launch.env.iter().filter(|entry| !overrides(entry)).cloned().collect())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sendoff_options::Memory;

    use super::*;
    use crate::{Options, SchedulerId};

    fn launch(options: Options) -> Launch {
        script::tests::launch(Path::new("/j"), options.into())
    }

    #[test]
    fn only_what_was_asked_for_is_sent() {
        let expected = "#!/bin/bash
#SBATCH --chdir=/j
#SBATCH --output=/j/%j.log
#SBATCH --open-mode=append
#SBATCH --requeue

exec srun --nodes=1 --ntasks=1 ${SLURM_CPUS_PER_TASK:+--cpus-per-task=$SLURM_CPUS_PER_TASK} \
--overlap --export=ALL --kill-on-bad-exit=1 --wait=0 \\
  /j/program sendoff-role supervisor
";
        assert_eq!(script(&launch(Options::new())).unwrap(), expected);
    }

    #[test]
    fn options_become_lines() {
        let new = Options::new;
        for (options, lines) in [
            (new().name(r#"a "b" \ #$"#), r#"--job-name="a \"b\" \\ #$""#),
            (new().timeout(Duration::from_millis(1)), "--time=00:01:00\n"),
            (new().timeout(Duration::from_secs(90_001)), "--time=1-01:01:00\n"),
            (new().timeout(Duration::MAX), "--time=UNLIMITED\n"),
            (new().memory(Memory::bytes(1)), "--mem=1M\n"),
            (new().gpus(2).gpu_type("a100"), "--nodes=1\n#SBATCH --gpus=a100:2\n"),
            (new().nodes(2).gpus_per_task(1), "--ntasks=2\n#SBATCH --gpus-per-task=1\n"),
            (
                new().nodes(2).tasks_per_node(3).cpus(4),
                "--ntasks=6 --ntasks-per-node=3 --cpus-per-task=${SLURM_CPUS_PER_TASK:-4}",
            ),
            (new().sbatch("no-requeue", ""), "append\n#SBATCH --no-requeue\n"),
            (new().srun_args(["--comment=$a b"]), "--wait=0 '--comment=$a b'"),
            (
                new().component(new()).component(new().cpus(2)),
                "hetjob\n#SBATCH --cpus-per-task=2\n",
            ),
            (new().component(new()).component(new().nodes(2)), "  : --nodes=2 --ntasks=2 "),
            // Constructed: no Slurm that runs here takes a plugin's arguments.
            (new().license("a:1[m=f x]".parse().unwrap()), "--licenses=\"a:1[m=f x]\"\n"),
            (new().no_srun(true), "\nexec /j/program"),
        ] {
            let script = script(&launch(options)).unwrap();
            assert!(script.contains(lines), "{lines} in {script}");
        }
    }

    #[test]
    fn an_array_waits_for_its_parents() {
        let after = ["7", "8_1"].map(|id| SchedulerId { id: id.into(), cluster: None }).into();
        let array = Launch {
            slots: Some(5),
            after,
            log_dir: "/5%".into(),
            ..launch(Options::new().max_running(2))
        };
        let script = script(&array).unwrap();
        for line in
            ["--array=0-4%2\n", "--dependency=afterany:7:8_1\n", "--output=/5%%/%A_%a.log\n"]
        {
            assert!(script.contains(line), "{line} in {script}");
        }
    }

    #[test]
    fn an_array_keeps_its_numbers() {
        let numbers = Some(vec![9, 1, 2, 3, 5]);
        let array = Launch { slots: Some(5), numbers, ..launch(Options::new().max_running(2)) };
        assert!(script(&array).unwrap().contains("--array=9,1-3,5%2\n"));
    }

    #[test]
    fn what_slurm_cannot_carry_is_refused() {
        for folder in ["/a\\b", "/a\nb"] {
            assert!(script(&Launch { log_dir: folder.into(), ..launch(Options::new()) }).is_err());
        }
        assert!(script(&launch(Options::new().timeout(Duration::MAX / 2))).is_err());
        let long = script(&launch(Options::new().comment("é".repeat(513)))).unwrap_err();
        assert!(long.to_string().contains("option comment is longer"), "{long}");
    }

    #[test]
    fn variables_give_defaults_but_override_nothing() {
        let mut launch = launch(Options::new().partition("low").memory(Memory::gib(1)));
        let names = ["ACCOUNT", "PARTITION", "MEM_PER_CPU", "EXPORT", "OUTPUT", "WAIT"];
        launch.env = names.map(|name| (format!("SBATCH_{name}").into(), "x".into())).into();
        assert_eq!(environment(&launch).unwrap(), launch.env[..1]);
    }
}
