//! `sendoff logs`.

use sendoff::Stream;

use crate::{Exit, Result, Session, log_printer::LogPrinter, show};

#[derive(clap::Args)]
pub struct LogsArgs {
    /// An id or its start, a name, a key or a scheduler's id
    id: String,
    /// Go on, across requeues, until the job has finished
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last N lines of each log
    #[arg(short = 'n', long, value_name = "N")]
    tail: Option<u64>,
    /// Only this item of an array, which ID_N names too
    #[arg(long, value_name = "N")]
    item: Option<u64>,
    /// Only this rank
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Only stdout or stderr, printed to standard output [default: each to the stream of its name]
    #[arg(long, value_parser = show::by_name::<Stream>)]
    stream: Option<Stream>,
}

impl LogsArgs {
    pub fn run(self, session: &Session) -> Result {
        let mut job = session.find(&self.id)?;
        if let Some(index) = self.item {
            job = session.find(&job.id().item(index).to_string())?;
        }
        let ranks = match (self.rank, job.info()?.ranks) {
            (None, all) => (0..all).collect(),
            (Some(rank), all) if rank < all => vec![rank],
            (Some(_), all) => return Err(show::no_such_rank(job.id(), all as usize)),
        };
        LogPrinter { ranks, stream: self.stream, json: session.json, tail: self.tail }
            .print(&job, self.follow)?;
        Ok(Exit::SUCCESS)
    }
}
