//! Reading a user's sbatch script.

mod lines;
mod settings;

use std::sync::Arc;

use sendoff_options::{OPTIONS, OptionScope, Settings};
use sendoff_store::{Result, bail, err};

use self::lines::Directive;
use super::{options, spellings};

/// This is Slurm's default `max_script_size`.
pub const MAX_SCRIPT_BYTES: u64 = 4 << 20;

/// sendoff keeps the variables of these from sbatch, so it has to read them itself.
const READ_HERE: [&str; 6] = ["array", "output", "error", "input", "open-mode", "export"];

/// Other starts of lines that Slurm reads, each with whether `--ignore-pbs` turns it off.
const OTHER_DIRECTIVES: [(&str, bool); 5] =
    [("#PBS", true), ("#BSUB", true), ("#DW", false), ("#BB", false), ("#BB_LUA", false)];

#[derive(Clone, Debug)]
pub struct BatchScript {
    /// What messages call it.
    pub source: String,
    pub bytes: Arc<[u8]>,
    directives: Vec<Directive>,
    settings: Settings,
}

impl BatchScript {
    /// Reads the script as sbatch does, where a variable that `get` gives outranks a directive.
    pub fn parse(
        source: &str,
        bytes: Vec<u8>,
        get: &dyn Fn(&str) -> Option<String>,
    ) -> Result<Self> {
        check_form(source, &bytes)?;
        if !bytes.starts_with(b"#!") {
            bail!(
                "{source} does not begin with #! and an interpreter; make its first line #!/bin/bash"
            );
        }
        let text = String::from_utf8_lossy(&bytes);
        let at_line = |(line, why): lines::Fault| match line {
            0 => err!("in an SBATCH_ variable, {why}"),
            _ => err!("{source}, line {line}: {why}"),
        };
        let mut header = lines::read(&text).map_err(at_line)?;
        let directives = header.components.concat();
        let ignores_pbs = get("SBATCH_IGNORE_PBS").is_some()
            || directives.iter().any(|directive| directive.name == "ignore-pbs");
        check_other_directives(&text, ignores_pbs).map_err(at_line)?;
        for component in &mut header.components {
            let names = component.iter().map(|directive| directive.name.as_str());
            let from_variables = Vec::from_iter(names.chain(READ_HERE).filter_map(|name| {
                let takes_a_value =
                    spellings::named(name).first()?.takes == spellings::Takes::Value;
                let variable = spellings::variables(name).into_iter().next()?;
                let value = get(&format!("SBATCH_{variable}")).filter(|_| takes_a_value)?;
                Some(Directive { line: 0, name: name.into(), value })
            }));
            component.extend(from_variables);
        }
        let settings = settings::of_components(&header.components).map_err(at_line)?;
        if let Some(line) = header.unread {
            sendoff_store::warn!(
                "{source}, line {line}: as under sbatch, an #SBATCH that is indented or follows a command is not read"
            );
        }
        Ok(Self { source: source.into(), bytes: bytes.into(), directives, settings })
    }

    /// The job's settings: `defaults`, then the directives, then `overrides`. `name` is the file's.
    pub fn settings(&self, defaults: Settings, mut overrides: Settings, name: &str) -> Settings {
        let mut job = defaults;
        if self.settings.array.as_ref().is_some_and(|numbers| numbers.contains('%')) {
            job.max_running = None;
        }
        options::override_with(&mut job, self.settings.clone());
        if overrides.resumable.or(job.resumable) == Some(true) && self.settings.forbids_requeue() {
            job.max_requeues = None;
        }
        // sbatch's flags are for the first component.
        if let Some(first) = job.components.iter_mut().flatten().next() {
            let is_own = |name: &str| {
                OPTIONS.iter().any(|row| row.name == name && row.scope == OptionScope::Component)
            };
            options::override_with(first, overrides.take_fields(is_own));
        }
        options::override_with(&mut job, overrides);
        job.name.get_or_insert_with(|| name.into());
        let output = if job.array.is_some() { "slurm-%A_%a.out" } else { "slurm-%j.out" };
        job.output.get_or_insert_with(|| output.into());
        job
    }

    /// The first line that starts a step, which only Slurm can.
    pub fn line_with_srun(&self) -> Option<usize> {
        crate::script::line_that_calls(&self.bytes, &["srun"])
    }

    /// The line of the directive that a refusal of Slurm's is about, if its words tell.
    pub fn line_behind(&self, refusal: &str) -> Option<usize> {
        let refusal = refusal.to_lowercase();
        let words = Vec::from_iter(refusal.split(|c: char| !c.is_alphanumeric() && c != '-'));
        let is_meant = |directive: &&Directive| {
            let name = if directive.name == "constraint" { "feature" } else { &directive.name };
            words.iter().any(|word| word.trim_start_matches('-') == name)
        };
        self.directives.iter().rfind(is_meant).map(|directive| directive.line)
    }
}

/// Whether sbatch would find options in a file that begins so.
pub fn has_directives(start: &[u8]) -> bool {
    let has_any = |header: lines::Header| header.components.iter().any(|own| !own.is_empty());
    lines::read(&String::from_utf8_lossy(start)).map_or(true, has_any)
}

/// Refuses what no scheduler could run.
pub fn check_form(source: &str, bytes: &[u8]) -> Result<()> {
    let why = if bytes.len() as u64 > MAX_SCRIPT_BYTES {
        "is over 4 MiB; move its data into a file of its own"
    } else if bytes.starts_with("\u{feff}".as_bytes()) {
        "begins with a byte order mark, which hides its #!; save it as UTF-8 without a BOM"
    } else if bytes.contains(&0) {
        "holds a zero byte, as UTF-16 does; save it as UTF-8"
    } else if bytes.windows(2).any(|pair| pair == b"\r\n")
        || bytes.contains(&b'\r') && !bytes.contains(&b'\n')
    {
        "has CRLF or CR line endings, which a shell takes for text; convert it, as with dos2unix"
    } else {
        return Ok(());
    };
    bail!("{source} {why}")
}

fn check_other_directives(text: &str, ignores_pbs: bool) -> Result<(), lines::Fault> {
    for (number, line) in (1..).zip(text.lines()) {
        let first = line.split([' ', '\t']).next();
        let cure = match OTHER_DIRECTIVES.iter().find(|(start, _)| Some(*start) == first) {
            Some((_, true)) if !ignores_pbs => "write it as #SBATCH, or add #SBATCH --ignore-pbs",
            Some((_, false)) => "put such lines in a file, and name it with #SBATCH --bbf",
            _ => continue,
        };
        return Err((number, format!("{} cannot be honoured; {cure}", first.unwrap_or_default())));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use sendoff_options::{Memory, Options};

    use super::*;

    fn parse(header: &str) -> Result<BatchScript> {
        let lines: String = header.split(';').map(|line| format!("#SBATCH {line}\n")).collect();
        let get = |name: &str| (name == "SBATCH_QOS").then(|| "mine".into());
        BatchScript::parse("job.sh", format!("#!/bin/sh\n{lines}").into(), &get)
    }

    fn job(defaults: Options, header: &str, flags: Options) -> Settings {
        let job = parse(header).unwrap().settings(defaults.into(), flags.into(), "job.sh");
        crate::validate(&job).unwrap();
        job
    }

    fn plain() -> Options {
        Options::new().no_srun(true).name("job.sh").output("slurm-%j.out")
    }

    #[test]
    fn directives_become_options() {
        let minutes = |count: u64| Duration::from_secs(60 * count);
        for (header, expected) in [
            ("-N 2 --ntasks-per-node=3;-c 4", plain().nodes(2).tasks_per_node(3).cpus(4)),
            ("-N 1-2 -n 8", plain().sbatch("nodes", "1-2").sbatch("ntasks", "8")),
            (
                "-N 2 -n 8 --gpus-per-task=1",
                plain().nodes(2).gpus_per_task(1).sbatch("ntasks", "8"),
            ),
            ("-t 1:30", plain().timeout(minutes(2))),
            ("-t 5;-t 0", plain().timeout(Duration::MAX)),
            ("--mem=4gb;--mem=0", plain().sbatch("mem", "0")),
            ("--mail-type=BEGIN;--mail-type=FAIL --mail-user=", plain().mail_type("BEGIN,FAIL")),
            ("--gpus=a100:1", plain().gpus(1).gpu_type("a100")),
            ("--gpus=8", plain().sbatch("gpus", "8")),
            ("--exclusive=user --parsable --requeue", plain().sbatch("exclusive", "user")),
            ("--no-requeue", plain().sbatch("no-requeue", "").max_requeues(0)),
            ("--export=ALL,A=1", plain().env("A", "1")),
            (r#"--export=HOME,A=\'1,2\'"#, plain().env("A", "1,2").sbatch("export", "HOME,A")),
            ("-a 2,5%1", plain().array("2,5%1").output("slurm-%A_%a.out")),
            ("--qos=theirs", plain().qos("mine")),
            (
                "-t 5 -c 2;hetjob;-N 2 -t 5",
                plain()
                    .timeout(minutes(5))
                    .component(Options::new().cpus(2))
                    .component(Options::new().nodes(2)),
            ),
        ] {
            assert_eq!(job(Options::new(), header, Options::new()), expected.into(), "{header}");
        }
    }

    #[test]
    fn flags_override_directives_which_override_defaults() {
        let (new, gib) = (Options::new, Memory::gib(1));
        for (defaults, header, flags, expected) in [
            (
                new().partition("a").cpus(2),
                "-p b -c 3",
                new().cpus(4),
                plain().partition("b").cpus(4),
            ),
            (new().memory(gib), "--mem=0", new(), plain().sbatch("mem", "0")),
            (
                new(),
                "--mem=0 -N 1-2",
                new().memory_per_cpu(gib).nodes(3),
                plain().memory_per_cpu(gib).nodes(3),
            ),
            (
                new(),
                "-n 8 -c 2",
                new().nodes(2).sbatch("cpus-per-task", "1"),
                plain().nodes(2).sbatch("ntasks", "8").sbatch("cpus-per-task", "1"),
            ),
            (
                new(),
                "-c 2;hetjob",
                new().cpus(3).retries(1),
                plain().retries(1).component(new().cpus(3)).component(new()),
            ),
        ] {
            assert_eq!(job(defaults, header, flags), expected.into(), "{header}");
        }
    }

    #[test]
    fn what_cannot_be_honoured_is_refused_with_its_line() {
        for (header, said) in [
            ("-H;--wait", "job.sh, line 3: --wait cannot be honoured; use `sendoff run"),
            ("--time=soon", "line 2: --time has a wrong value"),
            ("--mem=1G;--mem-per-cpu=1G", "line 2: --mem conflicts with --mem-per-cpu"),
            ("-c 0", "line 2: the option cpus is zero"),
            ("--array=3-1", "line 2: the option array is wrong"),
            ("-t 5;hetjob;-t 6", "line 4: --time holds for the whole job"),
            ("-H\n#PBS -l nodes=1", "line 3: #PBS cannot be honoured"),
            ("-H\r", "CRLF"),
        ] {
            let refusal = parse(header).unwrap_err().to_string();
            assert!(refusal.contains(said), "{refusal}");
        }
        parse("--ignore-pbs\n#PBS -l nodes=1").unwrap();
        for (bytes, said) in [("\u{feff}#!/bin/sh", "BOM"), ("#\0!\0", "UTF-16"), ("", "#!")] {
            let refusal = BatchScript::parse("job.sh", bytes.into(), &|_| None).unwrap_err();
            assert!(refusal.to_string().contains(said), "{refusal}");
        }
    }

    #[test]
    fn fuzz_the_directives() {
        let samples =
            ["-N 2 -Hc4;--time=1-0;hetjob;--gpus a:1", "--export=A='1,2' -J \"a\\\" b\" #c"];
        sendoff_testing::fuzz(&samples, 16 << 20, |header| _ = parse(header));
    }
}
