//! From a launch to a script, and to the `flux` command that submits it.

use std::{ffi::OsString, os::unix::ffi::OsStrExt, path::Path};

use sendoff_store::{Result, bail, err, job_dir::scheduler_log};

use super::{id::FluxId, request};
use crate::{Launch, script};

pub(super) const SLOT_VARIABLE: &str = "SENDOFF_FLUX_SLOT";
pub(super) const NODE_VARIABLE: &str = "SENDOFF_FLUX_NODE";
pub(super) const NODE_RANK_VARIABLE: &str = "SENDOFF_FLUX_NODE_RANK";
pub(super) const PREDECESSOR_VARIABLE: &str = "SENDOFF_FLUX_FOLLOWS";

/// Flux expands braces in arguments, so the script's path travels in the environment.
const LOADER_VARIABLE: &str = "SENDOFF_FLUX_LOADER";

pub(super) fn script(launch: &Launch) -> Result<String> {
    let quoted = |path: &Path| match path.to_str() {
        Some(text) => Ok(script::quote(text)),
        None => Err(err!("{path:?} is not UTF-8; choose another folder")),
    };
    quoted(&launch.script)?;
    let mut text =
        format!("#!/bin/bash\n# Each rank runs this. It is queued by flux {}\n", verb(launch));
    text.extend(options(launch)?.iter().map(|option| format!("#   {option}\n")));
    let (logs, cwd) = (quoted(&launch.log_dir)?, quoted(&launch.cwd)?);
    let log = scheduler_log("".as_ref(), "f${sendoff_id#ƒ}").display().to_string();
    // The script enters the directory itself, since Flux falls back on the temporary one.
    text += &format!(
        r#"
export {SLOT_VARIABLE}=$1
shift
sendoff_id=${{FLUX_JOB_ID#f}}
exec >>{logs}/"{log}" 2>&1 || exit
cd -- {cwd} || exit
"#
    );

    let start = script::start(launch, &[]);
    let slot = format!("${SLOT_VARIABLE}");
    let body = |launch| script::body(launch, &slot, &start, script::BatchSignals::Dropped);
    if launch.settings.ranks() == 1 {
        return Ok(text + &body(launch));
    }
    let mut other = launch.clone();
    let body = match other.settings.teardown.take() {
        Some(_) => format!("if ((FLUX_TASK_RANK)); then\n{}fi\n{}", body(&other), body(launch)),
        None => body(launch),
    };
    Ok(format!(
        r#"{text}trap : HUP INT QUIT USR1 USR2 ALRM TERM XCPU
(
{body})
sendoff_code=$?
# The others would wait for ever for a rank that has died or has not started.
if ((sendoff_code > (FLUX_TASK_RANK ? 0 : 128))); then flux job kill --signal=KILL "$FLUX_JOB_ID"; fi
exit "$sendoff_code"
"#
    ))
}

/// `max_running`, if the job is part of a map.
///
/// Flux has no throttle, but runs `singleton` jobs of one name one by one. So a map's jobs are
/// dealt out to this many names, which holds with no submitter alive.
fn lanes(launch: &Launch) -> Option<u64> {
    launch.first_unit.index().and(launch.settings.max_running).map(u64::from)
}

/// Only `bulksubmit` can give each job two values, its slot and its lane.
fn verb(launch: &Launch) -> &'static str {
    if lanes(launch).is_some() { "bulksubmit" } else { "submit" }
}

fn options(launch: &Launch) -> Result<Vec<String>> {
    let mut options = request::options(&launch.settings)?;
    let job = launch.first_unit.whole().to_string();
    let name = match (&launch.settings.name, lanes(launch)) {
        (name, None) => request::json(name.as_ref().unwrap_or(&job)),
        (name, Some(_)) => {
            options.push("--dependency=singleton".into());
            let name = name.as_ref().map_or(job.clone(), |name| format!("{name}.{job}"));
            let mut name = request::json(&name);
            name.insert_str(name.len() - 1, ".{1}");
            name
        }
    };
    options.push(format!("--setattr=system.job.name={name}"));
    if launch.settings.ranks() > 1 {
        // Else the job is killed soon after its first rank has finished.
        options.extend(["--setopt=exit-timeout=none", "--setopt=exit-on-error"].map(String::from));
    }
    match (launch.slots, lanes(launch)) {
        (Some(0), _) => {
            bail!("there is nothing to queue; submit at least one item");
        }
        // Flux refuses the range 0-0.
        (Some(1), None) => options.push("--cc=0".into()),
        (Some(slots), None) => options.push(format!("--cc=0-{}", slots - 1)),
        _ => {}
    }
    Ok(options)
}

/// The arguments of `flux`, with `more` options. The job's command ends in its script's name and its slot.
pub(super) fn arguments(launch: &Launch, more: &[String]) -> Result<Vec<String>> {
    let mut words = vec![verb(launch).to_owned()];
    words.extend(options(launch)?.into_iter().chain(more.iter().cloned()));
    words.push(format!("--env={NODE_VARIABLE}={{{{node.name}}}}"));
    words.push(format!("--env={NODE_RANK_VARIABLE}={{{{node.id}}}}"));
    // Without `--norc`, a socket for its input makes bash read ~/.bashrc.
    let command = ["bash", "--norc", "-c", &format!("eval \"${LOADER_VARIABLE}\"")];
    words.extend(command.map(String::from));
    words.extend([script_name(launch), slot_template(launch).to_owned()]);
    if let Some(lanes) = lanes(launch) {
        let (first, slots) = (launch.first_unit.index().unwrap_or(0), 0..launch.slots.unwrap_or(1));
        words.push(":::".into());
        words.extend(slots.clone().map(|slot| slot.to_string()));
        words.push(":::+".into());
        words.extend(slots.map(|slot| ((first + slot) % lanes).to_string()));
    }
    Ok(words)
}

pub(super) fn script_name(launch: &Launch) -> String {
    launch.script.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// What `flux` replaces with each job's slot.
pub(super) fn slot_template(launch: &Launch) -> &'static str {
    match (lanes(launch), launch.slots) {
        (Some(_), _) => "{0}",
        (None, Some(_)) => "{cc}",
        (None, None) => "0",
    }
}

/// The environment of `flux`, which the job inherits. Flux takes only UTF-8 and rewrites
/// `PATH`, so the loader sets those.
pub(super) fn environment(launch: &Launch) -> Vec<(OsString, OsString)> {
    let is_text =
        |(name, value): &(OsString, OsString)| name.to_str().and(value.to_str()).is_some();
    let (mut env, binary): (Vec<_>, Vec<_>) = launch.env.iter().cloned().partition(is_text);
    let mut loader = format!("unset {LOADER_VARIABLE}; ");
    let path = env.iter().find(|(name, _)| name == "PATH").cloned();
    for (name, value) in binary.into_iter().chain(path) {
        let bytes = [name.as_bytes(), b"=", value.as_bytes()].concat();
        loader += &format!("export $'{}'; ", bytes.escape_ascii());
    }
    loader += &format!(". {}", script::quote(&launch.script.to_string_lossy()));
    env.push((LOADER_VARIABLE.into(), loader.into()));
    let predecessor = launch.follows.as_ref().and_then(|job| FluxId::parse(&job.id));
    env.extend(predecessor.map(|id| (PREDECESSOR_VARIABLE.into(), id.to_string().into())));
    env
}

#[cfg(test)]
mod tests {
    use std::{fs, os::unix::ffi::OsStringExt, process::Command};

    use super::*;
    use crate::Options;

    fn launch(options: Options) -> Launch {
        script::tests::launch(Path::new("/j"), options.into())
    }

    #[test]
    fn only_what_was_asked_for_is_sent() {
        let launch = launch(Options::new().name("a {b}").max_running(2));
        let expected = r#"#!/bin/bash
# Each rank runs this. It is queued by flux submit
#   --setattr=system.job.name="a \u007bb\u007d"

export SENDOFF_FLUX_SLOT=$1
shift
sendoff_id=${FLUX_JOB_ID#f}
exec >>/j/"f${sendoff_id#ƒ}.log" 2>&1 || exit
cd -- /j || exit
exec /j/program sendoff-role supervisor
"#;
        assert_eq!(script(&launch).unwrap(), expected);
        assert!(arguments(&launch, &[]).unwrap().join(" ").ends_with(" job.sh 0"));
    }

    #[test]
    fn an_array_is_one_command() {
        let mut array = launch(Options::new().name("a"));
        (array.slots, array.first_unit) = (Some(3), array.first_unit.item(5));
        let line = arguments(&array, &[]).unwrap().join(" ");
        assert!(line.contains(" --cc=0-2 ") && line.ends_with(" job.sh {cc}"), "{line}");

        array.settings.max_running = Some(2);
        let (line, job) = (arguments(&array, &[]).unwrap().join(" "), array.first_unit.whole());
        let start = format!(
            "bulksubmit --dependency=singleton --setattr=system.job.name=\"a.{job}.{{1}}\" "
        );
        assert!(line.starts_with(&start), "{line}");
        assert!(line.ends_with(" job.sh {0} ::: 0 1 2 :::+ 1 0 1"), "{line}");
    }

    #[test]
    fn the_command_reaches_the_script_whatever_the_text() {
        let dir = tempfile::Builder::new().prefix("it's {{id}} $a").tempdir().unwrap();
        let options = Options::new().tasks_per_node(2).teardown("echo down >>torn");
        let mut launch = script::tests::launch(dir.path(), options.into());
        launch.program.path = "/bin/sh".into();
        launch.program.args = vec!["-c".into(), "echo $SENDOFF_FLUX_SLOT $ODD".into()];
        launch.env = vec![("ODD".into(), OsString::from_vec(vec![0xff, b'\'']))];
        fs::write(&launch.script, script(&launch).unwrap()).unwrap();
        let words = arguments(&launch, &[]).unwrap();
        let command = &words[words.iter().position(|word| word == "bash").unwrap()..];
        for (rank, id, locale) in [("0", "ƒAf", "C"), ("1", "fAf", "C.UTF-8")] {
            let mut bash = Command::new("bash");
            bash.args(&command[1..]).envs(environment(&launch));
            bash.envs([("FLUX_TASK_RANK", rank), ("FLUX_JOB_ID", id), ("LC_ALL", locale)]);
            assert!(bash.status().unwrap().success());
        }
        assert_eq!(fs::read(dir.path().join("fAf.log")).unwrap(), b"0 \xff'\n0 \xff'\n");
        assert_eq!(fs::read(dir.path().join("torn")).unwrap(), b"down\n");
    }

    #[test]
    fn any_name_is_no_template_and_any_value_passes_the_loader() {
        let dir = tempfile::tempdir().unwrap();
        let mut launch = script::tests::launch(dir.path(), Default::default());
        fs::write(&launch.script, r#"printf '%s\0' "$ODD" "$PATH""#).unwrap();
        sendoff_testing::cases(50, |random| {
            let name = sendoff_testing::text(random);
            let json = request::json(&name);
            assert!(!json.contains(['{', '}', '=']), "{json}");
            assert_eq!(serde_json::from_str::<String>(&json).unwrap(), name);

            let mut value = sendoff_testing::text(random).replace('\0', "").into_bytes();
            value.extend((0..random.usize(..4)).map(|_| random.u8(1..)));
            launch.env =
                ["ODD", "PATH"].map(|name| (name.into(), OsString::from_vec(value.clone()))).into();
            let mut bash = Command::new("/bin/bash");
            bash.args(["--norc", "-c", &format!("eval \"${LOADER_VARIABLE}\"")]);
            let told = bash.env_clear().envs(environment(&launch)).output().unwrap().stdout;
            assert_eq!(told, [&value[..], b"\0"].concat().repeat(2));
        });
    }
}
