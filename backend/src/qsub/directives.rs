//! Reading the `#PBS` or `#$` lines of a user's script.

use std::{path::PathBuf, sync::Arc};

use sendoff_options::{NO_REQUEUE, Settings, Span};
use sendoff_store::{Result, bail, err};

use super::{
    dialect::Dialect,
    end::EndRecord,
    request::{duration, has_chunks, has_dependency, resources},
};
use crate::{BackendKind, script::line_that_calls};

impl Dialect {
    pub fn of(backend: BackendKind) -> Option<Self> {
        match backend {
            BackendKind::Pbs => Some(Self::Pbs),
            BackendKind::GridEngine => Some(Self::GridEngine),
            _ => None,
        }
    }
}

/// A script for `qsub`, as settings.
#[derive(Clone, Debug)]
pub struct QsubScript {
    /// Its text, with a first line that names its interpreter.
    pub bytes: Arc<[u8]>,
    dialect: Dialect,
    settings: Settings,
    shell: Option<String>,
    is_joined: bool,
    is_in_cwd: bool,
    source: String,
    /// The first line that has it wait for another job.
    dependency: Option<usize>,
    /// The first line that has PBS start tasks.
    tasks: Option<usize>,
}

impl QsubScript {
    pub fn parse(dialect: Dialect, source: &str, bytes: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let requeue_on_exit =
            (dialect == Dialect::GridEngine).then(|| vec![EndRecord::REQUEUE as u8]);
        let settings = Settings { no_srun: Some(true), requeue_on_exit, ..Settings::default() };
        let mut script = Self {
            bytes: bytes.into(),
            dialect,
            settings,
            shell: None,
            is_joined: false,
            is_in_cwd: false,
            source: source.into(),
            dependency: None,
            tasks: line_that_calls(bytes, &["pbsdsh", "pbs_tmrsh"]),
        };
        for (number, line) in dialect.lines(&text) {
            script.read_line(number, line).map_err(|why| err!("{source}, line {number}: {why}"))?;
        }
        if script.shell.is_some() || !bytes.starts_with(b"#!") {
            // A first line that is replaced keeps the numbers of the others.
            let first_line =
                bytes.iter().position(|byte| *byte == b'\n').filter(|_| bytes.starts_with(b"#!"));
            let shell = format!("#!{}\n", script.shell.as_deref().unwrap_or("/bin/bash"));
            script.bytes =
                [shell.as_bytes(), &bytes[first_line.map_or(0, |end| end + 1)..]].concat().into();
        }
        Ok(script)
    }

    fn read_line(&mut self, number: usize, line: &str) -> Result<()> {
        let mut words =
            shlex::split(line).ok_or_else(|| err!("a quote is not closed"))?.into_iter();
        while let Some(mut option) = words.next() {
            // PBS takes a value right after its option's letter.
            let attached =
                (self.dialect == Dialect::Pbs && option.len() > 2 && option.is_char_boundary(2))
                    .then(|| option.split_off(2));
            let count = self.dialect.values_of(&option);
            let values = Vec::from_iter(attached.into_iter().chain(words.by_ref()).take(count));
            if !option.starts_with('-') || values.len() < count {
                bail!("{option:?} is no option, or lacks its value");
            }
            let may_wait = ["-W", "-hold_jid", "-hold_jid_ad"].contains(&&*option);
            if may_wait && has_dependency(&[&[option.clone()], &values[..]].concat()) {
                self.dependency.get_or_insert(number);
            } else {
                self.take(&option, values)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, option: &str, values: Vec<String>) -> Result<()> {
        let (job, is_pbs) = (&mut self.settings, self.dialect == Dialect::Pbs);
        let value = values.first().cloned().unwrap_or_default();
        let is_yes = ["y", "yes"].contains(&&*value);
        match option {
            "-N" => job.name = Some(value),
            "-q" if job.partition.is_none() => job.partition = Some(value),
            "-A" => job.account = Some(value),
            "-h" => job.hold = Some(true),
            "-o" => job.output = Some(value),
            "-e" => job.error = Some(value),
            "-i" if !is_pbs => job.input = Some(value.replace('%', "%%")),
            "-j" => self.is_joined = is_yes || value == "oe" || value == "eo",
            "-S" => self.shell = Some(value),
            "-cwd" => self.is_in_cwd = true,
            "-wd" => job.cwd = Some(value.into()),
            "-J" | "-t" => job.array = Some(value),
            "-tc" => job.max_running = Some(value.parse().map_err(|_| err!("-tc needs a count"))?),
            "-r" if !is_yes => {
                job.max_requeues = Some(0);
                job.sbatch = Some([(NO_REQUEUE.into(), String::new())].into());
            }
            // A job has the submitter's variables, and its files are written as it runs.
            "-V" | "-r" | "-k" | "-terse" | "-z" => {}
            "-v" => {
                let pairs = value.split(',').filter_map(|entry| entry.trim().split_once('='));
                job.env
                    .get_or_insert_default()
                    .extend(pairs.map(|(name, value)| (name.into(), value.into())));
            }
            "-l" => {
                let is_limit = |it: &&str| self.dialect.is_time_limit(it);
                let (limits, others): (Vec<_>, Vec<_>) = value.split(',').partition(is_limit);
                if let Some((_, limit)) = limits.last().and_then(|it| it.split_once('=')) {
                    job.timeout = Some(Span(
                        duration(limit)
                            .ok_or_else(|| err!("{limit:?} is no time, such as 1:30:00"))?,
                    ));
                }
                job.qsub_args.get_or_insert_default().extend(
                    (!others.is_empty())
                        .then(|| ["-l".into(), others.join(",")])
                        .into_iter()
                        .flatten(),
                );
            }
            "-b" | "-sync" if !is_yes => {}
            "-I" | "-X" | "-b" | "-sync" | "-C" | "-clear" | "-verify" | "-@" => {
                bail!("{option} cannot be honoured; remove it")
            }
            "-W" if value.contains("block=") => {
                bail!("-W block cannot be honoured; use `sendoff run --script`")
            }
            _ => job
                .qsub_args
                .get_or_insert_default()
                .extend([option.to_owned()].into_iter().chain(values)),
        }
        Ok(())
    }

    /// Refuses what would not work as it does under `qsub`.
    fn check(&self, job: &Settings) -> Result<()> {
        let source = &self.source;
        if let Some(line) =
            self.dependency.filter(|_| job.after.is_none() && job.after_any.is_none())
        {
            bail!(
                "{source}, line {line}: a job's name and id in the scheduler change, so it cannot be waited for by those; \
                 give the option after or after_any, which replaces that directive"
            );
        }
        if let Some(line) = self.tasks.filter(|_| job.ignore_unsupported != Some(true)) {
            bail!(
                "{source}, line {line}: the tasks that PBS starts there would lack the job's variables, and their output \
                 would be lost; use mpirun or the option nodes, or set ignore_unsupported if they need neither"
            );
        }
        Ok(())
    }

    /// Takes back the defaults that its own requests stand in the place of.
    fn displace(&self, defaults: &mut Settings) {
        let own = self.settings.qsub_args.as_deref().unwrap_or_default();
        let has_chunks = self.dialect == Dialect::Pbs && has_chunks(own);
        if has_chunks || own.iter().any(|word| word == "-pe") {
            (defaults.cpus, defaults.nodes, defaults.tasks_per_node) = (None, None, None);
        }
        if has_chunks || resources(own).any(|name| name.contains("mem")) {
            (defaults.memory, defaults.memory_per_cpu) = (None, None);
        }
        if has_chunks || resources(own).any(|name| name.contains("gpu")) {
            (defaults.gpus, defaults.gpus_per_node, defaults.gpus_per_task) = (None, None, None);
        }
        if has_chunks {
            (defaults.constraint, defaults.nodelist) = (None, None);
        }
    }

    /// The job's settings: `defaults`, then the directives, then `overrides`. `name` is the file's.
    ///
    /// `places` are this user's home and the present directory, unless the job is for another machine.
    pub fn settings(
        &self,
        defaults: Settings,
        overrides: Settings,
        name: &str,
        places: Option<[PathBuf; 2]>,
    ) -> Result<Settings> {
        let (mut job, mut own, [home, here]) =
            (defaults, self.settings.clone(), places.unwrap_or([".".into(), ".".into()]));
        let ending = if own.array.is_some() || overrides.array.is_some() { "%A.%a" } else { "%j" };
        // PBS names its files from the directory of the submission, and Grid Engine from the job's.
        let base = if self.dialect == Dialect::Pbs { here.clone() } else { PathBuf::new() };
        let file = |given: Option<String>, letter: char| {
            let given = given
                .map(|path| path.split_once(':').map_or(&*path, |(_, path)| path).to_owned())
                .unwrap_or_default();
            let mut pattern = base.join(&given).to_string_lossy().replace('%', "%%");
            let id = if ending == "%j" { "%j" } else { "%A" };
            for (variable, field) in [
                ("^array_index^", "%a"),
                ("$TASK_ID", "%a"),
                ("$JOB_ID", id),
                ("$JOB_NAME", "%x"),
                ("$USER", "%u"),
                ("$HOSTNAME", "%N"),
                ("$HOME", &home.to_string_lossy()),
            ] {
                pattern = pattern.replace(variable, field);
            }
            #[allow(clippy::disallowed_methods, reason = "it is the user's folder")]
            let is_a_folder =
                given.is_empty() || given.ends_with('/') || here.join(&given).is_dir();
            Some(if is_a_folder {
                PathBuf::from(pattern).join(format!("%x.{letter}{ending}")).to_string_lossy().into()
            } else {
                pattern
            })
        };
        (own.output, own.error) =
            (file(own.output.take(), 'o'), file(own.error.take(), 'e').filter(|_| !self.is_joined));
        own.open_mode = (self.dialect == Dialect::GridEngine).then(|| "append".into());
        own.cwd = own.cwd.or((!self.is_in_cwd).then_some(home));
        let resumes = overrides.resumable.or(job.resumable) == Some(true);
        own.max_requeues.take_if(|_| resumes);
        let raw =
            [&job, &own, &overrides].map(|it| it.qsub_args.clone().unwrap_or_default()).concat();
        self.displace(&mut job);
        job.overlay(own);
        job.overlay(overrides);
        job.qsub_args = Some(raw).filter(|words| !words.is_empty());
        job.name.get_or_insert_with(|| name.into());
        self.check(&job).map(|()| job)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Memory, Options};

    fn read(dialect: Dialect, text: &str) -> Result<(serde_json::Value, String)> {
        let script = QsubScript::parse(dialect, "job.sh", text.as_bytes())?;
        let settings = script.settings(
            Settings::default(),
            Settings::default(),
            "job.sh",
            Some(["/home".into(), "/here".into()]),
        )?;
        Ok((json!(settings), String::from_utf8_lossy(&script.bytes).lines().next().unwrap().into()))
    }

    #[test]
    fn pbs_stops_at_the_first_command() {
        let text = "#PBS -N a -lwalltime=1:00:00,select=2 # a note\n#PBS -J 2-8:2%3 -j oe -o n1:out/^array_index^%\ntrue\n#PBS -q late";
        let expected = json!({
            "name": "a", "timeout": "1h", "qsub_args": ["-l", "select=2"], "array": "2-8:2%3",
            "output": "/here/out/%a%%", "cwd": "/home", "no_srun": true,
        });
        assert_eq!(read(Dialect::Pbs, text).unwrap(), (expected, "#!/bin/bash".into()));
    }

    #[test]
    fn grid_engine_reads_on() {
        let text = "#!/bin/sh\n#$ -cwd -S /bin/ksh -pe smp 4\ntrue\n#$ -v A=1,B -e logs/ -l h_rt=90\n#$HOME is no directive";
        let expected = json!({
            "name": "job.sh", "timeout": "1m30s", "qsub_args": ["-pe", "smp", "4"], "env": {"A": "1"},
            "output": "%x.o%j", "error": "logs/%x.e%j", "open_mode": "append", "no_srun": true,
            "requeue_on_exit": [99],
        });
        assert_eq!(read(Dialect::GridEngine, text).unwrap(), (expected, "#!/bin/ksh".into()));
    }

    #[test]
    fn requests_replace_the_profiles_and_options_replace_a_dependency() {
        let profile = Options::new().cpus(4).memory(Memory::gib(1)).gpus(1);
        let flags = Settings { after: Some(Vec::new()), ..Settings::default() };
        let read = |dialect, text: &str| {
            let script = QsubScript::parse(dialect, "job.sh", text.as_bytes()).unwrap();
            let job =
                script.settings(profile.clone().into(), flags.clone(), "job.sh", None).unwrap();
            (job.cpus, job.memory.is_some(), job.gpus, job.qsub_args.unwrap().join(" "))
        };
        assert_eq!(
            read(Dialect::Pbs, "#PBS -l select=2 -W depend=afterok:7"),
            (None, false, None, "-l select=2".into())
        );
        assert_eq!(
            read(Dialect::GridEngine, "#$ -l h_vmem=8G -hold_jid a"),
            (Some(4), false, Some(1), "-l h_vmem=8G".into())
        );
    }

    #[test]
    fn a_fault_has_its_line() {
        for (dialect, text) in [
            (Dialect::Pbs, "\n#PBS -I"),
            (Dialect::Pbs, "\n#PBS -l walltime=soon"),
            (Dialect::GridEngine, "\n#$ -pe smp"),
            (Dialect::GridEngine, "\n#$ -hold_jid prepare"),
            (Dialect::GridEngine, "\n#$ -hold_jid_ad 7"),
            (Dialect::Pbs, "\n#PBS -Wdepend=afterok:7"),
            (Dialect::Pbs, "#PBS -N a\ntime pbsdsh -- hostname"),
        ] {
            assert!(
                read(dialect, text).unwrap_err().to_string().starts_with("job.sh, line 2: "),
                "{text}"
            );
        }
    }
}
