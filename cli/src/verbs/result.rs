//! `sendoff result`.

use sendoff::{__private::error_as_json, Array, Failure, Handle, Job, JobId, State, Value};
use serde::Serialize;
use serde_json::Map;

use crate::{
    CliError, Exit, Result, Session, output, show, timeout::Timeout, waiting::WaitWithBars,
};

/// Lines are written in batches of about this size.
const BATCH_BYTES: usize = 1 << 16;

#[derive(clap::Args)]
pub struct ResultArgs {
    /// An id or its start, a name, a key or a scheduler's id
    id: String,
    /// Make each field of an item's input and result a column of its own, such as input.lr
    #[arg(long)]
    flat: bool,
    /// The value of this rank
    #[arg(long, value_name = "N", default_value_t = 0)]
    rank: usize,
    #[command(flatten)]
    timeout: Timeout,
}

#[derive(Serialize)]
struct ItemLine {
    id: JobId,
    index: usize,
    state: State,
    /// `input` and `result`, or their fields.
    #[serde(flatten)]
    values: Map<String, Value>,
    failure: Option<Failure>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Value>,
}

impl ResultArgs {
    pub fn run(self, session: &Session) -> Result {
        let (deadline, job) = (self.timeout.start(session)?, session.find(&self.id)?);
        let ended = WaitWithBars::new(std::slice::from_ref(&job))?.next(deadline.left());
        let is_over = ended.map(|(_, state)| state).transpose()?.is_some();
        let info = job.info()?;
        let is_command = info.command.is_some();
        let still = format!("job {} is still {}", info.id, info.state);
        match &job {
            Handle::Array(array) => self.print_items(array, is_command, is_over),
            Handle::Job(job) if is_over => {
                output::json(&own_value(self.of_rank(job)??, is_command)).map(|()| Exit::SUCCESS)
            }
            _ => Err(CliError::new(Exit::TIMEOUT, format!("the timeout has passed, and {still}"))),
        }
    }

    fn of_rank(&self, job: &Job<Value>) -> Result<sendoff::Result<Value>> {
        let all =
            if self.rank == 0 { job.result().map(|first| vec![first]) } else { job.results() };
        match all {
            Ok(all) if self.rank >= all.len() => Err(show::no_such_rank(job.id(), all.len())),
            all => Ok(all.map(|mut all| all.swap_remove(self.rank))),
        }
    }

    fn print_items(&self, array: &Array<Value>, is_command: bool, is_over: bool) -> Result {
        let mut in_order = (is_over && self.rank == 0).then(|| array.results());
        let (mut lines, mut exit, mut missing) = (String::new(), Exit::SUCCESS, 0);
        for (index, input) in array.inputs().enumerate() {
            let Some(job) = array.get(index) else { break };
            let (state, result, error) = match in_order.as_mut().and_then(Iterator::next) {
                Some(outcome) => split_outcome(outcome)?,
                None => match job.state()? {
                    state if state.is_finished() => split_outcome(self.of_rank(&job)?)?,
                    state => (state, Value::Null, None),
                },
            };
            exit = exit.max(Exit::of_state(state));
            missing += usize::from(!matches!(state, State::Completed | State::Pruned));
            let values =
                self.columns([("input", input?), ("result", own_value(result, is_command))]);
            let (failure, error) = (
                error.as_ref().and_then(|it| it.failure().cloned()),
                error.as_ref().and_then(error_as_json),
            );
            lines +=
                &output::to_json(&ItemLine { id: job.id(), index, state, values, failure, error })?;
            lines.push('\n');
            if lines.len() > BATCH_BYTES {
                output::bytes(std::mem::take(&mut lines).as_bytes())?;
            }
        }
        output::bytes(lines.as_bytes())?;
        if missing > 0 {
            let all = show::counted(array.len(), "item");
            output::complain(&format!(
                "no result for {missing} of {all}; see their state and failure"
            ));
        }
        Ok(exit)
    }

    fn columns(&self, values: [(&str, Value); 2]) -> Map<String, Value> {
        let mut columns = Map::new();
        for (name, value) in values {
            match self.flat {
                true => spread(name.into(), value, &mut columns),
                false => drop(columns.insert(name.into(), value)),
            }
        }
        columns
    }
}

fn split_outcome(
    outcome: sendoff::Result<Value>,
) -> Result<(State, Value, Option<sendoff::Error>)> {
    let error = match outcome {
        Ok(value) => return Ok((State::Completed, value, None)),
        Err(error) => error,
    };
    let state = match error.failure() {
        None => return Err(error.into()),
        Some(Failure::Cancelled) => State::Cancelled,
        Some(Failure::Pruned) => State::Pruned,
        Some(_) => State::Failed,
    };
    Ok((state, Value::Null, Some(error)))
}

/// A command's result is the JSON that it wrote, which the SDK wraps in an `Output`.
fn own_value(mut result: Value, is_command: bool) -> Value {
    match is_command {
        true => result.get_mut("value").map(Value::take).unwrap_or_default(),
        false => result,
    }
}

/// A null is left out, or one failed item would add an empty column named `result`.
fn spread(name: String, value: Value, columns: &mut Map<String, Value>) {
    match value {
        Value::Object(fields) => {
            fields.into_iter().for_each(|(key, it)| spread(format!("{name}.{key}"), it, columns));
        }
        Value::Null if !name.contains('.') => {}
        value => drop(columns.insert(name, value)),
    }
}
