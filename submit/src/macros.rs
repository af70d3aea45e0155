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
/// // A function needs no closure around it.
/// fn attempt(ctx: &sendoff::Context) -> anyhow::Result<u32> {
///     Ok(ctx.attempt())
/// }
/// assert_eq!(executor.submit(task!(attempt))?.result()?, 1);
///
/// // With a second parameter it is a task to map. Its items share the captures, and cannot change them.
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
/// A [`Job`](crate::Job) or an [`Array`](crate::Array) is a capture like any other, and the task runs after it.
/// Statics do not travel: in the job they have the values that they have when `init` is called.
#[macro_export]
macro_rules! task {
    ([$($name:ident $(= $value:expr)?),* $(,)?], $($closure:tt)+) => {
        $crate::__task!(($($crate::__task!(@value $name $($value)?),)*) ($($name)*) $($closure)+)
    };
    ($($closure:tt)+) => {
        $crate::__task!(() () $($closure)+)
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! __task {
    (@value $name:ident) => { $name };
    (@value $name:ident $value:expr) => { $value };
    (@check $($name:ident)*) => {
        |($($name,)*)| {
            #[allow(unused_imports)]
            use $crate::__private::syntax::Owned as _;
            $($crate::__private::syntax::Capture::of(&$name).check();)*
        }
    };
    (@async) => {
        ::core::compile_error!(
            "a task is not async; run its future in a runtime, as in `task!(|ctx| tokio::runtime::Runtime::new()?.block_on(async { .. }))`"
        )
    };
    (@single $captures:tt ($($name:ident)*) $closure:expr $(,)?) => {
        $crate::__private::syntax::closure(
            $captures,
            |#[allow(unused_mut)] ($(mut $name,)*)| $closure,
            $crate::__task!(@check $($name)*),
        )
    };
    (@map $captures:tt ($($name:ident)*) $types:ident $closure:expr) => {
        $crate::__private::syntax::map_closure(
            $crate::__private::Types::default(),
            $captures,
            |#[allow(unused_mut)] ($types, ($(mut $name,)*))| $closure,
            $crate::__task!(@check $($name)*),
        )
    };
    // The input's pattern is gathered up to its type, or to the end of the parameters.
    (@pattern $captures:tt $names:tt $ctx:tt $input:tt $(: $kind:ty)? $(,)? | async $($body:tt)+) => {
        $crate::__task!(@async)
    };
    (@pattern $captures:tt $names:tt ($($ctx:tt)+) ($($input:tt)+) $(: $kind:ty)? $(,)? | -> $($body:tt)+) => {
        $crate::__task!(@map $captures $names types types.both(move |$($ctx)+, $($input)+ $(: $kind)?| -> $($body)+))
    };
    (@pattern $captures:tt $names:tt ($ctx:tt $(: $ctx_type:ty)?) ($($input:tt)+) $(: $kind:ty)? $(,)? | $body:expr $(,)?) => {
        $crate::__task!(@map $captures $names types move |context: &$crate::Context, input| {
            if let ::core::option::Option::Some(result) = types.no_result() {
                return result;
            }
            let $ctx $(: $ctx_type)? = context;
            let $($input)+ $(: $kind)? = types.input(input);
            $body
        })
    };
    (@pattern $captures:tt $names:tt $ctx:tt ($($input:tt)*) $next:tt $($rest:tt)+) => {
        $crate::__task!(@pattern $captures $names $ctx ($($input)* $next) $($rest)+)
    };
    ($captures:tt $names:tt move $($closure:tt)+) => { $crate::__task!($captures $names $($closure)+) };
    ($captures:tt $names:tt || $($body:tt)+) => { $crate::__task!($captures $names |_| $($body)+) };
    ($captures:tt $names:tt async $($closure:tt)+) => { $crate::__task!(@async) };
    ($captures:tt $names:tt | $ctx:tt $(: $ctx_type:ty)? | async $($body:tt)+) => { $crate::__task!(@async) };
    ($captures:tt $names:tt | $ctx:tt $(: $ctx_type:ty)? | $($body:tt)+) => {
        $crate::__task!(@single $captures $names move |$ctx $(: $ctx_type)?| $($body)+)
    };
    ($captures:tt $names:tt | $ctx:tt $(: $ctx_type:ty)?, $($input_and_body:tt)+) => {
        $crate::__task!(@pattern $captures $names ($ctx $(: $ctx_type)?) () $($input_and_body)+)
    };
    (() () $function:path) => { $crate::__private::syntax::function(|()| $function, |_| $function) };
    ($($other:tt)*) => {
        ::core::compile_error!("write a task as `task!([a, b], |ctx| fit(ctx, a, b))`, or with an input as `task!([a], |ctx, input| ..)`")
    };
}
