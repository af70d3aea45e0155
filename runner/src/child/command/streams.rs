//! A command's standard streams: its logs, and the files that its options name by sbatch's patterns.

use std::{
    env,
    ffi::OsStr,
    fs::{self, File},
    io,
    os::fd::AsFd,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use nix::unistd::{User, getuid};
use sendoff_backend::{BackendKind, slurm};
use sendoff_store::{IoContext, Result, Stream, files};

use crate::{Context, FromTask, pipes::Pipes};

/// A script may end many steps itself, and each could be a notice.
const BETWEEN_QUERIES: Duration = Duration::from_secs(10);
/// What Slurm puts for the number of a job that is in no array.
const NO_NUMBER: u64 = 4_294_967_294;

/// `is_inline` is true where this process's own streams are not the job's logs.
pub(super) fn connect(command: &mut Command, context: &Context, is_inline: bool) -> Result<Pipes> {
    let (settings, unit) = (&context.shared.setup.settings, context.unit());
    let log = |stream: Stream| match stream {
        _ if is_inline => files::append(&unit.log(stream, 0)),
        Stream::Stdout => own(io::stdout()),
        Stream::Stderr => own(io::stderr()),
    };
    let path = |pattern| path_of(pattern, command, context);
    let truncates = match settings.open_mode.as_deref() {
        Some(mode) => mode == "truncate",
        None => context.attempt == 1,
    };
    let with_file = |log: File, path: Option<PathBuf>| -> Result<Vec<File>> {
        let named =
            path.map(|path| open(&path, truncates).doing("write the job's output to", &path));
        Ok(named.transpose()?.into_iter().chain([log]).collect())
    };
    let (output, error) = (path(&settings.output), path(&settings.error));
    if context.shared.job.spec.backend == BackendKind::GridEngine {
        // Grid Engine's own are /dev/null.
        command.envs(output.iter().map(|path| ("SGE_STDOUT_PATH", path)));
        command.envs(error.as_ref().or(output.as_ref()).map(|path| ("SGE_STDERR_PATH", path)));
    }
    let output = with_file(log(Stream::Stdout)?, output)?;
    let errors = match settings.error_stream() {
        Stream::Stdout => Vec::new(),
        Stream::Stderr => with_file(log(Stream::Stderr)?, error)?,
    };
    let input = input(command, context)?;
    command.stdin(input.map_or(Stdio::null(), Stdio::from));
    let (rank, width) = (context.rank(), (context.world_size() - 1).to_string().len());
    let is_labelled = settings.labels_lines() && context.shared.setup.is_in_slurm;
    let label = if is_labelled { format!("{rank:width$}: ") } else { String::new() };
    let (shared, mut told) = (context.shared.clone(), None::<Instant>);
    // This line is all that the batch step learns of a preemption's notice.
    let overhear = move |bytes: &[u8]| {
        let is_due = told.is_none_or(|time| time.elapsed() >= BETWEEN_QUERIES);
        if shared.setup.is_batch_step
            && is_due
            && slurm::tells_of_a_stopped_step(&String::from_utf8_lossy(bytes))
        {
            told = Some(Instant::now());
            shared.tell(&FromTask::StepStopped);
        }
    };
    Pipes::connect(command, output, errors, label, overhear).doing("make pipes for", unit.dir())
}

fn path_of(pattern: &Option<String>, command: &Command, context: &Context) -> Option<PathBuf> {
    let cwd = context.shared.setup.settings.cwd.as_deref().unwrap_or(Path::new("."));
    Some(cwd.join(expand(pattern.as_ref()?, &|letter| field(letter, command, context))))
}

/// The file that the option `input` names.
#[allow(clippy::disallowed_methods, reason = "it is the user's file, outside the folder")]
pub(super) fn input(command: &Command, context: &Context) -> Result<Option<File>> {
    let path = path_of(&context.shared.setup.settings.input, command, context);
    path.map(|path| File::open(&path).doing("read the job's input", &path)).transpose()
}

fn own(stream: impl AsFd) -> Result<File> {
    stream.as_fd().try_clone_to_owned().map(File::from).doing("print to", Path::new("the log"))
}

#[allow(clippy::disallowed_methods, reason = "it is the user's file, outside the folder")]
fn open(path: &Path, truncates: bool) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // It is always appended to, since the command may write to it by its name too.
    let file = File::options().append(true).create(true).open(path)?;
    if truncates && file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    Ok(file)
}

/// What a pattern's letter stands for, in the environment that the command will have.
fn field(letter: char, command: &Command, context: &Context) -> Option<String> {
    let (job, setup) = (&context.shared.job, &context.shared.setup);
    let get = |name: &str| match command.get_envs().find(|(own, _)| *own == name) {
        Some((_, value)) => value.and_then(OsStr::to_str).map(String::from),
        None => env::var(name).ok(),
    };
    // A worker's items share its id, so each takes its own.
    let own_id = || get("SLURM_JOB_ID").filter(|_| setup.is_in_slurm && !job.is_packed());
    let id = || own_id().unwrap_or_else(|| context.job_id().to_string());
    let number = if job.is_array() { job.number_of(context.index) } else { NO_NUMBER };
    let step = || get("SLURM_STEP_ID").filter(|_| setup.is_in_slurm && !setup.is_batch_step);
    Some(match letter {
        'A' if job.is_array() => {
            let array = get("SLURM_ARRAY_JOB_ID").filter(|_| own_id().is_some());
            array.unwrap_or_else(|| job.spec.id.to_string())
        }
        'A' | 'j' => id(),
        'J' => step().map_or_else(id, |step| format!("{}.{step}", id())),
        'a' => number.to_string(),
        'b' => (number % 10).to_string(),
        'N' => setup.attempt.hosts.get(setup.rank.node_rank as usize)?.clone(),
        'n' => setup.rank.node_rank.to_string(),
        'r' => (context.attempt - 1).to_string(),
        'S' => get("SLURM_JOB_SLUID").unwrap_or_else(id),
        's' => step().unwrap_or("batch".into()),
        't' => setup.rank.rank.to_string(),
        'u' => User::from_uid(getuid()).ok()?.map(|user| user.name).or_else(|| get("USER"))?,
        'x' => setup.settings.name.clone().or(job.spec.default_name.clone())?,
        _ => return None,
    })
}

/// A pattern with a backslash is taken as it is, less its backslashes.
fn expand(pattern: &str, field: &dyn Fn(char) -> Option<String>) -> String {
    if pattern.contains('\\') {
        return pattern.replace('\\', "");
    }
    let (mut name, mut rest) = (String::new(), pattern);
    while let Some((before, after)) = rest.split_once('%') {
        let mut letters = after.trim_start_matches(|c: char| c.is_ascii_digit()).chars();
        let digits = &after[..after.len() - letters.as_str().len()];
        let letter = letters.next();
        name += before;
        match letter.and_then(|letter| Some((letter, field(letter)?))) {
            Some((letter, text)) if !"Nux".contains(letter) && text.parse::<u64>().is_ok() => {
                let width =
                    if digits.is_empty() { 0 } else { digits.parse().unwrap_or(10).min(10) };
                name += &format!("{text:0>width$}");
            }
            Some((_, text)) => name += &text,
            None if letter == Some('%') => name.push('%'),
            None => name.extend(["%", digits].into_iter().flat_map(str::chars).chain(letter)),
        }
        rest = letters.as_str();
    }
    name + rest
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_pattern_is_expanded_as_by_sbatch() {
        let field = |letter| match letter {
            'j' => Some("128".to_owned()),
            'x' => Some("7".to_owned()),
            _ => None,
        };
        for (pattern, name) in [
            ("%x-%j.out", "7-128.out"),
            ("%4j %4x %99j", "0128 7 0000000128"),
            ("100%% %3q é%", "100% %3q é%"),
            (r"a\%j", "a%j"),
        ] {
            assert_eq!(super::expand(pattern, &field), name);
        }
    }
}
