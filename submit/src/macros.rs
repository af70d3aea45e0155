//! The `task!` macro.

/// Makes a closure that can run in another process.
///
/// The list names what the closure captures. Each is moved into the task, and must be
/// `Serialize + DeserializeOwned + Send + 'static`; `name = expression` captures a new value. Using a
/// variable that is not listed fails to compile. The closure gets a [`Context`](crate::Context), and
/// returns an `anyhow::Result` of something `Serialize`.
///
/// ```
/// # sendoff::init();
/// # let folder = tempfile::tempdir()?;
/// # let executor = sendoff::Executor::local(&folder)?;
/// use sendoff::task;
///
/// let (name, count) = ("ab", 3);
/// let job = executor.submit(task!([name = name.to_owned(), count], |_| Ok(name.repeat(count))))?;
/// assert_eq!(job.result()?, "ababab");
///
/// assert_eq!(executor.submit(task!(|ctx| Ok(ctx.attempt())))?.result()?, 1);
///
/// // With a second parameter it is a task to map.
/// let array = executor.map(1..=3, task!([count], |_, n| Ok(n * count)))?;
/// assert_eq!(array.results().collect::<Result<Vec<_>, _>>()?, [3, 6, 9]);
/// # anyhow::Ok(())
/// ```
///
/// A capture that is not listed does not compile, and nor does one that cannot be serialised:
///
/// ```compile_fail,E0308
/// let (a, b) = (5, 7);
/// let task = sendoff::task!([a], |_| Ok(a + b));
/// ```
///
/// ```compile_fail,E0277
/// let began = std::time::Instant::now();
/// let task = sendoff::task!([began], |_| Ok(began.elapsed()));
/// ```
///
/// Statics do not travel: in the job they have the values that they have when `init` is called.
#[macro_export]
macro_rules! task {
    ([$($name:ident $(= $value:expr)?),* $(,)?], $(move)? | $($closure:tt)+) => {
        $crate::__task!(($($crate::__task!(@value $name $($value)?),)*) ($($name)*) $($closure)+)
    };
    ($(move)? | $($closure:tt)+) => {
        $crate::__task!(() () $($closure)+)
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __task {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    ($captures:tt ($($name:ident)*) $ctx:tt $(: $ctx_type:ty)? | $($body:tt)+) => {
        $crate::__private::task($captures, |#[allow(unused_mut)] ($(mut $name,)*)|
            move |$ctx $(: $ctx_type)?| $($body)+
        )
    };
    ($captures:tt ($($name:ident)*) $ctx:tt $(: $ctx_type:ty)?, $($input_and_body:tt)+) => {
        $crate::__private::map_task(::core::marker::PhantomData, $captures, |($($name,)*)|
            move |$ctx $(: $ctx_type)?, $($input_and_body)+
        )
    };
}
