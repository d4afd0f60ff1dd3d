//! One shared connection, and the line of requests on it.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Waker,
};

use super::super::PgClient;
use crate::{
    breaker::lock,
    cause::Cause,
    database::{label::Site, rules::kinds::Kind},
};

/// A lane with this many requests unanswered counts as held up, which bounds its line.
const MOST_REQUESTS: usize = 4_096;

/// The lease ends when the last handle on it is dropped.
pub struct Lane {
    pub lease: PgClient,
    /// Requests are waiting for the server and not for the network, so another lane would help.
    pub is_backlogged: AtomicBool,
    is_shut: AtomicBool,
    line: Mutex<Line>,
}

impl Lane {
    pub fn new(lease: PgClient) -> Arc<Self> {
        Arc::new(Self {
            lease,
            is_backlogged: false.into(),
            is_shut: false.into(),
            line: Mutex::default(),
        })
    }

    pub fn line(&self) -> MutexGuard<'_, Line> {
        lock(&self.line)
    }

    /// The reads on a lane that is being fed. Its keeper and the list have the other two handles.
    pub fn riders(self: &Arc<Self>) -> usize {
        Arc::strong_count(self).saturating_sub(2)
    }

    /// Lets no more reads on.
    pub fn shut(&self) {
        self.is_shut.store(true, Relaxed);
    }

    pub fn is_shut(&self) -> bool {
        self.is_shut.load(Relaxed)
    }

    /// Shuts it, and wakes its readers to look at `stoppage`.
    pub fn stop(&self, stoppage: Stoppage) {
        self.shut();
        let mut line = self.line();
        line.stoppage = Some(stoppage);
        let wakers: Vec<_> = line.requests.iter().map(|r| r.waker.clone()).collect();
        drop(line);
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// What is blamed if a request holds the lane up.
pub type Caller = (Kind, Site);
/// Tells one run of a closure from the others on its lane.
pub type Rider = u64;
/// A request's place in the order of sending, which is the order of the answers.
pub type Ticket = u64;

#[derive(Clone, Debug)]
pub enum Stoppage {
    /// Everyone is to go elsewhere, but for the rider whose statement is known to be running.
    HeldUp(Option<Rider>),
    Lost(Cause),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    /// It is sent at its first poll, and takes one round trip.
    Query,
    /// It may take several round trips, or wait for another's, so its place says little.
    Prepare,
    /// A prepare that has ended.
    Prepared,
}

pub struct Request {
    sort: Sort,
    pub rider: Rider,
    pub caller: Caller,
    /// The keeper's round in which it was sent.
    pub round: u32,
    waker: Waker,
}

/// The requests that are not known to be answered, including those that nobody waits for any more.
#[derive(Default)]
pub struct Line {
    pub requests: VecDeque<Request>,
    /// The ticket of the first request, and so the count of answers.
    pub answered: Ticket,
    /// The keeper's rounds are the lane's clock, so that a stalled process blames no statement.
    pub round: u32,
    pub stoppage: Option<Stoppage>,
}

impl Line {
    /// Why `rider` must send nothing more, if so.
    pub fn obstacle(&self, rider: Rider) -> Option<Stoppage> {
        let is_alone = || self.requests.iter().all(|request| request.rider == rider);
        match &self.stoppage {
            Some(Stoppage::HeldUp(Some(first))) if *first == rider && is_alone() => None,
            None if self.requests.len() >= MOST_REQUESTS => Some(Stoppage::HeldUp(None)),
            stoppage => stoppage.clone(),
        }
    }

    pub fn push(&mut self, rider: Rider, caller: Caller, sort: Sort, waker: &Waker) -> Ticket {
        self.requests.push_back(Request {
            rider,
            caller,
            sort,
            round: self.round,
            waker: waker.clone(),
        });
        self.answered + self.requests.len() as u64 - 1
    }

    /// False if a later request has been answered, as when a prepare takes several round trips.
    pub fn keep_waiting(&mut self, ticket: Ticket, waker: &Waker) -> bool {
        let index = ticket.checked_sub(self.answered);
        let request = index.and_then(|index| self.requests.get_mut(index as usize));
        request
            .map(|request| request.waker.clone_from(waker))
            .is_some()
    }

    /// An answer shows that all earlier queries have had theirs.
    pub fn note_answer(&mut self, ticket: Ticket) {
        while let Some(first) = self
            .requests
            .pop_front_if(|first| self.answered <= ticket || first.sort == Sort::Prepared)
        {
            self.answered += 1;
            // If it goes on, it has to take a new place.
            if first.sort == Sort::Prepare {
                first.waker.wake();
            }
        }
    }

    pub fn note_prepared(&mut self, ticket: Ticket) {
        if ticket == self.answered {
            self.note_answer(ticket);
        } else if let Some(index) = ticket.checked_sub(self.answered) {
            self.requests[index as usize].sort = Sort::Prepared;
        }
    }

    /// Whose statement the server is running. A prepare anywhere in the line puts that in doubt.
    pub fn running(&self) -> Option<Rider> {
        let is_certain = self.requests.iter().all(|r| r.sort != Sort::Prepare);
        self.requests
            .front()
            .filter(|_| is_certain)
            .map(|first| first.rider)
    }
}
