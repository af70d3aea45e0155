//! `sendoff completions`.

use clap::CommandFactory;
use serde_json::json;

use crate::{
    exit::{Exit, Result},
    output,
    session::Session,
};

#[derive(clap::Args)]
pub struct Completions {
    /// The shell; for bash, put `source <(sendoff completions bash)` in ~/.bashrc
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, session: &Session) -> Result {
        // Not straight to standard output: the generator panics if a write fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut crate::Cli::command(), "sendoff", &mut script);
        match session.json {
            true => output::json(&json!({ "script": String::from_utf8_lossy(&script) }))?,
            false => output::bytes(&script)?,
        }
        Ok(Exit::SUCCESS)
    }
}
