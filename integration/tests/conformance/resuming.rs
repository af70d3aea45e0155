//! `resume_from` gives each item the state of its own input.

use anyhow::Result;
use sendoff::{Options, task};
use sendoff_integration::{Bed, many::*, on_every_back_end};

on_every_back_end!(an_input_that_has_moved_keeps_its_own_state);

fn an_input_that_has_moved_keeps_its_own_state(bed: &Bed) -> Result<()> {
    in_each_shape(bed, |_, executor| {
        let first = executor.map([1, 2, 3], task!(|ctx, n: u32| Ok(ctx.save(&n)?)))?;
        first.wait()?;
        let resumed = executor.with(Options::new().resume_from(first.id()));
        let submit = |inputs: &[u32]| {
            resumed.map(inputs.to_vec(), task!(|ctx, _: u32| Ok(ctx.restore::<u32>()?)))
        };
        let cases = [
            (submit(&[3])?, vec![Some(3)]),
            (submit(&[9, 1, 2])?, vec![None, Some(1), Some(2)]),
            // While nothing has moved, a changed input goes on from the item with its index.
            (submit(&[1, 9])?, vec![Some(1), Some(2)]),
        ];
        for (array, expected) in cases {
            assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, expected);
        }
        Ok(())
    })
}
