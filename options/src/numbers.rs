//! The numbers of an array's items, in the notation of sbatch's `--array`.

use std::{ops::RangeInclusive, str::FromStr};

/// More items than this are taken for a typing mistake, and would fill the disk before anything ran.
const MAX_ITEMS: u128 = 10_000_000;

#[derive(Clone, Debug)]
pub struct Numbers {
    /// Each range comes with its step.
    ranges: Vec<(RangeInclusive<u64>, usize)>,
    /// The item that each range begins with.
    firsts: Vec<u64>,
    pub len: usize,
    pub max_running: Option<u32>,
    pub lowest: u64,
    pub highest: u64,
    pub text: String,
}

impl Numbers {
    pub fn iter(&self) -> impl Iterator<Item = u64> {
        self.ranges.iter().flat_map(|(range, step)| range.clone().step_by(*step))
    }

    pub fn of_item(&self, item: u64) -> Option<u64> {
        let at = self.firsts.partition_point(|first| *first <= item).checked_sub(1)?;
        let (range, step) = &self.ranges[at];
        range.clone().step_by(*step).nth((item - self.firsts[at]).try_into().ok()?)
    }

    pub fn item_with(&self, number: u64) -> Option<u64> {
        self.ranges.iter().zip(&self.firsts).find_map(|((range, step), first)| {
            let (past, step) = (number.checked_sub(*range.start())?, *step as u64);
            (range.contains(&number) && past % step == 0).then(|| first + past / step)
        })
    }

    /// The distance between the numbers, or 1 if they have no one distance.
    pub fn step(&self) -> u64 {
        let between = (self.highest - self.lowest) / (self.len as u64 - 1).max(1);
        let is_even = self.ranges.iter().all(|(range, step)| {
            let is_single = range.end() - range.start() < *step as u64;
            (range.start() - self.lowest).checked_rem(between) == Some(0)
                && (is_single || (*step as u64).is_multiple_of(between))
        });
        if is_even && self.lowest + between * (self.len as u64 - 1) == self.highest {
            between
        } else {
            1
        }
    }
}

fn number<T: FromStr>(text: &str) -> Result<T, String> {
    let forms = "write it like 0-99, 1,5,9 or 0-90:10, with %4 at the end to run 4 at a time";
    text.trim().parse().map_err(|_| format!("{text:?} is not a whole number; {forms}"))
}

impl FromStr for Numbers {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (list, most) = text.split_once('%').map_or((text, None), |(list, n)| (list, Some(n)));
        let list = list.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(list);
        let (mut ranges, mut firsts, mut len) = (Vec::new(), Vec::new(), 0);
        let (mut lowest, mut highest) = (u64::MAX, 0);
        for part in list.split(',') {
            let (range, step) = part.split_once(':').unwrap_or((part, "1"));
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            let (first, last, step): (u64, u64, usize) =
                (number(first)?, number(last)?, number(step)?);
            if first > last || step == 0 {
                return Err(format!("{part} must count upwards, in steps of 1 or more"));
            }
            firsts.push(len as u64);
            len += u128::from(last - first) / step as u128 + 1;
            lowest = lowest.min(first);
            highest = highest.max(last - (last - first) % step as u64);
            ranges.push((first..=last, step));
        }
        if len > MAX_ITEMS {
            let cure = "split the sweep";
            return Err(format!("that is {len} items, and the most is {MAX_ITEMS}; {cure}"));
        }
        let (len, max_running) = (len as usize, most.map(number).transpose()?);
        let indices = Self { ranges, firsts, len, max_running, lowest, highest, text: text.into() };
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
            let indices: Numbers = text.parse().unwrap();
            for (item, number) in (0..).zip(numbers) {
                assert_eq!(indices.of_item(item), Some(*number));
                assert_eq!(indices.item_with(*number), Some(item));
            }
            assert_eq!((indices.of_item(numbers.len() as u64), indices.item_with(6)), (None, None));
            assert_eq!(indices.iter().collect::<Vec<_>>(), numbers);
            assert_eq!((indices.len, indices.max_running), (numbers.len(), most));
        }
    }

    #[test]
    fn the_bounds_and_the_step_are_those_of_the_numbers() {
        for (text, expected) in
            [("1-10:4", [1, 9, 4]), ("5,2", [2, 5, 3]), ("7", [7, 7, 1]), ("0,1,6", [0, 6, 1])]
        {
            let numbers: Numbers = text.parse().unwrap();
            assert_eq!([numbers.lowest, numbers.highest, numbers.step()], expected, "{text}");
        }
    }

    #[test]
    fn anything_else_is_refused() {
        for text in ["", "3-1", "-1", "1-", "0-9:0", "1,1", "0..9", "1%", "0-18446744073709551615"]
        {
            assert!(text.parse::<Numbers>().is_err(), "{text}");
        }
    }

    #[test]
    fn fuzz_the_numbers() {
        // Ranges that overlap are sorted as numbers.
        sendoff_testing::fuzz(&["0-99", "9, 1-2%2", "0-10:4,1"], 24 * MAX_ITEMS as u64, |text| {
            let Ok(indices) = text.parse::<Numbers>() else { return };
            assert!(indices.step() > 0);
            let distinct: std::collections::HashSet<u64> = indices.iter().take(1000).collect();
            assert_eq!(distinct.len(), indices.len.min(1000));
        });
    }
}
