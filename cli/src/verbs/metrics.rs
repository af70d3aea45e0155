//! `sendoff metrics`.

use sendoff::{Handle, Value};
use serde_json::Map;

use crate::{Exit, Result, Session, listing, output};

/// Lines are written in batches of this many.
const BATCH: usize = 1000;

#[derive(clap::Args)]
pub struct MetricsArgs {
    /// An id or its start, a name, a key or a scheduler's id
    id: String,
}

impl MetricsArgs {
    pub fn run(self, session: &Session) -> Result {
        for item in listing::items(&session.find(&self.id)?) {
            let Handle::Job(job) = item else { continue };
            let own =
                [("id", Value::from(job.id().to_string())), ("index", job.id().index().into())];
            for records in job.metrics()?.chunks(BATCH) {
                let mut lines = String::new();
                for record in records {
                    let mut line: Map<String, Value> = serde_json::to_value(record)
                        .and_then(serde_json::from_value)
                        .unwrap_or_default();
                    for (name, value) in &own {
                        if let Some(reported) = line.insert((*name).into(), value.clone()) {
                            line.insert(format!("metric.{name}"), reported);
                        }
                    }
                    lines += &(output::to_json(&line)? + "\n");
                }
                output::bytes(lines.as_bytes())?;
            }
        }
        Ok(Exit::SUCCESS)
    }
}
