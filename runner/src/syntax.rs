//! What `task!` expands to. Its traits are there to give a slip an error that says what to write.

use std::marker::PhantomData;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Context, MapTask, Task,
    task::{MapBody, Types, map_task, task},
};

pub type Returned<R> = anyhow::Result<R>;

/// `_check` is never called. It is compiled after the closure, which may decide the captures' types.
pub fn closure<C, F, R>(captures: C, rebuild: fn(C) -> F, _check: fn(C)) -> Task<R>
where
    C: Serialize + DeserializeOwned + Send + 'static,
    F: FnOnce(&Context) -> Returned<R> + 'static,
    R: Serialize,
{
    task(captures, rebuild)
}

/// The first argument lets `I` be inferred before the closure is.
pub fn map_closure<I, C, F, R>(
    _: Types<I, R>,
    captures: C,
    rebuild: fn((Types<I, R>, C)) -> F,
    _check: fn(C),
) -> MapTask<I, R>
where
    I: Input,
    C: Serialize + DeserializeOwned + Send + 'static,
    F: MapBody<I, R> + 'static,
    R: Serialize,
{
    map_task(captures, rebuild)
}

impl<I, R> Types<I, R> {
    /// Gives a closure its input's type. An `Fn` bound would too, and would hide [`MapBody`]'s message.
    pub fn input<T>(self, input: I) -> T
    where
        I: SameAs<T>,
    {
        input.same()
    }

    /// Gives it the type that it returns.
    pub fn no_result(self) -> Option<Returned<R>> {
        None
    }

    /// Gives both to a closure whose form the macro does not take apart.
    pub fn both<F: Fn(&Context, I) -> Returned<R>>(self, closure: F) -> F {
        closure
    }
}

#[diagnostic::on_unimplemented(
    message = "an input cannot be a `{Self}`; give `map` values that are `Deserialize` and no references, as in `params.iter().cloned()`",
    label = "each input is stored, and read back in its job"
)]
pub trait Input: DeserializeOwned {}

#[diagnostic::do_not_recommend]
impl<T: DeserializeOwned> Input for T {}

#[diagnostic::on_unimplemented(
    message = "the inputs are `{Self}`, and the closure takes `{T}`; give `map` values of that type, as in `params.iter().cloned()`",
    label = "the closure's second parameter"
)]
pub trait SameAs<T> {
    fn same(self) -> T;
}

impl<T> SameAs<T> for T {
    fn same(self) -> T {
        self
    }
}

/// A capture's type. Its own method outranks that of [`Owned`], and refuses a reference.
pub struct Capture<T>(PhantomData<T>);

impl<T> Capture<T> {
    pub fn of(_: &T) -> Self {
        Self(PhantomData)
    }
}

impl<T: ?Sized> Capture<&T> {
    pub fn check(self)
    where
        T: Borrowed,
    {
    }
}

pub trait Owned: Sized {
    fn check(self) {}
}

impl<T> Owned for Capture<T> {}

#[diagnostic::on_unimplemented(
    message = "a task cannot capture a `&{Self}`; capture a copy, as in `task!([name = name.to_owned()], ..)`",
    label = "a job is another process, so it owns what it captures"
)]
pub trait Borrowed {}

/// `Shape` keeps the two kinds of function apart.
#[diagnostic::on_unimplemented(
    message = "`task!(name)` takes a `fn(&Context) -> anyhow::Result<R>` or a `fn(&Context, I) -> anyhow::Result<R>`; for any other, write `task!([a], |ctx| name(ctx, a))`",
    label = "this is no such function"
)]
pub trait Function<Shape>: Sized {
    type Task;

    fn into_task(rebuild: fn(()) -> Self, with_types: fn((Shape, ())) -> Self) -> Self::Task;
}

#[diagnostic::do_not_recommend]
impl<F: FnOnce(&Context) -> Returned<R> + 'static, R: Serialize> Function<PhantomData<R>> for F {
    type Task = Task<R>;

    fn into_task(rebuild: fn(()) -> F, _: fn((PhantomData<R>, ())) -> F) -> Task<R> {
        task((), rebuild)
    }
}

#[diagnostic::do_not_recommend]
impl<F, I, R> Function<Types<I, R>> for F
where
    F: Fn(&Context, I) -> Returned<R> + 'static,
    I: DeserializeOwned,
    R: Serialize,
{
    type Task = MapTask<I, R>;

    fn into_task(_: fn(()) -> F, rebuild: fn((Types<I, R>, ())) -> F) -> MapTask<I, R> {
        map_task((), rebuild)
    }
}

/// Both arguments give the function, each in the form that one kind of task needs.
pub fn function<F: Function<Shape>, Shape>(
    rebuild: fn(()) -> F,
    with_types: fn((Shape, ())) -> F,
) -> F::Task {
    F::into_task(rebuild, with_types)
}
