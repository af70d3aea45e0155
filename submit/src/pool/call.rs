//! The handles of calls.

use std::{
    fmt,
    marker::PhantomData,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use sendoff_job::value;
use sendoff_pool::{Blob, CallPromise, HubClient, HubRequest};
use sendoff_store::Label;
use serde::de::DeserializeOwned;

use crate::{Codec, Failure, Result, State};

/// A call in a [`Pool`](crate::Pool), whose result is an `R`.
///
/// Dropping it does nothing to the call. `call.await` is [`result`](Self::result) under any runtime.
pub struct Call<R> {
    pub(super) id: u64,
    pub(super) answer: CallPromise,
    pub(super) client: Arc<HubClient>,
    pub(super) codec: Codec,
    pub(super) result: PhantomData<fn() -> R>,
}

fn state_of(outcome: &Result<Blob>) -> State {
    match outcome {
        Ok(_) => State::Completed,
        Err(error) if error.failure() == Some(&Failure::Cancelled) => State::Cancelled,
        Err(_) => State::Failed,
    }
}

impl<R> Call<R> {
    /// The call's number in its pool, by which errors name it.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// Whether the call has ended, in any way.
    pub fn is_finished(&self) -> bool {
        self.answer.get().is_some()
    }

    /// Waits until the call has ended, and returns `Completed`, `Failed` or `Cancelled`.
    pub fn wait(&self) -> Result<State> {
        Ok(state_of(self.answer.wait()))
    }

    /// Like [`wait`](Self::wait), but returns `None` once `timeout` has passed.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<State>> {
        Ok(self.answer.wait_timeout(timeout).map(state_of))
    }

    /// Cancels the call, unless it has ended. If it is running, its process is killed.
    ///
    /// It returns at once, and [`wait`](Self::wait) returns when the process is gone.
    pub fn cancel(&self) -> Result<()> {
        self.client.send(HubRequest::Cancel(vec![self.id]));
        Ok(())
    }
}

impl<R: DeserializeOwned> Call<R> {
    /// Waits for the call, and returns what it returned.
    ///
    /// # Errors
    ///
    /// If the call failed or was cancelled, when [`Error::failure`](crate::Error::failure) says why;
    /// or if the result does not decode as an `R`.
    pub fn result(&self) -> Result<R> {
        self.decode(self.answer.wait())
    }

    fn decode(&self, outcome: &Result<Blob>) -> Result<R> {
        let bytes = outcome.as_ref().map_err(Clone::clone)?;
        let what = format_args!("the result of call {}", self.id);
        value::decode(&Label::of::<R>(self.codec), &bytes[..], &what)
    }
}

/// What `call.await` waits on.
#[must_use = "a future does nothing until it is awaited"]
pub struct CallFuture<R>(Call<R>);

impl<R: DeserializeOwned> Future for CallFuture<R> {
    type Output = Result<R>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<R>> {
        let outcome = self.0.answer.poll(context.waker());
        outcome.map_or(Poll::Pending, |outcome| Poll::Ready(self.0.decode(outcome)))
    }
}

impl<R: DeserializeOwned> IntoFuture for Call<R> {
    type Output = Result<R>;
    type IntoFuture = CallFuture<R>;

    fn into_future(self) -> CallFuture<R> {
        CallFuture(self)
    }
}

impl<R: DeserializeOwned> IntoFuture for &Call<R> {
    type Output = Result<R>;
    type IntoFuture = CallFuture<R>;

    fn into_future(self) -> CallFuture<R> {
        CallFuture(self.clone())
    }
}

/// The calls of one [`Pool::map`](crate::Pool::map), in the order of their inputs.
///
/// Dropping it does nothing to the calls.
pub struct Calls<R>(pub(super) Vec<Call<R>>);

impl<R> Calls<R> {
    /// How many calls there are.
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The call for the input at `index`.
    pub fn get(&self, index: usize) -> Option<Call<R>> {
        self.0.get(index).cloned()
    }

    /// Waits until every call has ended: `Failed` if any failed, or else `Cancelled` if any was.
    pub fn wait(&self) -> Result<State> {
        loop {
            if let Some(state) = self.wait_timeout(Duration::MAX)? {
                return Ok(state);
            }
        }
    }

    /// Like [`wait`](Self::wait), but returns `None` once `timeout` has passed.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Option<State>> {
        let (began, mut all) = (Instant::now(), State::Completed);
        for call in &self.0 {
            match call.wait_timeout(timeout.saturating_sub(began.elapsed()))? {
                None => return Ok(None),
                Some(state) if state != State::Completed && all != State::Failed => all = state,
                Some(_) => {}
            }
        }
        Ok(Some(all))
    }

    /// Cancels the calls that have not ended.
    pub fn cancel(&self) -> Result<()> {
        if let Some(first) = self.0.first() {
            let unfinished = self.0.iter().filter(|call| !call.is_finished());
            first.client.send(HubRequest::Cancel(unfinished.map(Call::id).collect()));
        }
        Ok(())
    }
}

impl<R: DeserializeOwned> Calls<R> {
    /// One result for each input, in order. Each is waited for and decoded as the iterator reaches it.
    pub fn results(&self) -> impl ExactSizeIterator<Item = Result<R>> {
        self.0.iter().map(Call::result)
    }
}

impl<R> Clone for Call<R> {
    fn clone(&self) -> Self {
        Self { answer: self.answer.clone(), client: self.client.clone(), ..*self }
    }
}

impl<R> fmt::Debug for Call<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Call").field(&self.id).finish()
    }
}

impl<R> fmt::Debug for CallFuture<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("CallFuture").field(&self.0.id).finish()
    }
}

impl<R> fmt::Debug for Calls<R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Calls").field("len", &self.len()).finish_non_exhaustive()
    }
}
