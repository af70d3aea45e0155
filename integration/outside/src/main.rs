//! A user's program.

use sendoff::{Executor, Failure, task};
use user::{Fold, fold};

struct Sum;
struct Product;

impl Fold for Sum {
    fn fold(a: u64, b: u64) -> u64 {
        a + b
    }
}

impl Fold for Product {
    fn fold(a: u64, b: u64) -> u64 {
        a * b
    }
}

fn main() -> anyhow::Result<()> {
    sendoff::init();
    let executor = Executor::local("logs")?;
    assert_eq!(executor.submit(fold::<Sum>(vec![5, 7]))?.result()?, Some(12));
    assert_eq!(executor.submit(fold::<Product>(vec![5, 7]))?.result()?, Some(35));

    let factor = 3_u32;
    let array = executor.map(1..=3_u32, task!([factor], |_, n| Ok(n * factor)))?;
    assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [3, 6, 9]);

    let resumed = executor.submit(task!(|ctx| match ctx.restore::<u32>()? {
        Some(saved) => Ok(saved),
        None => ctx.save(&7_u32).map_err(Into::into).and(Err(ctx.stop())),
    }))?;
    assert_eq!(resumed.result()?, 7);

    let error = executor.submit::<()>(task!(|_| panic!("aborted")))?.result().unwrap_err();
    let Some(Failure::Panic { message, location: Some(location), .. }) = error.failure() else {
        panic!("{error}")
    };
    assert!(message == "aborted" && location.starts_with("src/main.rs:"), "{error}");
    println!("every job ended as it should");
    Ok(())
}
