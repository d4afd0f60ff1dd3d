//! One queue and one set of slots for every kind of pool.
//!
//! A backend that is no pool has its idle connections kept here. One that is a pool keeps its own,
//! and is asked for a connection only on behalf of a caller whose turn it is.

mod attention;
mod connector;
mod file;
mod grant;
mod hosts;
mod inspection;
mod opening;
mod pooler;
mod runtimes;
mod state;
mod view;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::join_all;
use tokio::{
    sync::{Notify, Semaphore, oneshot, watch},
    time::timeout,
};

use self::state::{Reply, State, Step};
pub use self::{
    attention::Term,
    connector::{Connector, hang_up, is_in_memory},
    grant::Grant,
    hosts::role,
    inspection::{Errand, Inspection},
    state::{Refusal, Trouble},
};
use super::{
    backend::{Backend, Connection, Hook, PoolStatus, Rows},
    rules::{
        kinds::Kind,
        lookup::SessionId,
        queue::{Request, Ticket},
        timing::{CLOSE_LIMIT, TICK},
    },
    vitals::{Vitals, spawn},
};
use crate::{
    breaker::lock,
    cause::{Cause, CauseKind},
    circuit::Millis,
    error::BreakerError,
};

pub struct Pool<C: Connection> {
    pub vitals: Arc<Vitals>,
    pub connector: Arc<Connector<C>>,
    state: Mutex<State<C>>,
    /// The monitor is a layer above this one, so it is started through this.
    start_monitor: fn(&Arc<Self>, Term),
    /// Rung when a lease of a closed pool ends.
    closing: Notify,
    /// It is dropped when the pool is closed, which wakes those who watch it.
    lifeline: Mutex<Option<watch::Sender<()>>>,
    // These are copied from the backend, so that a call has only a flag to test.
    pub acquire_timeout: Option<Duration>,
    pub has_before_acquire: bool,
    pub has_after_release: bool,
    /// One for each caller who may keep trying a `before_acquire` that fails.
    pub retry_seats: Semaphore,
}

pub enum Entry<'a, C: Connection> {
    Granted(Grant<C>),
    Queued(Place<'a, C>),
}

/// A caller's place in the queue. Dropping it gives the place up.
pub struct Place<'a, C: Connection> {
    pool: &'a Arc<Pool<C>>,
    ticket: Option<Ticket>,
    turn: oneshot::Receiver<Reply<C>>,
}

impl<C: Connection> Place<'_, C> {
    pub async fn turn(&mut self) -> Reply<C> {
        let reply = (&mut self.turn).await;
        self.ticket = None;
        reply.unwrap_or_else(|_| Err(Refusal::Failed(closed())))
    }
}

impl<C: Connection> Drop for Place<'_, C> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let _reply = lock(&self.pool.state)
                .queue
                .give_up(ticket, self.pool.vitals.now());
        }
    }
}

pub fn closed() -> Cause {
    Cause::new(CauseKind::Closed, "the pool is closed")
}

pub fn no_connection(mut cause: Cause) -> BreakerError {
    cause.is_before_connection = true;
    BreakerError::Unavailable(cause)
}

impl<C: Connection> Pool<C> {
    pub fn new(
        backend: impl Backend<Connection = C>,
        vitals: Arc<Vitals>,
        start_monitor: fn(&Arc<Self>, Term),
    ) -> Arc<Self> {
        let connector = Connector::new(backend, vitals.clone());
        let limits = connector.backend.limits();
        let state = Mutex::new(State::new(limits));
        Arc::new(Self {
            acquire_timeout: limits.acquire_timeout,
            has_before_acquire: connector.backend.has_hook(Hook::BeforeAcquire),
            has_after_release: connector.backend.has_hook(Hook::AfterRelease),
            retry_seats: Semaphore::new(limits.max_size.min(Semaphore::MAX_PERMITS)),
            lifeline: Mutex::new(Some(watch::Sender::new(()))),
            vitals,
            connector,
            state,
            start_monitor,
            closing: Notify::new(),
        })
    }

    /// Changes the state, lets the rules match connections to callers, and carries out what they
    /// decide once the lock is free.
    fn update<T>(
        self: &Arc<Self>,
        now: Millis,
        change: impl FnOnce(&mut State<C>, &mut Vec<Step<C>>) -> T,
    ) -> T {
        let (mut state, mut steps) = (lock(&self.state), Vec::new());
        let output = change(&mut state, &mut steps);
        state.dispatch(self, now, &mut steps);
        drop(state);
        for step in steps {
            match step {
                // A grant that finds its caller gone comes straight back.
                Step::Reply(caller, reply) => drop(caller.send(reply)),
                Step::Open(task) => opening::start(self, task),
                Step::Return(grant) => drop(grant),
                Step::Close(pooled) => {
                    self.note_spare_closed(&pooled, now);
                    spawn(hang_up(pooled.connection));
                }
                Step::StartMonitor(term) => (self.start_monitor)(self, term),
                Step::StartDeputy => spawn(attention::deputize(Arc::downgrade(self))),
            }
        }
        output
    }

    /// Takes a free connection, or else a place in the queue.
    pub fn enter(
        self: &Arc<Self>,
        mut request: Request,
        now: Millis,
    ) -> Result<Entry<'_, C>, Cause> {
        self.retire_if_moved();
        self.update(now, |state, steps| {
            if state.is_closed {
                return Err(closed());
            }
            state.note_use(self, now, steps);
            request.kind = state.queue.kinds.arrive(request.kind, now);
            if let Some(grant) = state.take_free(self, &request, now) {
                return Ok(Entry::Granted(grant));
            }
            // The stuck calls may be waiting for a lock that this very caller holds.
            if state.queue.holds_back(request.kind, now)
                && (state.leases.iter()).any(|(_, busy)| busy.is_idle_in_this_task())
            {
                request.kind = Kind::Nobody;
            }
            state.leave_deputy(now, steps);
            let (reply, turn) = oneshot::channel();
            let ticket = Some(state.queue.push(request, reply, now));
            Ok(Entry::Queued(Place {
                pool: self,
                ticket,
                turn,
            }))
        })
    }

    /// Takes an idle connection as it is, unless a waiting caller could use it.
    pub fn take_idle(self: &Arc<Self>, mut request: Request) -> Option<Grant<C>> {
        self.retire_if_moved();
        let now = self.vitals.now();
        self.update(now, |state, steps| {
            state.note_use(self, now, steps);
            request.kind = state.queue.kinds.arrive(request.kind, now);
            state.take_unchecked(self, &request, now)
        })
    }

    /// Takes on the backend's present size, and closes the idle connections that are beyond it or
    /// have been evicted. Those in use meet the same test when they come back.
    pub fn conform(self: &Arc<Self>) {
        if self.connector.is_lender {
            return;
        }
        self.update(self.vitals.now(), |state, steps| {
            let limits = self.connector.backend.limits();
            (state.limits.max_size, state.limits.min_size) = (limits.max_size, limits.min_size);
            state.queue.size = limits.max_size;
            self.vitals.breaker.0.telemetry.pool_limit(limits.max_size);
            for pooled in std::mem::take(&mut state.idle) {
                match state.has_room_for(self, &pooled) {
                    true => state.idle.push(pooled),
                    false => steps.push(Step::Close(pooled)),
                }
            }
        });
    }

    /// Closes the connections that lead to where the database no longer is.
    pub fn retire(&self) {
        self.vitals.end_epoch();
        self.connector.backend.discard_idle();
    }

    fn retire_if_moved(&self) {
        if self.connector.has_file_moved() {
            self.retire();
        }
    }

    /// Has the monitor run `sql` on its control connection. `None` if that failed.
    pub async fn ask_control(self: &Arc<Self>, sql: String) -> Option<Result<Rows, Cause>> {
        let (reply, answer) = oneshot::channel();
        let now = self.vitals.now();
        self.update(now, |state, steps| {
            state.errands.retain(|errand| !errand.reply.is_closed());
            state.errands.push_back(Errand { sql, reply });
            state.rely_on_monitor(self, now, steps);
        });
        self.vitals.bell.notify_one();
        answer.await.ok()
    }

    /// Tells every waiting caller to go back to the breaker.
    pub fn send_waiters_back(self: &Arc<Self>) {
        self.update(self.vitals.now(), |state, steps| {
            state.refuse_all(&Refusal::CircuitOpen, steps)
        });
    }

    pub fn trouble(&self) -> Option<Trouble> {
        lock(&self.state).trouble.clone()
    }

    pub fn set_trouble(&self, change: impl FnOnce(&mut Option<Trouble>)) {
        change(&mut lock(&self.state).trouble);
    }

    /// Why a caller has had no connection since `since`, unless the pool was merely busy.
    pub fn explain_wait(&self, since: Millis) -> Option<Cause> {
        let awaits_credentials = self.connector.awaits_credentials();
        let state = lock(&self.state);
        if awaits_credentials && state.leases.is_empty() && state.login_failure.is_none() {
            let text = "the credentials callback has not answered";
            return Some(Cause::of_hook(CauseKind::LoginRejected, text));
        }
        let is_answering = self.vitals.answered.get() > Some(since);
        let probe_failure = self
            .vitals
            .breaker
            .probe_failure()
            .filter(|_| !is_answering);
        probe_failure.or_else(|| state.explain_wait(self.vitals.now().saturating_sub(since)))
    }

    pub fn status(&self) -> PoolStatus {
        self.connector
            .backend
            .status()
            .unwrap_or_else(|| lock(&self.state).status())
    }

    /// How many waiting callers could use a connection now.
    #[allow(dead_code, reason = "not every adapter shares connections")]
    pub fn demand(&self) -> usize {
        lock(&self.state).queue.demand(self.vitals.now())
    }

    /// Whether any connection is open.
    pub fn has_connections(&self) -> bool {
        lock(&self.state).connections(self.connector.backend.status()) > 0
    }

    pub fn leased_sessions(&self) -> Vec<Option<Arc<SessionId>>> {
        let leases = &lock(&self.state).leases;
        leases
            .iter()
            .map(|(_, busy)| busy.session.clone())
            .collect()
    }

    /// How long ago a caller last asked for a connection.
    pub fn unused_for(&self) -> Millis {
        let used_at = lock(&self.state).used_at;
        self.vitals.now().saturating_sub(used_at.unwrap_or(0))
    }

    pub fn login_time(&self) -> Millis {
        lock(&self.state).supply.login_time()
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.state).is_closed
    }

    /// Ends when the pool is closed or dropped, and does not keep it alive.
    pub fn close_event(&self) -> impl Future<Output = ()> + use<C> {
        let lifeline = lock(&self.lifeline).as_ref().map(watch::Sender::subscribe);
        async {
            if let Some(mut lifeline) = lifeline {
                let _ = lifeline.changed().await;
            }
        }
    }

    /// Refuses new calls at once. The future closes the idle connections, and waits for those that
    /// may commit. The others get only a while.
    pub fn close(self: &Arc<Self>) -> impl Future<Output = ()> {
        let idle = self.update(self.vitals.now(), |state, steps| {
            state.is_closed = true;
            state.refuse_all(&Refusal::Failed(closed()), steps);
            state.stop_openings(|_| true);
            std::mem::take(&mut state.idle)
        });
        self.vitals.bell.notify_one();
        lock(&self.lifeline).take();
        idle.iter()
            .for_each(|_| self.vitals.note_closed(view::Closed::Shutdown));
        let goodbyes = join_all(idle.into_iter().map(|pooled| hang_up(pooled.connection)));
        let may_commit = || (lock(&self.state).leases.iter()).any(|(_, busy)| busy.may_commit());
        async move {
            let _ = tokio::join!(goodbyes, timeout(CLOSE_LIMIT, self.emptied()));
            // Nothing rings when a lease loses its caller or its connection.
            while may_commit() {
                let _ = timeout(Duration::from_millis(TICK), self.emptied()).await;
            }
        }
    }

    async fn emptied(&self) {
        loop {
            let rung = self.closing.notified();
            if lock(&self.state).leases.is_empty() {
                return;
            }
            rung.await;
        }
    }
}

impl<C: Connection> Drop for Pool<C> {
    fn drop(&mut self) {
        let mut state = lock(&self.state);
        state.stop_openings(|_| true);
        state
            .idle
            .drain(..)
            .for_each(|pooled| spawn(hang_up(pooled.connection)));
        self.vitals.bell.notify_one();
        // The breaker may live on, as in a manager, and must not be left with a probe that cannot pass.
        self.vitals
            .breaker
            .remove_monitor(Arc::as_ptr(&self.vitals).addr());
    }
}
