//! Today's command shows, controls and completes the jobs of a released one. `.ci/released` runs this.
//!
//! A job always runs the build that submitted it. So each test also shows that the released build
//! can read whatever today's has written into the job's folder.

/// Makes a function, which takes a `Case`, a test of each listed shape on each listed back end.
macro_rules! cases {
    ($shapes:tt on $back_ends:tt: $($test:ident),* $(,)?) => {$(
        mod $test {
            cases!(@shapes $test $shapes $back_ends);
        }
    )*};
    (@shapes $test:ident [$($shape:ident),*] $back_ends:tt) => {$(
        #[allow(non_snake_case)]
        mod $shape {
            cases!(@back_ends $test $shape $back_ends);
        }
    )*};
    (@back_ends $test:ident $shape:ident [$($back_end:ident),*]) => {$(
        #[test]
        #[ignore = "needs a released command: run .ci/released"]
        fn $back_end() {
            use crate::case::{Case, Shape};
            super::super::$test(&Case::new(stringify!($back_end), Shape::$shape));
        }
    )*};
}

mod case;
mod failed;
mod options;
mod queued;
mod running;
