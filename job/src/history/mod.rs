//! A job's events, derived from its records. Each record is written once, so no event is doubled.

mod job_events;
mod unit_events;
