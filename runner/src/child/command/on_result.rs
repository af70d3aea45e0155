//! Giving a command the result of its parent, in a map over results.

use std::{ffi::OsStr, io::Write};

use sendoff_job::{CommandLine, StoredJob, template::Template, value, variables};
use sendoff_store::{IoContext, Result, err, files};
use serde_json::Value;

use crate::Context;

/// `name` is `result`, `input`, or a path of fields that starts in one of those.
fn look_up<'a>(name: &str, both: &'a Value) -> Option<&'a Value> {
    let below = |start: &'a Value, path: &str| {
        let field = |value: &'a Value, name: &str| {
            value.get(name).or_else(|| value.get(name.parse::<usize>().ok()?))
        };
        start.get(path).or_else(|| path.split('.').try_fold(start, field))
    };
    below(both, name)
        .or_else(|| below(&both["result"], name))
        .or_else(|| below(&both["input"], name))
}

/// The command with its placeholders filled, and with the variables that name its parent's files.
pub(crate) fn on_result(
    line: &CommandLine,
    context: &Context,
    parents: &StoredJob,
    encoded: &[u8],
) -> Result<CommandLine> {
    let (item, id) = (context.index, parents.item_id(context.index));
    let mut result: Value =
        value::decode(&parents.spec.result, encoded, &value::ValueName("result", id))?;
    if parents.spec.shape.is_command() {
        result = result.get_mut("value").map(Value::take).unwrap_or_default();
    }
    let (origin, theirs) = parents.origin(item)?;
    let (unit, generation) = origin.latest_checkpoints(theirs)?;
    let path = context.unit().parent_result(context.attempt, context.rank());
    files::remove(&path)?;
    files::append(&path)?.write_all(result.to_string().as_bytes()).doing("write", &path)?;

    let (template, names) = Template::with_any_columns(&Vec::from_iter(line.argv()));
    let mut both = Value::from_iter([("result", result)]);
    if names.iter().any(|name| look_up(name, &both).is_none()) {
        both["input"] = parents.inputs(item..item + 1)?.pop().transpose()?.unwrap_or_default();
    }
    let text_of = |name: &String| {
        let value = look_up(name, &both).ok_or_else(|| {
            err!("the command has {{{name}}}, which is in neither the result nor the input of {id}; to pass the braces on, write {{{{{name}}}}}")
        })?;
        Ok(value.as_str().map_or_else(|| value.to_string(), String::from))
    };
    let texts: Vec<String> = names.iter().map(text_of).collect::<Result<_>>()?;
    let mut line = line.with_argv(&template.fill(parents.number_of(item), |column| &texts[column]));
    line.set(OsStr::new(variables::INPUT), path.as_os_str());
    line.set(OsStr::new(variables::INPUT_DIR), unit.work_dir(generation).as_os_str());
    files::refresh_tree(&unit.work_dir(generation));
    line.validate().map(|()| line)
}
