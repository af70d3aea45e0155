//! Real jobs on Slurm, and records in kcat's mock broker. Run them with `integration/run --kafka`.

mod harness;

use std::{
    fs,
    os::unix::process::CommandExt,
    process::Command,
    time::{Duration, Instant},
};

use harness::{Broker, Owned, Records, Waiter, submit, with};
use nix::{sys::signal, unistd::Pid};
use sendoff::{Event, Job, Options, State, Value};
use sendoff_integration::{Bed, setting, slurm, submitter, until, until_some};
use serde_json::json;

/// Less than the two minutes after which a waiter would have asked Slurm without a record.
const BEFORE_THE_BACKSTOP: Duration = Duration::from_secs(100);

macro_rules! with_kafka {
    ($(fn $test:ident() $body:block)*) => {$(
        #[test]
        #[ignore = "needs Slurm and kcat: run integration/run --kafka"]
        fn $test() -> anyhow::Result<()> $body
    )*};
}

fn later() -> Options {
    Options::new().begin("now+1hour")
}

fn words(events: sendoff::Result<Vec<Event>>) -> String {
    Vec::from_iter(events.unwrap().iter().map(|event| event.event.to_string())).join(" ")
}

fn scancel(job: &Job<u32>) {
    slurm(&["scancel", &job.scheduler_id().unwrap().unwrap()]);
}

/// Starts a waiter that listens, and returns once it has let pass a poll that it would have made.
fn resting_waiter(bed: &Bed, job: &Job<u32>) -> (Waiter, Instant) {
    let (began, waiter) = (Instant::now(), Waiter::start(bed, "listening", job.id()));
    let polling = Waiter::start(bed, "polling", submit(&bed.with(later())).id());
    waiter.await_calls(1);
    until("only the waiter without Kafka asks Slurm", || {
        let before = waiter.calls();
        polling.await_calls(polling.calls() + 2);
        waiter.calls() == before
    });
    assert!(waiter.calls() <= 3, "{} calls: {}", waiter.calls(), waiter.said());
    (waiter, began)
}

with_kafka! {
    fn holds_appear_once_whatever_comes_and_however_many_listen() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let job = submit(&bed.with(broker.options()).with(later()));
        let records = Records::of(&job);
        // The folder has this pair already, and gets its records too.
        job.hold().and_then(|()| job.release())?;
        let mut waiters = ["one", "two"].map(|name| Waiter::start(&bed, name, job.id()));

        let malformed = b"\xff\xfe\n{\"jobid\":\n[]\nnull\n{\"jobid\":\"1\",\"user_id\":0}\n";
        broker.kcat(&["-P", "-t", "jobs", "-k", "1"], malformed);
        let strangers = [
            json!({ "user_id": 54321 }),
            json!({ "jobid": 987_654 }),
            json!({ "cluster": "another" }),
            json!({ "@submit": records.time(-86_400) }),
            json!({ "restart_cnt": 3 }),
        ];
        for (second, changes) in (10..).step_by(2).zip(&strangers) {
            let pair = [records.event("hold", second), records.event("release", second + 1)];
            broker.publish(&pair.map(|record| with(record, changes)));
        }
        let shuffled = [1, 2, 1, 2, 4, 3, 6, 3, 5, 6, 2];
        let event = |second| records.event(["release", "hold"][second as usize % 2], second);
        broker.publish(&shuffled.map(event));

        let three_pairs = "queue hold release hold release hold release";
        until("the holds appear", || words(job.events()).len() >= three_pairs.len());
        scancel(&job);
        broker.publish(&[records.event("finish", 30)]);
        for waiter in &mut waiters {
            assert!(waiter.end().contains("cancelled"), "{}", waiter.said());
        }
        assert_eq!(words(job.events()), format!("{three_pairs} finish"));
        assert_eq!(job.events()?[5].reason.as_deref(), Some("JobHeldAdmin"));
        Ok(())
    }

    fn a_hold_that_is_told_after_the_start_goes_before_it() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let job = submit(&bed.with(broker.options()));
        until("it runs", || bed.path(&format!("running.{}", job.id())).exists());
        let records = Records::of(&job);
        broker.publish(&[records.event("hold", 1), records.event("release", 2)]);
        let mut waiter = Waiter::start(&bed, "waiter", job.id());
        until("the hold appears", || words(job.events()).contains("hold"));
        fs::write(bed.path("gate"), "")?;
        assert!(waiter.end().ends_with("12\n"), "{}", waiter.said());
        assert_eq!(words(job.events()), "queue hold release start checkpoint finish");
        Ok(())
    }

    fn an_arrays_hold_is_one_event_and_an_elements_is_its_own() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let mut sendoff = Command::new(harness::program());
        sendoff.env("SENDOFF_FOLDER", bed.folder()).env("SENDOFF_EXECUTOR", "slurm");
        sendoff.args(["submit", "--kafka-brokers", &broker.address, "--kafka-topics", "jobs"]);
        let id = submitter::output(sendoff.args(["--begin", "now+1hour", "--array", "0-2", "--", "true"]));
        let array = bed.attach_array::<Value>(id)?;
        let records = Records::of(&array.get(0).unwrap());
        let element = json!({ "array_job_id": records.event("hold", 0)["jobid"], "array_task_id": 1, "jobid": 987_654 });
        broker.publish(&[
            records.event("hold", 1),
            records.event("release", 2),
            with(records.event("hold", 3), &element),
            with(records.event("release", 4), &element),
        ]);
        let _waiter = Waiter::start(&bed, "waiter", array.get(0).unwrap().id());
        let whole = array.id();
        let one = array.get(1).unwrap().id();
        until("the holds appear", || {
            let events = array.events().unwrap();
            Vec::from_iter(events.iter().map(|event| event.job)) == [whole, whole, whole, one, one]
        });
        assert_eq!(words(array.events()), "queue hold release hold release");
        Ok(())
    }

    fn false_and_lost_records_change_no_result() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let job = submit(&bed.with(broker.options()));
        until("it runs", || bed.path(&format!("running.{}", job.id())).exists());
        let (mut waiter, _) = resting_waiter(&bed, &job);
        let (records, calls) = (Records::of(&job), waiter.calls());
        broker.publish(&[records.old_finish("FAILED"), records.event("finish", 1), records.event("requeue", 2)]);
        waiter.await_calls(calls + 1);
        assert_eq!(job.state()?, State::Running);
        // Of its real end, no record comes.
        fs::write(bed.path("gate"), "")?;
        assert!(waiter.end().ends_with("12\n"), "{}", waiter.said());
        assert_eq!(words(job.events()), "queue start checkpoint finish");
        Ok(())
    }

    fn polling_slows_and_a_record_of_the_old_layout_ends_the_wait() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let job = submit(&bed.with(broker.options()).with(later()));
        let (mut waiter, began) = resting_waiter(&bed, &job);
        scancel(&job);
        broker.publish(&[Records::of(&job).old_finish("CANCELLED")]);
        assert!(waiter.end().contains("cancelled"), "{}", waiter.said());
        assert!(began.elapsed() < BEFORE_THE_BACKSTOP);
        Ok(())
    }

    fn polling_returns_when_the_broker_goes_down() {
        let bed = Bed::new("slurm");
        let mut broker = Broker::start(&bed);
        let job = submit(&bed.with(broker.options()).with(later()));
        let (mut waiter, began) = resting_waiter(&bed, &job);
        broker.stop();
        waiter.await_calls(waiter.calls() + 1);
        scancel(&job);
        let said = waiter.end();
        assert!(said.contains("cancelled") && began.elapsed() < BEFORE_THE_BACKSTOP, "{said}");
        assert_eq!(said.matches("polling Slurm until Kafka").count(), 1, "{said}");
        Ok(())
    }

    fn a_missing_topic_is_named_and_listened_to_once_it_is_there() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let job = submit(&bed.with(broker.options().kafka_topics(["jobs", "starts"])).with(later()));
        let waiter = Waiter::start(&bed, "waiter", job.id());
        until("it is named", || waiter.said().contains("it has no topic starts"));
        broker.kcat(&["-L", "-t", "starts"], b"");
        let records = Records::of(&job);
        broker.publish(&[records.event("hold", 1), records.event("release", 2)]);
        until("the hold appears", || words(job.events()) == "queue hold release");
        Ok(())
    }

    fn the_manuals_recipe_publishes_events_keyed_by_job() {
        let bed = Bed::new("slurm");
        let broker = Broker::start(&bed);
        let manual = include_str!("../../../docs/kafka.md");
        let recipe = manual.split("```sh\n").find(|block| block.starts_with("sendoff events")).unwrap();
        let path = format!("{}:{}", harness::program().parent().unwrap().display(), std::env::var("PATH")?);
        let job = submit(&bed);
        let mut shell = Command::new("bash");
        shell.args(["-c", recipe.split("```").next().unwrap()]).process_group(0).env("PATH", path);
        let shell = Owned(shell.env("BROKERS", &broker.address).env("SENDOFF_FOLDER", bed.folder()).spawn()?);
        let await_event = |last: &str| until_some("it is published", || {
            let all = broker.kcat(&["-C", "-q", "-e", "-t", "sendoff-events", "-f", "%k %s\n"], b"");
            all.contains(&format!("\"event\":\"{last}\"")).then_some(all)
        });
        broker.kcat(&["-L", "-t", "sendoff-events"], b"");
        await_event("checkpoint");
        fs::write(bed.path("gate"), "")?;
        let published = await_event("finish");
        signal::killpg(Pid::from_raw(shell.0.id() as i32), signal::SIGKILL)?;

        let events = published.lines().map(|line| {
            let (key, event) = line.split_once(' ').unwrap();
            assert_eq!(key, job.id().to_string());
            serde_json::from_str(event).unwrap()
        });
        assert_eq!(words(Ok(events.collect())), "queue start checkpoint finish");
        Ok(())
    }
}

#[test]
#[ignore = "needs a Slurm that publishes: run integration/run --kafka --slurm sid"]
fn a_real_controllers_records_reach_a_waiter() -> anyhow::Result<()> {
    let bed = Bed::new("slurm");
    let broker = setting("KAFKA").expect("this Slurm publishes nothing; use --slurm sid");
    let listening =
        bed.with(Options::new().kafka_brokers([&broker]).kafka_topics(["jobs", "starts"]));

    // A job that never starts writes nothing in the folder, so only a record can end this wait in time.
    let job = submit(&listening.with(later()));
    let (mut waiter, began) = resting_waiter(&bed, &job);
    scancel(&job);
    assert!(waiter.end().contains("cancelled"), "{}", waiter.said());
    assert!(began.elapsed() < BEFORE_THE_BACKSTOP && !waiter.said().contains("Kafka"));

    // A requeue publishes a finish, which is not the job's.
    let job = submit(&listening);
    let (mut waiter, id) =
        (Waiter::start(&bed, "requeued", job.id()), job.scheduler_id()?.unwrap());
    until("it runs", || bed.path(&format!("running.{}", job.id())).exists());
    slurm(&["scontrol", "requeue", &id]);
    until("its finish is published", || {
        let all = harness::kcat(&broker, &["-C", "-q", "-e", "-t", "jobs"], b"");
        let mut records = all.lines().flat_map(serde_json::from_str::<Value>);
        records.any(|record| record["jobid"].as_u64() == id.parse().ok())
    });
    fs::write(bed.path("gate"), "")?;
    assert!(waiter.end().ends_with("12\n"), "{}", waiter.said());
    Ok(())
}
