//! Starts kcat's mock broker.

use std::fs::{self, File};

use anyhow::Result;
use nix::{sys::stat::Mode, unistd::mkfifo};

use crate::{config::KAFKA_TOPICS, folder::Folder, wait};

/// Returns the broker's address.
pub fn start(folder: &Folder) -> Result<String> {
    // The mock lives for as long as its producer waits for input, and this pipe never ends.
    let pipe = folder.join("run/kafka.in");
    mkfifo(&pipe, Mode::S_IRUSR | Mode::S_IWUSR)?;
    let input = File::options().read(true).write(true).open(pipe)?;
    let mock = "test.mock.num.brokers=1";
    let producer = ["kcat", "-P", "-b", "127.0.0.1:1", "-X", mock, "-t", KAFKA_TOPICS[0]];
    folder.spawn_daemon("kafka", &producer, Some(input))?;

    let mut broker = String::new();
    wait::for_startup(folder.see_logs("kcat's broker did not start"), || {
        let log = fs::read_to_string(folder.join("log/kafka.log")).unwrap_or_default();
        broker = address_in(&log).unwrap_or_default().to_owned();
        !broker.is_empty()
    })?;
    // Asking about a topic makes it.
    for topic in KAFKA_TOPICS {
        folder.output(&["kcat", "-L", "-b", &broker, "-m", "30", "-t", topic])?;
    }
    Ok(broker)
}

fn address_in(log: &str) -> Option<&str> {
    Some(log.split_once("replaced with ")?.1.split_once('\n')?.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_address_is_taken_only_from_a_whole_line() {
        let line = "Mock cluster enabled: original bootstrap.servers ignored and replaced with 127.0.0.1:4321";
        assert_eq!(address_in(line), None);
        assert_eq!(address_in(&format!("{line}\n")), Some("127.0.0.1:4321"));
    }
}
