//! Every combination of some named values. The last name changes the fastest.

use std::str::FromStr;

use sendoff::Value;

/// As many as `--array` takes.
const MAX_POINTS: usize = 10_000_000;

#[derive(Clone)]
pub struct Axis {
    name: String,
    values: Vec<String>,
}

impl FromStr for Axis {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, values) = text.split_once('=').ok_or("write it as NAME=A,B")?;
        let mut reader = csv::ReaderBuilder::new();
        let reader =
            reader.has_headers(false).terminator(csv::Terminator::Any(0)).trim(csv::Trim::All);
        let record =
            reader.from_reader(values.as_bytes()).into_records().next().and_then(Result::ok);
        let values = Vec::from_iter(record.iter().flatten().map(String::from));
        match name.trim() {
            "" => Err("it has no name; write it as NAME=A,B"),
            _ if values.is_empty() || values.contains(&String::new()) => {
                Err("a value is empty; remove it, or use --each")
            }
            name => Ok(Self { name: name.into(), values }),
        }
    }
}

pub struct Grid {
    axes: Vec<Axis>,
    pub len: usize,
}

impl Grid {
    pub fn new(axes: &[Axis]) -> Result<Self, String> {
        let is_repeated =
            |(at, axis): &(usize, &Axis)| axes[..*at].iter().any(|it| it.name == axis.name);
        if let Some((_, Axis { name, .. })) = axes.iter().enumerate().find(is_repeated) {
            return Err(format!(
                "--grid has {name} twice; give all of its values at once, as in {name}=1,2"
            ));
        }
        match axes.iter().fold(1, |len: usize, axis| len.saturating_mul(axis.values.len())) {
            len @ ..=MAX_POINTS => Ok(Self { axes: axes.into(), len }),
            _ => Err("the grid has more than 10,000,000 points; split the sweep".into()),
        }
    }

    pub fn names(&self) -> Vec<String> {
        self.axes.iter().map(|axis| axis.name.clone()).collect()
    }

    pub fn text(&self, point: usize, axis: usize) -> &str {
        let later: usize = self.axes[axis + 1..].iter().map(|axis| axis.values.len()).product();
        let values = &self.axes[axis].values;
        &values[point / later % values.len()]
    }

    /// A value that is a number in JSON is one here too, so that the results can be sorted by it.
    pub fn input(&self, point: usize) -> Value {
        let value = |text: &str| {
            text.parse::<serde_json::Number>().map_or_else(|_| text.into(), Value::Number)
        };
        self.axes
            .iter()
            .enumerate()
            .map(|(at, axis)| (&axis.name, value(self.text(point, at))))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn values_stay_as_typed_and_the_last_name_changes_fastest() {
        let axes = ["lr=1e-3, 0.10", r#"layers="8,8",007,a=b"#].map(|text| text.parse().unwrap());
        let grid = Grid::new(&axes).unwrap();
        let points = Vec::from_iter(
            (0..grid.len).map(|at| [0, 1].map(|axis| grid.text(at, axis)).join(" ")),
        );
        assert_eq!(
            points,
            ["1e-3 8,8", "1e-3 007", "1e-3 a=b", "0.10 8,8", "0.10 007", "0.10 a=b"]
        );
        assert_eq!(grid.input(1), json!({ "lr": 0.001, "layers": "007" }));
        assert!(["lr", "=1", "lr=", "lr=1,,2"].iter().all(|text| text.parse::<Axis>().is_err()));
    }
}
