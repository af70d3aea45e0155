//! The numbers of `--array`, in sbatch's notation.

use std::{ops::RangeInclusive, str::FromStr};

/// More items than this are taken for a typing mistake, and would fill the disk before anything ran.
const MAX_ITEMS: u128 = 10_000_000;

#[derive(Clone, Debug)]
pub struct Indices {
    /// Each range comes with its step.
    ranges: Vec<(RangeInclusive<u64>, usize)>,
    pub len: usize,
    pub max_running: Option<u32>,
}

impl Indices {
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.ranges.iter().flat_map(|(range, step)| range.clone().step_by(*step))
    }
}

fn number<T: FromStr>(text: &str) -> Result<T, String> {
    let forms = "write it like 0-99, 1,5,9 or 0-90:10, with %4 at the end to run 4 at a time";
    text.trim().parse().map_err(|_| format!("{text:?} is not a whole number; {forms}"))
}

impl FromStr for Indices {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (list, most) = text.split_once('%').map_or((text, None), |(list, n)| (list, Some(n)));
        let (mut ranges, mut len) = (Vec::new(), 0);
        for part in list.split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step): (u64, u64, usize) =
                (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(format!("{part} must count upwards, in steps of 1 or more"));
            }
            len += u128::from(last - first) / step as u128 + 1;
            ranges.push((first..=last, step));
        }
        if len > MAX_ITEMS {
            let cure = "split the sweep";
            return Err(format!("that is {len} items, and the most is {MAX_ITEMS}; {cure}"));
        }
        let indices =
            Self { ranges, len: len as usize, max_running: most.map(number).transpose()? };
        if indices.ranges.windows(2).any(|pair| pair[0].0.end() >= pair[1].0.start()) {
            let mut sorted: Vec<u64> = indices.iter().collect();
            sorted.sort_unstable();
            if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
                return Err(format!("{} is in it twice; give each number once", pair[0]));
            }
        }
        Ok(indices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sbatchs_forms_are_read() {
        for (text, numbers, most) in [
            ("0-3", &[0, 1, 2, 3][..], None),
            ("7", &[7], None),
            ("9, 1-2%2", &[9, 1, 2], Some(2)),
            ("0-10:4,1", &[0, 4, 8, 1], None),
        ] {
            let indices: Indices = text.parse().unwrap();
            assert_eq!(indices.iter().collect::<Vec<_>>(), numbers);
            assert_eq!((indices.len, indices.max_running), (numbers.len(), most));
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "3-1", "-1", "1-", "0-9:0", "1,1", "0..9", "1%", "0-18446744073709551615"]
        {
            assert!(text.parse::<Indices>().is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_the_numbers() {
        // Ranges that overlap are sorted as numbers.
        sendoff_testing::fuzz(&["0-99", "9, 1-2%2", "0-10:4,1"], 24 * MAX_ITEMS as u64, |text| {
            let Ok(indices) = text.parse::<Indices>() else { return };
            let distinct: std::collections::HashSet<u64> = indices.iter().take(1000).collect();
            assert_eq!(distinct.len(), indices.len.min(1000));
        });
    }
}
