//! Submitting a Python function, with its inputs as they come.

use std::io::{self, Read};

use sendoff::{Handle, Options, Value, task};
use serde::{Deserialize, Serialize, Serializer, ser};

use super::{
    frames::{Frame, tag},
    interpreter::{Function, Launch},
    value::{Exception, Object},
};
use crate::{Session, flags::OptionFlags};

#[derive(Deserialize)]
pub struct Submission {
    session: Session,
    options: Vec<OptionFlags>,
    key: Option<String>,
    cache: Option<String>,
    /// The function's name, for a job that is given none.
    name: String,
    launch: Launch,
    inputs: Inputs,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Inputs {
    None,
    Following,
    ResultsOf(String),
}

/// An input that cannot be read fails to encode, and so leaves no job behind.
struct Input(io::Result<Object>);

impl Serialize for Input {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        self.0.as_ref().map_err(ser::Error::custom)?.serialize(to)
    }
}

impl<'de> Deserialize<'de> for Input {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        Object::deserialize(from).map(|object| Self(Ok(object)))
    }
}

impl Submission {
    pub fn submit(self, mut from: impl Read) -> anyhow::Result<Handle> {
        let Self { session, options, key, cache, name, mut launch, inputs } = self;
        let executor = session.executor()?;
        let options = Options::new()
            .name(name)
            .merge(executor.options())
            .merge(OptionFlags::resolve_all(&options, &executor)?);
        let chosen = serde_json::to_value(&options)?;
        launch.is_kept = !matches!(inputs, Inputs::None) && !chosen["workers"].is_null();
        launch.setup.insert("snapshot".into(), chosen["snapshot"].clone());
        let executor =
            key.iter().fold(executor.with(options), |executor, key| executor.with_key(key));
        let executor = cache.iter().fold(executor, |executor, name| executor.with_cache(name));
        let function = Function { object: Object::of(Frame::read(&mut from)?)?, launch };
        let each = |function: Function| {
            task!([function], |ctx, input: Input| function.call(ctx, input.0?))
                .fails_with::<Exception>()
        };
        Ok(match inputs {
            Inputs::None => {
                let once = task!([function], |ctx| function.call(ctx, Object::Plain(Value::Null)));
                (&executor.submit(once.fails_with::<Exception>())?).into()
            }
            Inputs::Following => {
                let inputs = std::iter::from_fn(|| match Frame::read(&mut from) {
                    Ok(frame) if frame.tag == tag::END => None,
                    frame => Some(Input(frame.and_then(Object::of))),
                });
                (&executor.map(inputs, each(function))?).into()
            }
            Inputs::ResultsOf(id) => {
                (&executor.map_results(&executor.attach_array(id)?, each(function))?).into()
            }
        })
    }
}
