//! Slurm's job records, from a site's Kafka brokers. They say when to ask Slurm about a job, and
//! never decide its state.

mod consumer;
mod inbox;
mod record;

pub(super) use consumer::subscribe;
