//! A user's library, whose tasks are generic.

use sendoff::{Task, task};

pub trait Fold: 'static {
    fn fold(a: u64, b: u64) -> u64;
}

pub fn fold<F: Fold>(values: Vec<u64>) -> Task<Option<u64>> {
    task!([values], |_| Ok(values.into_iter().reduce(F::fold)))
}
