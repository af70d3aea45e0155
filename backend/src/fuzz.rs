//! Fuzzing what a user writes in options: whatever is accepted means the same when it is read again.

use std::{fmt::Display, path::Path, str::FromStr};

use jiff::tz::TimeZone;
use sendoff_testing::fuzz;

use crate::{
    Backend, License, Memory, Settings, Signal, Slurm, Span, flux::Flux, script::tests::launch,
    start_time,
};

fn fuzz_as<T: FromStr + Display>(samples: &[&str]) {
    fuzz(samples, 0, |text| {
        let Ok(printed) = text.parse::<T>().map(|value| value.to_string()) else { return };
        assert_eq!(printed.parse::<T>().ok().map(|again| again.to_string()), Some(printed));
    });
}

#[test]
fn times() {
    fuzz_as::<Span>(&["90", "1-12:30:15", "36:00:05", "1d12h5s", " 2 Hours 30 min ", "0.25µs"]);
}

#[test]
fn amounts_of_memory() {
    fuzz_as::<Memory>(&["7G", "512", "1.5GB", "2 gib", "1025B"]);
}

#[test]
fn signals() {
    fuzz_as::<Signal>(&["TERM", "sigusr1", "15"]);
}

#[test]
fn licences() {
    fuzz_as::<License>(&["ansys@db", "a:2|b:3", "power:full_node", "a:1[x=1,y=p|q:r]|b"]);
}

#[test]
fn start_times() {
    fuzz(&["now+90", "now+2hours", "2030-01-31T18:00", "1970-01-01T02:00:30Z"], 0, |text| {
        let time = start_time::parse(text, 5000, || TimeZone::UTC);
        assert!(!text.starts_with("now") || time.is_none_or(|time| time >= 5000));
    });
}

#[test]
fn whole_settings_with_components() {
    let samples = [
        r#"{"name":"a","timeout":"2h","cpus":2,"components":[{"nodes":2,"tasks_per_node":3},{"gpus":1}]}"#,
        r#"{"nodes":2,"tasks_per_node":2,"gpus":8,"begin":"now+90","warning_lead":"5s","timeout":1}"#,
        r#"{"memory":"7G","licenses":["a:1"],"sbatch":{"nice":"5"},"env":{"A":"1"},"max_running":2}"#,
        r#"{"gres":"gpu:2","memory_per_gpu":512,"kafka_brokers":["k:9092"],"kafka_topics":["t"]}"#,
    ];
    // Each of up to 128 components has whole settings.
    fuzz(&samples, 16 << 20, |text| {
        let Ok(settings) = serde_json::from_str::<Settings>(text) else { return };
        if crate::validate(&settings).is_err() {
            return;
        }
        let components = settings.each_component().len();
        assert!((settings.component_of(settings.ranks() - 1).0 as usize) < components);
        let launch = launch(Path::new("/j"), settings);
        if let Ok(script) = Slurm::default().render(&launch) {
            assert_eq!(
                script.lines().filter(|line| *line == "#SBATCH hetjob").count() + 1,
                components
            );
        }
        let _ = Flux::default().render(&launch);
    });
}
