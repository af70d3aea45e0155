//! What a job finds around it, and how its values travel.

use std::{collections::BTreeMap, env, fs, path::PathBuf};

use anyhow::Result;
use sendoff::{Codec, Executor, Options, State, Value, task};
use sendoff_integration::{
    Bed, on_every_back_end,
    probe::{Probe, assert_says, echo, refusal},
    until,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use serde_json::json;

on_every_back_end!(
    environment_directory_and_setup_reach_the_task,
    teardown_runs_however_the_attempt_ends,
    a_launcher_goes_around_the_task,
    stderr_can_be_merged,
    a_snapshot_is_frozen,
    new_code_resumes_from_another_job,
    awkward_text_stays_text,
    messagepack_carries_awkward_types,
    bincode_carries_captures_checkpoints_and_results,
);

fn environment_directory_and_setup_reach_the_task(bed: &Bed) -> Result<()> {
    let (dir, value) = (bed.path("elsewhere"), "a,b=c 'd'\n$(e)");
    fs::create_dir(&dir)?;
    let options = Options::new().cwd(&dir).env("GIVEN", value).setup("export SET_UP=$((1 + 1))");
    let job = bed.with(options).submit(task!(|_| {
        let variables = [env::var("GIVEN")?, env::var("SET_UP")?, env::var("PATH")?];
        Ok((variables, env::current_dir()?))
    }))?;
    let expected = [value.into(), "2".into(), env::var("PATH")?];
    assert_eq!(job.result()?, (expected, dir.canonicalize()?));
    Ok(())
}

fn teardown_runs_however_the_attempt_ends(bed: &Bed) -> Result<()> {
    let with = |name| bed.with(Options::new().teardown("false").teardown(format!("touch {name}")));
    let probe = Probe::new(bed, "task");
    let completed = with("completed").submit(echo(1))?;
    let failed = with("failed").command(["false"])?;
    let cancelled = with("cancelled").submit(probe.counter())?;
    probe.await_attempt(1);
    cancelled.cancel()?;
    assert_eq!(
        [completed.wait()?, failed.wait()?, cancelled.wait()?],
        [State::Completed, State::Failed, State::Cancelled]
    );
    for name in ["completed", "failed", "cancelled"] {
        until(&format!("the {name} job is torn down"), || bed.path(name).exists());
    }
    Ok(())
}

fn a_launcher_goes_around_the_task(bed: &Bed) -> Result<()> {
    let launcher = ["sh", "-c", r#"INSIDE='a box' "$@"; exit"#, "launcher"];
    let boxed = bed.with(Options::new().launcher(launcher));
    let closure = boxed.submit(task!(|_| Ok(env::var("INSIDE")?)))?;
    let command = boxed.command(["printenv", "INSIDE"])?;
    assert_eq!(closure.result()?, "a box");
    command.result()?;
    assert_eq!(command.stdout()?, "a box\n");
    Ok(())
}

fn stderr_can_be_merged(bed: &Bed) -> Result<()> {
    let job = bed.with(Options::new().merge_stderr(true)).submit::<()>(task!(|_| {
        println!("one");
        eprintln!("two");
        println!("three");
        anyhow::bail!("four")
    }))?;
    assert!(refusal(job.result()).ends_with("one\ntwo\nthree"));
    assert_eq!((job.stdout()?, job.stderr()?), ("one\ntwo\nthree\n".into(), String::new()));
    Ok(())
}

fn a_snapshot_is_frozen(bed: &Bed) -> Result<()> {
    let (script, library) = (bed.path("run.sh"), bed.path("library"));
    fs::create_dir(&library)?;
    fs::write(&script, r#"echo old; cat "$SENDOFF_SNAPSHOT/library/data""#)?;
    fs::write(library.join("data"), "old data")?;
    let frozen = bed.with(Options::new().snapshot([&script, &library]).hold(true));
    let command = frozen.command(["sh", "run.sh"])?;
    let closure = frozen.submit(task!(|_| {
        Ok(fs::read_to_string(PathBuf::from(env::var("SENDOFF_SNAPSHOT")?).join("library/data"))?)
    }))?;
    fs::write(&script, "echo new").and(fs::remove_dir_all(&library))?;
    command.release().and(closure.release())?;
    command.result()?;
    assert_eq!((command.stdout()?, closure.result()?), ("old\nold data".into(), "old data".into()));
    Ok(())
}

fn new_code_resumes_from_another_job(bed: &Bed) -> Result<()> {
    let buggy = bed.submit::<()>(task!(|ctx| {
        ctx.save(&41)?;
        panic!("a bug")
    }))?;
    assert_eq!(buggy.wait()?, State::Failed);
    for _ in 0..2 {
        let fixed = bed.with(Options::new().resume_from(&buggy)).submit(task!(|ctx| {
            let next = ctx.restore::<u32>()?.map(|step| step + 1);
            ctx.save(&0)?;
            Ok(next)
        }))?;
        assert_eq!(fixed.result()?, Some(42));
    }
    Ok(())
}

fn awkward_text_stays_text(bed: &Bed) -> Result<()> {
    let text = r#"run(4,2*7)#1 | "a" 'b' $(touch run) `touch run` %j é; --x"#;
    let dir = bed.path(text);
    fs::create_dir(&dir)?;
    let options = Options::new().name(format!("{text}\\")).comment(text).cwd(&dir).setup("true");
    // PBS and Grid Engine keep no comment.
    let options = options.ignore_unsupported(true);
    let executor = Executor::named(bed.name(), dir.join("logs"))?.with(bed.options()).with(options);
    let job = executor.submit(task!(|ctx| match ctx.attempt() {
        1 => Err(ctx.stop()),
        _ => Ok(env::current_dir()?),
    }))?;
    assert_eq!(job.result()?, dir.canonicalize()?);
    assert_eq!(job.info()?.name, Some(format!("{text}\\")));
    assert!(job.paths()?.scheduler_log.unwrap().exists());
    assert!(!dir.join("run").exists() && !bed.path("run").exists());
    Ok(())
}

fn messagepack_carries_awkward_types(bed: &Bed) -> Result<()> {
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    #[serde(untagged)]
    enum Either {
        Number(i64),
        Text(String),
    }
    #[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
    struct Awkward {
        #[serde(default, skip_serializing_if = "Option::is_none")]
        absent: Option<u8>,
        any: Value,
        #[serde(flatten)]
        rest: BTreeMap<String, Either>,
    }
    let rest = [("n".into(), Either::Number(-1)), ("t".into(), Either::Text("x".into()))].into();
    let value = Awkward { absent: None, any: json!({"a": [1.5, null]}), rest };
    let job = bed.submit(echo(value.clone()))?;
    assert_eq!(job.result()?, value);
    assert_eq!(bed.attach::<Value>(job.id())?.result()?, serde_json::to_value(value)?);
    Ok(())
}

fn bincode_carries_captures_checkpoints_and_results(bed: &Bed) -> Result<()> {
    // MessagePack would turn it into `None`.
    let value = (Some(None::<u8>), ByteBuf::from(vec![7; 1 << 20]));
    let executor = bed.with(Options::new().codec(Codec::Bincode));
    let job = executor.submit(task!([value = value.clone()], |ctx| {
        ctx.save(&value)?;
        Ok(ctx.restore::<(Option<Option<u8>>, ByteBuf)>()?)
    }))?;
    assert!(job.result()? == Some(value));
    assert_says(&refusal(bed.attach::<Value>(job.id())?.result()), &["bincode", "JSON"]);
    Ok(())
}
