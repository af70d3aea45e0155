//! Asks the agent about everything that is waited for, in one request, so that the watcher never blocks.

use std::{
    collections::HashMap,
    ops::Range,
    sync::{Arc, Mutex},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use sendoff_store::{error, lock};

use super::{
    connection::Connection,
    wire::{Address, Request, SentError},
};
use crate::{Result, watcher};

const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A question that the watcher has not repeated for so long has no waiter. It repeats within a minute.
const ABANDONED: Duration = Duration::from_secs(90);

type Question = (Address, Vec<Range<u64>>);

struct Interest {
    renewed: Instant,
    /// An answer that shows progress, or an error.
    news: Option<Result<Vec<u64>>>,
}

#[derive(Default)]
pub(super) struct Poller(Mutex<(HashMap<Question, Interest>, Option<Thread>)>);

impl Connection {
    /// The news on a question, or else its spans' starts.
    pub fn first_unfinished(self: &Arc<Self>, question: Question) -> Result<Vec<u64>> {
        let starts = question.1.iter().map(|span| span.start).collect();
        let (interests, thread) = &mut *lock(&self.poller.0);
        match interests.remove(&question) {
            Some(Interest { news: Some(news), .. }) => return news,
            Some(_) => {}
            None => match thread {
                Some(thread) => thread.unpark(),
                None => {
                    let connection = self.clone();
                    let started = thread::Builder::new()
                        .name("sendoff-poller".into())
                        .spawn(move || connection.poll());
                    let started = started.map_err(|cause| {
                        error::io("start a thread for", self.login.as_ref(), cause)
                    })?;
                    *thread = Some(started.thread().clone());
                }
            },
        }
        interests.insert(question, Interest { renewed: Instant::now(), news: None });
        Ok(starts)
    }

    fn poll(&self) {
        let (mut stirred, mut last_asked) = (Instant::now(), Vec::new());
        loop {
            let mut state = lock(&self.poller.0);
            state.0.retain(|_, interest| interest.renewed.elapsed() < ABANDONED);
            let open = state.0.iter().filter(|(_, interest)| interest.news.is_none());
            let questions: Vec<Question> = open.map(|(question, _)| question.clone()).collect();
            drop(state);
            let Some((first, _)) = questions.first() else {
                thread::park();
                continue;
            };
            let began = Instant::now();
            let answers = self.ask::<Vec<Result<Vec<u64>, SentError>>>(
                &first.folder,
                &Request::Poll(questions.clone()),
            );
            if self.deliver(&questions, answers) || questions != last_asked {
                stirred = Instant::now();
                watcher::nudge();
            }
            last_asked = questions;
            let fair_share = (began.elapsed() * 4).min(10 * LONGEST_PAUSE);
            thread::park_timeout(
                (stirred.elapsed() / 8).clamp(SHORTEST_PAUSE, LONGEST_PAUSE).max(fair_share),
            );
        }
    }

    /// Says whether any answer was news.
    fn deliver(
        &self,
        questions: &[Question],
        answers: Result<Vec<Result<Vec<u64>, SentError>>>,
    ) -> bool {
        let answers: Vec<Result<Vec<u64>>> = match answers {
            Ok(answers) => answers.into_iter().map(|answer| Ok(answer?)).collect(),
            Err(error) => vec![Err(error); questions.len()],
        };
        let (mut state, mut is_any_news) = (lock(&self.poller.0), false);
        for (question, answer) in questions.iter().zip(answers) {
            let is_news = !answer
                .as_ref()
                .is_ok_and(|firsts| question.1.iter().map(|span| &span.start).eq(firsts));
            if let Some(interest) = state.0.get_mut(question).filter(|_| is_news) {
                (interest.news, is_any_news) = (Some(answer), true);
            }
        }
        is_any_news
    }
}
