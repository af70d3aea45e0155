//! Everything that an executor does, it does through a login.

use std::{fs, time::Duration};

use anyhow::Result;
use sendoff::{Command, ErrorKind, Executor, Failure, Options, State, task};
use sendoff_integration::{setting, until, until_some};

use super::login::as_client;

#[test]
#[ignore = "needs Slurm and sshd: run integration/run"]
fn submit_logs_cancel_and_attach_share_one_connection() -> Result<()> {
    as_client(|login| {
        let executor = login.executor();
        assert_eq!(executor.name(), "slurm");
        assert!(executor.script()?.contains("#SBATCH"));
        executor.check()?;

        let bytes = serde_bytes::ByteBuf::from(vec![7; 9 << 20]);
        let sum = executor.submit(
            task!([bytes], |_| Ok(bytes.iter().map(|byte| u64::from(*byte)).sum::<u64>()))
                .key("sum"),
        )?;
        let endless = executor.with(Options::new().name("endless")).command([
            "sh",
            "-c",
            "echo up; sleep 600",
        ])?;
        let failing = executor.command(["sh", "-c", "echo broken >&2; exit 3"])?;

        assert_eq!(sum.result()?, 63 << 20);
        assert_eq!(sum.wait_timeout(Duration::ZERO)?, Some(State::Completed));
        assert_eq!(login.executor().attach::<u64>(sum.id())?.result()?, 63 << 20);
        assert_eq!(executor.submit(task!(|_| Ok(0_u64)).key("sum"))?.id(), sum.id());

        let error = failing.result().unwrap_err();
        assert_eq!(error.failure(), Some(&Failure::Exit { code: 3 }));
        assert!(error.to_string().ends_with("broken"), "{error}");
        failing.restart()?;
        assert_eq!((failing.wait()?, failing.info()?.attempts), (State::Failed, 2));

        until("it prints", || endless.stdout().unwrap() == "up\n");
        assert_eq!(endless.wait_timeout(Duration::from_millis(50))?, None);
        executor.find("endless")?.cancel()?;
        assert_eq!(endless.wait()?, State::Cancelled);

        let listed: Vec<_> = executor.jobs().map(|job| job.unwrap().id()).collect();
        assert_eq!(listed, [failing.id(), endless.id(), sum.id()]);
        let refused =
            executor.with(Options::new().partition("nowhere")).command(["true"]).unwrap_err();
        assert_eq!((refused.kind(), executor.jobs().count()), (ErrorKind::Refused, 3), "{refused}");

        let script = tempfile::NamedTempFile::new()?;
        fs::write(
            &script,
            "#!/bin/sh\n#SBATCH -c 2 -o /dev/null\nsrun test $SLURM_CPUS_PER_TASK = 2",
        )?;
        assert_eq!(
            executor.submit_script(&sendoff::Script::read(script)?)?.wait()?,
            State::Completed
        );
        assert_eq!(login.connections().len(), 1);
        assert_eq!(login.run("ls logs/bin | wc -l"), "1");
        Ok(())
    })
}

#[test]
#[ignore = "needs Slurm and sshd: run integration/run"]
fn maps_stream_and_frozen_files_are_uploaded() -> Result<()> {
    as_client(|login| {
        let executor = Executor::slurm("logs")?.with(login.options());
        let packed = executor.with(Options::new().workers(2)).map(
            0..20_000_u64,
            task!(|_, n| {
                anyhow::ensure!(n != 77, "not that one");
                Ok(n * 2)
            }),
        )?;

        fs::create_dir("tools")?;
        fs::write("tools/double.sh", "echo $(($1 * 2)) >\"$SENDOFF_RESULT\"")?;
        let commands = (0..3)
            .map(|n| Command::new("sh").arg("tools/double.sh").arg(n.to_string()).input(n.into()));
        let doubled = executor.with(Options::new().snapshot(["tools"])).map_commands(commands)?;

        for (n, result) in (0..).zip(packed.results()) {
            assert_eq!(result.ok(), (n != 77).then_some(n * 2));
        }
        assert_eq!((packed.as_completed().count(), packed.counts()?.failed), (20_000, 1));
        let values: Vec<_> =
            doubled.results().map(|output| output.unwrap().value.unwrap()).collect();
        assert_eq!(values, [0, 2, 4]);
        assert_eq!(doubled.inputs().collect::<Result<Vec<_>, _>>()?, [0, 1, 2]);
        until_some("the events are there", || doubled.events().unwrap().into_iter().nth(6));
        Ok(())
    })
}

#[test]
#[ignore = "needs Slurm and sshd: run integration/run"]
fn a_cached_pipeline_grows_and_is_debugged() -> Result<()> {
    as_client(|login| {
        let executor = login.executor();
        let fit = || {
            let task = task!(|ctx, n: u32| {
                ctx.report([("n", n)])?;
                anyhow::ensure!(
                    n != 3 || ctx.restore::<u32>()?.is_some() || ctx.save(&n).is_err(),
                    "not yet"
                );
                if n == 2 { Err(ctx.prune()) } else { Ok(n) }
            });
            task.cache("fit")
        };
        let first = executor.map([1, 2, 3], fit())?;
        assert_eq!(first.wait()?, State::Failed);
        assert_eq!(first.get(2).unwrap().debug(["env", "TWO_WORDS=a b"])?, 0);

        let fits = executor.map([4, 3, 2, 1], fit())?;
        let scores = executor.map_results(&fits, task!(|_, n: u32| Ok(10 * n)))?;
        let sum =
            executor.submit(task!([scores], |_| Ok(scores.results().flatten().sum::<u32>())))?;
        assert_eq!((sum.result()?, fits.info()?.reused, fits.counts()?.pruned), (80, 2, 1));
        assert_eq!(fits.get(3).unwrap().metrics()?[0].get("n"), Some(1.0));
        assert_eq!(fits.restart_dependents()?, 0);
        Ok(())
    })
}

#[test]
#[ignore = "needs Slurm and sshd: run integration/run"]
fn the_command_works_from_a_profile() -> Result<()> {
    as_client(|login| {
        fs::write("sendoff.toml", "[profile.default]\nlogin = 'cluster'\nfolder = '~/logs'\n")?;
        let sendoff = |words: &[&str]| {
            let output =
                std::process::Command::new(setting("CLI").unwrap()).args(words).output().unwrap();
            assert!(
                output.status.success(),
                "{words:?}: {}",
                String::from_utf8_lossy(&output.stderr)
            );
            String::from_utf8(output.stdout).unwrap()
        };
        assert_eq!(sendoff(&["run", "-J", "first", "--", "echo", "far away"]), "far away\n");
        let held = sendoff(&["submit", "--hold", "--", "true"]);
        assert_eq!(sendoff(&["ls", "--json"]).lines().count(), 2);
        sendoff(&["cancel", held.trim()]);
        assert_eq!(login.executor().find(held.trim())?.state()?, State::Cancelled);
        assert_eq!(sendoff(&["logs", "first"]), "far away\n");
        sendoff_integration::probe::assert_says(&sendoff(&["doctor"]), &["Slurm 2", "probe"]);
        sendoff(&["gc", "--older-than", "1s"]);
        Ok(())
    })
}
