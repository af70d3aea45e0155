//! Every printable character, in every place where a user's text meets a scheduler or a shell.

use std::{ffi::OsString, fs, os::unix::ffi::OsStringExt};

use anyhow::Result;
use sendoff::{Command, Executor, Options};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{assert_says, echo, refusal},
    slurm,
};

on_every_back_end!(every_character_arrives_unchanged_or_is_refused_by_name);

/// What sbatch, srun, Flux or bash would act on, were it not quoted for them.
const TRAPS: &str = r#"\ \\ \" %j%%%A%3a% #SBATCH --hold hetjob : {{id}} {cc} $(false) é日 "#;

fn every_character_arrives_unchanged_or_is_refused_by_name(bed: &Bed) -> Result<()> {
    let text: String = (' '..='~').chain(TRAPS.chars()).chain(['\\']).collect();
    // A backslash in the path of Slurm's log turns its `%j` off, so only there it is refused.
    let cwd = bed.path(&text.replace('/', ""));
    let folder = bed.path(&text.replace(['/', '\\'], ""));
    fs::create_dir(&cwd)?;
    let (value, bytes) = (format!("{text}\n\t\r\x1b\n"), OsString::from_vec((1..=255).collect()));
    let options = Options::new().name(&text).comment(&text).cwd(&cwd).env("TEXT", &value);
    let options = options.setup("true").teardown("true").launcher(["env", &format!("WORD={text}")]);
    // PBS and Grid Engine keep no comment.
    let options = options.ignore_unsupported(true);
    let executor = Executor::named(bed.name(), &folder)?.with(bed.options()).with(options);

    let tell = r#"printf '%s\0' "$0" "$BYTES" "$TEXT" "$WORD" "$(pwd -P)""#;
    let command = Command::from(["sh", "-c", tell]).arg(&bytes).env("BYTES", &bytes);
    let (plain, array) = (executor.command(command.clone())?, executor.map_commands([command])?);
    let real_cwd = cwd.canonicalize()?.into_os_string();
    let expected = [bytes.clone(), bytes, value.into(), text.clone().into(), real_cwd];
    let expected: Vec<u8> =
        expected.into_iter().flat_map(|word| [word.into_vec(), vec![0]].concat()).collect();
    for job in [plain, array.get(0).unwrap()] {
        job.result()?;
        assert!(fs::read(job.paths()?.stdout)? == expected, "{:?}", job.stdout());
        assert!(job.paths()?.scheduler_log.unwrap().exists());
        assert_eq!(job.info()?.name.as_ref(), Some(&text));
        if bed.name() == "slurm" {
            let (id, format) = (job.scheduler_id()?.unwrap(), "--Format=State:=,Name:=,Comment:=");
            let row = slurm(&["squeue", "-h", "-t", "all", "-j", &id, format]);
            assert_eq!(row.split_once('=').unwrap().1, format!("{text}={text}="));
        }
    }

    for (options, name) in [
        (Options::new().comment("a\rb"), "comment"),
        (Options::new().cwd(bed.path("a\nb")), "cwd"),
        (Options::new().env("RANDOM", "7"), "RANDOM"),
        (Options::new().env("LONG", "x".repeat(128 << 10)), "LONG"),
    ] {
        assert_says(&refusal(bed.with(options).submit(echo(1))), &[name]);
    }
    if bed.name() == "slurm" {
        let long = bed.with(Options::new().name("x".repeat(1025)));
        assert_says(&refusal(long.submit(echo(1))), &["option name", "1024"]);
        let slashed = Executor::slurm(bed.path("a\\b"))?.with(bed.options());
        assert_says(&refusal(slashed.script()), &["backslash"]);
    }
    Ok(())
}
