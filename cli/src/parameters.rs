//! Naming an array's items by the parameters that tell them apart.

use std::collections::{HashMap, HashSet};

use sendoff::{Executor, Handle, JobId, Value};

use crate::{output::one_line, show};

/// At most this many inputs, and about this many bytes of them, are compared.
const ITEMS_COMPARED: usize = 100_000;
const BYTES_COMPARED: usize = 16 << 20;
/// Of a longer array all parameters are shown, and this many inputs decide which come first.
const ITEMS_SAMPLED: usize = 4096;
/// An item goes without a label if more than this must be read to reach its input.
const BYTES_SKIPPED: usize = 256 << 20;
/// An input's parameters after these are left out.
const MAX_PARAMETERS: usize = 1000;
const VALUE_LETTERS: usize = 40;
const LABEL_BYTES: usize = 200;
/// Each array that is remembered holds a page of its inputs.
const ARRAYS_KEPT: usize = 8;

type Inputs = Box<dyn Iterator<Item = Value>>;

/// A field of an object, an element of a list, or a word of a command with the flag before it.
#[derive(PartialEq, Eq, Hash)]
struct Parameter {
    /// What is shown before the value, such as `lr=` or `--lr `.
    prefix: String,
    /// How many earlier parameters have that prefix.
    place: usize,
    value: String,
}

/// The labels of one array's items, which are quickest to get in order.
pub struct Parameters {
    open: Box<dyn Fn() -> Inputs>,
    /// What all the compared inputs have in common.
    shared: HashSet<Parameter>,
    is_all_compared: bool,
    /// The inputs from the item `next` on.
    rest: Inputs,
    next: u64,
}

impl Parameters {
    /// `None` unless the job is an array.
    pub fn of(job: &Handle) -> Option<Self> {
        let Handle::Array(array) = job.clone() else { return None };
        let len = array.len();
        Some(Self::new(len, Box::new(move || Box::new(array.inputs().map_while(Result::ok)))))
    }

    fn new(len: usize, open: Box<dyn Fn() -> Inputs>) -> Self {
        let mut inputs = open().take(if len <= ITEMS_COMPARED { len } else { ITEMS_SAMPLED });
        let mut shared = HashSet::from_iter(inputs.next().iter().flat_map(split));
        let (mut compared, mut bytes) = (1, 0);
        while !shared.is_empty()
            && bytes < BYTES_COMPARED
            && let Some(input) = inputs.next()
        {
            shared = split(&input).into_iter().filter(|it| shared.contains(it)).collect();
            (compared, bytes) = (compared + 1, bytes + size(&input));
        }
        // A lone item has nothing to differ from, so all of its input is shown.
        Self { shared, is_all_compared: compared == len && len > 1, rest: open(), next: 0, open }
    }

    /// Such as `lr=0.1 model=a`. It is `None` if the input cannot be read, or has nothing of its own.
    pub fn label(&mut self, item: u64) -> Option<String> {
        let input = self.input(item)?;
        if input.is_string() || input.is_number() || input.is_boolean() {
            return Some(one_line(&shortened(&text(&input)))).filter(|text| !text.is_empty());
        }
        let (mut shown, shared): (Vec<_>, Vec<_>) =
            split(&input).into_iter().partition(|it| !self.shared.contains(it));
        // Any of the others may differ among the items that were not compared.
        shown.extend(shared.into_iter().filter(|_| !self.is_all_compared));
        let mut label = String::new();
        for Parameter { prefix, value, .. } in shown {
            if label.len() < LABEL_BYTES {
                let value = show::command([shortened(&value)]);
                label += &format!(" {}{value}", one_line(&shortened(&prefix)));
            }
        }
        label.strip_prefix(' ').map(String::from)
    }

    fn input(&mut self, item: u64) -> Option<Value> {
        if item < self.next {
            (self.rest, self.next) = ((self.open)(), 0);
        }
        let mut bytes = 0;
        while bytes < BYTES_SKIPPED {
            let input = self.rest.next();
            self.next += 1;
            let Some(input) = input else {
                self.rest = Box::new(std::iter::empty());
                break;
            };
            if self.next > item {
                return Some(input);
            }
            bytes += size(&input);
        }
        None
    }
}

/// The labels of items of any arrays.
pub struct ItemLabels {
    executor: Executor,
    arrays: HashMap<JobId, Option<Parameters>>,
}

impl ItemLabels {
    pub fn new(executor: Executor) -> Self {
        Self { executor, arrays: HashMap::new() }
    }

    /// The [label](Parameters::label) of a job that is an item.
    pub fn get(&mut self, id: JobId) -> Option<String> {
        let (item, array) = (id.index()?, id.whole());
        if self.arrays.len() >= ARRAYS_KEPT && !self.arrays.contains_key(&array) {
            self.arrays.clear();
        }
        let read = || Parameters::of(&self.executor.find(&array.to_string()).ok()?);
        self.arrays.entry(array).or_insert_with(read).as_mut()?.label(item)
    }
}

fn split(input: &Value) -> Vec<Parameter> {
    let mut pairs = Vec::new();
    match input {
        Value::Object(_) => add_fields(&mut pairs, "", input),
        Value::Array(words) if words.iter().all(Value::is_string) => {
            let mut words = words.iter().filter_map(Value::as_str).take(MAX_PARAMETERS).peekable();
            while let Some(word) = words.next() {
                let takes_a_value = is_flag(word) && !word.contains('=');
                pairs.push(match words.next_if(|next| takes_a_value && !is_flag(next)) {
                    Some(value) => (format!("{word} "), value.into()),
                    // A flag that only some items have must not shift the places of the other words.
                    None if is_flag(word) => match word.split_once('=') {
                        Some((flag, value)) => (format!("{flag}="), value.into()),
                        None => ("-".into(), word[1..].into()),
                    },
                    None => (String::new(), word.into()),
                });
            }
        }
        Value::Array(all) => all.iter().for_each(|element| add_fields(&mut pairs, "", element)),
        _ => {}
    }
    let mut places = HashMap::<String, usize>::new();
    let number = |(prefix, value): (String, String)| {
        // The order of flags without values means nothing.
        let place = match prefix.as_str() {
            "-" => 0,
            _ => *places.entry(prefix.clone()).and_modify(|place| *place += 1).or_default(),
        };
        Parameter { prefix, place, value }
    };
    pairs.into_iter().map(number).collect()
}

fn add_fields(pairs: &mut Vec<(String, String)>, path: &str, value: &Value) {
    match value {
        _ if pairs.len() >= MAX_PARAMETERS => {}
        Value::Object(fields) => {
            let dot = if path.is_empty() { "" } else { "." };
            for (name, field) in fields {
                add_fields(pairs, &format!("{path}{dot}{name}"), field);
            }
        }
        _ if path.is_empty() => pairs.push((String::new(), text(value))),
        _ => pairs.push((format!("{path}="), text(value))),
    }
}

fn is_flag(word: &str) -> bool {
    word.starts_with('-') && word.trim_start_matches('-').starts_with(char::is_alphabetic)
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Roughly the bytes that a value takes.
fn size(value: &Value) -> usize {
    8 + match value {
        Value::String(text) => text.len(),
        Value::Array(all) => all.iter().map(size).sum(),
        Value::Object(fields) => fields.iter().map(|(name, it)| name.len() + size(it)).sum(),
        _ => 0,
    }
}

/// Cuts a long value in the middle, since paths tend to differ at their ends.
fn shortened(value: &str) -> String {
    let letters = value.chars().count();
    if letters <= VALUE_LETTERS {
        return value.into();
    }
    let (start, end) = (VALUE_LETTERS / 4, VALUE_LETTERS - VALUE_LETTERS / 4 - 1);
    value.chars().take(start).chain(['…']).chain(value.chars().skip(letters - end)).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn generated(len: usize, input: impl Fn(usize) -> Value + Clone + 'static) -> Parameters {
        Parameters::new(len, Box::new(move || Box::new((0..len).map(input.clone()))))
    }

    fn labels(inputs: Value) -> Vec<String> {
        let len = inputs.as_array().unwrap().len();
        let mut parameters = generated(len, move |item| inputs[item].clone());
        (0..len as u64).map(|item| parameters.label(item).unwrap_or_default()).collect()
    }

    #[test]
    fn only_the_fields_that_differ_are_shown() {
        let inputs = json!([
            {"lr": 0.1, "model": "a", "seed": 1, "net": {"depth": 2, "width": 8}},
            {"lr": 0.2, "model": "b c", "seed": 1, "net": {"depth": 3, "width": 8}, "x": null},
        ]);
        let expected = ["lr=0.1 model=a net.depth=2", "lr=0.2 model='b c' net.depth=3 x=null"];
        assert_eq!(labels(inputs), expected);
    }

    #[test]
    fn a_word_that_differs_keeps_its_flag() {
        let inputs = json!([
            ["train", "a.csv", "--fast", "--lr", "0.1", "--shift", "-1", "--seed=1", "-n", "2"],
            [
                "train", "b.csv", "--amp", "--fast", "--lr", "0.2", "--shift", "-2", "--seed=2",
                "-n", "2"
            ],
        ]);
        let expected =
            ["a.csv --lr 0.1 --shift -1 --seed=1", "b.csv --amp --lr 0.2 --shift -2 --seed=2"];
        assert_eq!(labels(inputs), expected);
        assert_eq!(labels(json!([["cp", "a", "b"], ["cp", "b", "a"]])), ["a b", "b a"]);
    }

    #[test]
    fn scalars_and_tuples_are_shown_as_they_are() {
        assert_eq!(labels(json!([7, "a b", null])), ["7", "a b", ""]);
        assert_eq!(labels(json!([7, 7])), ["7", "7"]);
        assert_eq!(labels(json!([[0.1, "a", 1], [0.2, "b", 1]])), ["0.1 a", "0.2 b"]);
        assert_eq!(labels(json!([{"lr": 1}])), ["lr=1"]);
    }

    #[test]
    fn a_label_is_short_and_stays_text() {
        let path = |name| format!("/scratch/{}/{name}", "é".repeat(100));
        let shown = labels(json!([{"\x1b": path("a\n")}, {"\x1b": path("b")}]));
        assert_eq!(shown[0], format!(r"\u{{1b}}='/scratch/é…{}/a\n'", "é".repeat(26)));
        let mut wide = generated(2, |item| vec![item; 100_000].into());
        assert_eq!(wide.label(1).unwrap().len(), LABEL_BYTES - 1);
    }

    #[test]
    fn a_parameter_that_differs_late_is_shown_however_late() {
        let input = |len| move |item| json!({"fixed": 0, "late": item == len - 1, "n": item});
        let mut compared = generated(5000, input(5000));
        assert_eq!(compared.label(4999).unwrap(), "late=true n=4999");
        assert_eq!(compared.label(3).unwrap(), "late=false n=3");
        assert_eq!(compared.label(5000), None);
        let mut endless = generated(usize::MAX, input(usize::MAX));
        assert_eq!(endless.label(3).unwrap(), "n=3 fixed=0 late=false");
    }
}
