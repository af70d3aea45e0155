//! Notices for a command that would run, but not as its user most likely means it to.

#![allow(clippy::disallowed_methods, reason = "it reads the user's files, outside the folder")]

use std::{
    fs::File,
    io::Read,
    path::{self, Path, PathBuf},
};

use sendoff_backend::{Settings, qsub::Dialect, slurm::batch_script};
use sendoff_job::{frozen, variables};
use sendoff_store::{files::name_of, warn};

use crate::Command;

/// A script's directives are within this much of its start.
const HEADER_BYTES: u64 = 64 << 10;
/// A program or a script is among a command's first words, as in `bash -l job.sh`.
const FIRST_WORDS: usize = 3;
const SHELLS: [&str; 4] = ["sh", "bash", "zsh", "dash"];

pub(crate) fn give(command: &Command, settings: &Settings) {
    let words = command.line.words();
    let program = words.first().map(|word| name_of(Path::new(word))).unwrap_or_default();
    if settings.ranks() > 1 && ["srun", "mpirun", "mpiexec"].contains(&&*program) {
        warn!("each of the {} ranks runs {program}; to run it once, set no_srun", settings.ranks());
    }
    // With a login, the directory is on another machine.
    let cwd = path::absolute(settings.cwd.as_deref().unwrap_or(Path::new(".")));
    let Some(cwd) = cwd.ok().filter(|_| settings.login.is_none()) else { return };
    let is_run = ["sbatch", "srun", "env"].contains(&&*program) || SHELLS.contains(&&*program);
    let run = words.iter().take(if is_run { FIRST_WORDS } else { 1 });
    let mut starts = run.filter_map(|word| Some((word, start_of(&cwd.join(word))?)));
    let script = starts.find(|(_, start)| start.starts_with(b"#"));
    if let Some((word, start)) = &script
        && !command.line.is_script
        && let in_qsub = [Dialect::Pbs, Dialect::GridEngine].into_iter().find(|it| it.is_in(start))
        && let Some(prefix) = batch_script::has_directives(start)
            .then_some("#SBATCH")
            .or(in_qsub.map(Dialect::prefix))
    {
        warn!(
            "the {prefix} lines of {word} are not read; submit it with `--script {word}`, or as a Script"
        );
    }
    let text = script.map(|(_, start)| String::from_utf8_lossy(&start).into_owned());
    if let Some(why) = passing_by(&words, &text.unwrap_or_default(), &cwd, settings) {
        warn!(
            "{why}, so the job may pass its snapshot by; take the whole project as the snapshot and \
             set run_in_snapshot, or use paths under ${}",
            variables::SNAPSHOT
        );
    }
}

fn start_of(path: &Path) -> Option<Vec<u8>> {
    let mut start = Vec::new();
    File::open(Some(path).filter(|path| path.is_file())?)
        .ok()?
        .take(HEADER_BYTES)
        .read_to_end(&mut start)
        .ok()?;
    Some(start)
}

/// Why the command may use a frozen path's original. `script` is the text of what it runs, if any.
fn passing_by(words: &[String], script: &str, cwd: &Path, settings: &Settings) -> Option<String> {
    let originals = settings.snapshot.iter().flatten().filter_map(|it| path::absolute(it).ok());
    let originals: Vec<PathBuf> = originals.map(|path| path.components().collect()).collect();
    let is_frozen = |path: &Path| path.exists() && frozen::place_of(path, &originals).is_some();
    let is_module =
        |word: &String| words.windows(2).any(|pair| pair[0] == "-m" && pair[1] == *word);
    let is_pointed =
        |word: &&String| !word.is_empty() && !is_module(word) && is_frozen(&cwd.join(word));
    let texts =
        || words.iter().filter(|word| !is_pointed(word)).map(String::as_str).chain([script]);
    if originals.is_empty() || texts().any(|text| text.contains(variables::SNAPSHOT)) {
        return None;
    }
    // Only a whole word is pointed at the copy, and not a part of one or a word in a script.
    let lines = texts().flat_map(str::lines).filter(|line| !line.starts_with('#'));
    let parts: Vec<&str> =
        lines.flat_map(|line| line.split([' ', '\t', '=', ';', '"', '\''])).collect();
    let stays = settings.run_in_snapshot != Some(true);
    let is_missed = |part: &&&str| {
        let is_reached = stays && !part.is_empty() || part.starts_with('/');
        is_reached && is_frozen(&cwd.join(part))
    };
    let module =
        parts.windows(2).find(|pair| pair[0] == "-m").map(|pair| pair[1]).filter(|module| {
            let top = cwd.join(module.split('.').next().unwrap_or_default());
            stays && (is_frozen(&top) || is_frozen(&top.with_extension("py")))
        });
    let program = words.iter().filter(is_pointed).find(|word| word.ends_with(".py"));
    let siblings = program.and_then(|program| cwd.join(program).parent()?.read_dir().ok());
    let source = program.and_then(|program| start_of(&cwd.join(program))).unwrap_or_default();
    let source = String::from_utf8_lossy(&source);
    let is_imported = |path: &PathBuf| {
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        let imports = |line: &str| {
            let mut words = line.split([' ', '.', ',']).filter(|word| !word.is_empty());
            matches!(words.next(), Some("import" | "from")) && words.next() == Some(&name)
        };
        (path.is_dir() || path.extension().is_some_and(|it| it == "py"))
            && source.lines().any(imports)
    };
    let siblings = siblings.into_iter().flatten().flatten().take(1000).map(|entry| entry.path());
    if let Some(module) = module {
        Some(format!("`-m {module}` imports from the job's directory"))
    } else if let Some(left) = siblings.filter(|path| !is_frozen(path)).find(is_imported) {
        Some(format!("{} is imported and is not in the snapshot", name_of(&left)))
    } else if let Some(part) = parts.iter().find(is_missed) {
        Some(format!("{part} is not an argument of its own, and names the original"))
    } else {
        let own = settings.env.as_ref().and_then(|env| env.get("PYTHONPATH").map(Into::into));
        let imported = own.or_else(|| std::env::var_os("PYTHONPATH")).unwrap_or_default();
        let is_imported =
            std::env::split_paths(&imported).any(|dir| dir.is_absolute() && is_frozen(&dir));
        let is_unused = stays && !is_imported && !words.iter().any(|word| is_pointed(&word));
        is_unused.then(|| "no argument of the command names a copied path".into())
    }
}

#[cfg(test)]
mod tests {
    use sendoff_backend::Options;

    use super::*;

    #[test]
    fn a_copy_that_would_be_passed_by_is_noticed() {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir(dir.path().join("tool")).unwrap();
        std::fs::write(dir.path().join("train.py"), "import os\nfrom tool.fit import fit\n")
            .unwrap();
        for (snapshot, is_inside, command, said) in [
            (".", false, "python train.py", None),
            (".", true, "python -m tool", None),
            (".", false, "sh -c 'cd $SENDOFF_SNAPSHOT/*; python train.py'", None),
            (".", false, "python -m tool.fit train.py", Some("-m tool.fit")),
            (".", false, "sh -c 'python train.py | tee log'", Some("train.py is not an argument")),
            (".", false, "python -m tool", Some("-m tool")),
            (".", false, "make", Some("no argument")),
            ("train.py", false, "python train.py", Some("tool is imported")),
        ] {
            let options =
                Options::new().snapshot([dir.path().join(snapshot)]).run_in_snapshot(is_inside);
            let why = passing_by(&shlex::split(command).unwrap(), "", dir.path(), &options.into());
            let is_right = why.as_ref().zip(said).is_some_and(|(why, said)| why.contains(said));
            assert!(is_right || (why.is_none() && said.is_none()), "{command}: {why:?}");
        }
    }
}
