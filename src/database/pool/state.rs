//! The pool's state under its lock, and the matching of connections to callers.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::future::AbortHandle;
use slab::Slab;
use tokio::sync::oneshot;

use super::{
    Pool,
    attention::{Attention, Term},
    connector::Pooled,
    grant::Grant,
    inspection::{Errand, Vigil},
    opening::{Source, Task},
};
use crate::{
    caller::Caller,
    cause::Cause,
    circuit::{CircuitState, Millis, millis},
    database::{
        backend::{Connection, Limits, PoolStatus},
        rules::{
            fate::{Fate, fate},
            health::Outage,
            kinds::Claim,
            lookup::SessionId,
            queue::{Queue, Request, Turn},
            session::Sent,
            supply::{Opening, Stock, Supply, Way},
            timing::Wakeup,
        },
        tracker::Tracker,
    },
};

pub type Reply<C> = Result<Grant<C>, Refusal>;

/// Why a caller who queued gets no connection.
#[derive(Clone, Debug)]
pub enum Refusal {
    CircuitOpen,
    Shed,
    Failed(Cause),
}

/// The latest outage, for callers who may ride it out.
#[derive(Clone, Debug)]
pub struct Trouble {
    pub outage: Outage,
    /// The database has answered since, and the circuit is about to close.
    pub is_over: bool,
    /// The revision of the options that it was seen with.
    pub revision: u64,
}

/// What is to be done once the lock is free.
pub enum Step<C: Connection> {
    Reply(oneshot::Sender<Reply<C>>, Reply<C>),
    Open(Task<C>),
    /// Nobody wants this connection of the backend's own pool after all.
    Return(Grant<C>),
    Close(Box<Pooled<C>>),
    StartMonitor(Term),
    StartDeputy,
}

/// A connection that a caller has, or that is being seen to after one.
pub struct Busy {
    pub tracker: Arc<Tracker>,
    pub claim: Option<Claim>,
    pub session: Option<Arc<SessionId>>,
    pub epoch: u64,
    pub since: Millis,
    /// When it gave up its slot, because the pool has left its host.
    pub stranded_at: Option<Millis>,
    pub is_abandoned: bool,
    /// Its caller left in the middle of its work.
    pub was_cut_off: bool,
    pub vigil: Vigil,
}

impl Busy {
    /// Whether the present task holds it, and is not waiting for the server on it.
    pub fn is_idle_in_this_task(&self) -> bool {
        let record = self.tracker.record();
        let is_idle = record.session.sent != Sent::Nothing && !self.tracker.is_parked();
        is_idle && !self.is_abandoned && record.caller == Some(Caller::current())
    }

    /// Whether ending the process now could lose work. A statement that nobody is waiting for, on a
    /// database that does not answer, may never end.
    pub fn may_commit(&self) -> bool {
        let is_answering = !self.tracker.vitals.is_unanswering.load(Relaxed);
        self.tracker.session(|session| {
            session.is_usable()
                && (!self.is_abandoned || (is_answering && fate(session) == Fate::Unknown))
        })
    }
}

pub struct State<C: Connection> {
    pub limits: Limits,
    pub queue: Queue<oneshot::Sender<Reply<C>>>,
    pub supply: Supply<AbortHandle>,
    /// The most recently used is last.
    pub idle: Vec<Box<Pooled<C>>>,
    pub leases: Slab<Busy>,
    pub stranded: usize,
    pub errands: VecDeque<Errand>,
    /// Why the latest login failed, if it did, and when.
    pub login_failure: Option<(Cause, Millis)>,
    pub trouble: Option<Trouble>,
    pub attention: Attention,
    pub used_at: Option<Millis>,
    /// When a login that is being held back is due.
    pub login_due: Option<Millis>,
    pub is_closed: bool,
}

impl<C: Connection> State<C> {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            queue: Queue::new(limits.max_size),
            supply: Supply::default(),
            idle: Vec::new(),
            leases: Slab::new(),
            stranded: 0,
            errands: VecDeque::new(),
            login_failure: None,
            trouble: None,
            attention: Attention::default(),
            used_at: None,
            login_due: None,
            is_closed: false,
        }
    }

    pub fn note_use(&mut self, pool: &Pool<C>, now: Millis, steps: &mut Vec<Step<C>>) {
        if self.used_at.replace(now).is_none() {
            let max_size = pool
                .connector
                .backend
                .status()
                .map_or(self.limits.max_size, |status| status.max_size);
            pool.vitals.breaker.0.telemetry.pool_limit(max_size);
        }
        self.rouse(pool, now, steps);
    }

    /// The slots that leases and idle connections hold.
    pub fn held(&self) -> usize {
        self.leases.len() - self.stranded + self.idle.len()
    }

    pub fn status(&self) -> PoolStatus {
        let opening = self.supply.count(Way::Check) + self.supply.count(Way::Login);
        PoolStatus::new(self.limits.max_size, self.held() + opening, self.idle.len())
    }

    /// The connections that are open, as opposed to being opened. `lender` is the backend's own pool.
    pub fn connections(&self, lender: Option<PoolStatus>) -> usize {
        let known = self.held() + self.supply.count(Way::Check);
        lender.map_or(known, |lender| {
            (known + lender.idle).max(lender.size.saturating_sub(self.supply.lender_logins()))
        })
    }

    /// How many of a lender's idle connections may be asked for. Its count is no promise, and does
    /// not fall until a request has run, so the slots have to bound the requests.
    pub fn lendable(&self, lender: Option<PoolStatus>) -> usize {
        let taken = self.held() + self.supply.count(Way::Check);
        lender.map_or(0, |lender| {
            lender.idle.min(lender.max_size.saturating_sub(taken))
        })
    }

    pub fn explain_wait(&self, waited: Millis) -> Option<Cause> {
        let is_connecting = self.leases.is_empty() && !self.supply.openings().is_empty();
        let timed_out = || Cause::timed_out("connecting", Duration::from_millis(waited));
        (self.login_failure.clone())
            .map(|(cause, _)| cause)
            .filter(|cause| {
                self.leases.is_empty() || (cause.is_from_hook && self.held() < self.queue.size)
            })
            .or_else(|| is_connecting.then(timed_out))
    }

    /// A pool that has shrunk may have idle connections even so, if it cannot close them.
    fn is_fully_leased(&self, pool: &Pool<C>) -> bool {
        !pool.connector.is_lender && self.leases.len() - self.stranded >= self.limits.max_size
    }

    fn trusted(&self, pool: &Pool<C>, now: Millis) -> Option<usize> {
        if self.is_fully_leased(pool) {
            return None;
        }
        self.idle.iter().rposition(|pooled| {
            pooled.is_usable(&pool.vitals, now) && pooled.is_trusted(&pool.vitals, now)
        })
    }

    pub fn take_free(
        &mut self,
        pool: &Arc<Pool<C>>,
        request: &Request,
        now: Millis,
    ) -> Option<Grant<C>> {
        let index = self.trusted(pool, now)?;
        if self.queue.holds_back(request.kind, now) {
            return None;
        }
        self.take(pool, index, request, now)
    }

    /// Its caller cannot wait to be let through, so its kind's share does not apply.
    pub fn take_unchecked(
        &mut self,
        pool: &Arc<Pool<C>>,
        request: &Request,
        now: Millis,
    ) -> Option<Grant<C>> {
        let usable = (self.idle.iter()).rposition(|pooled| pooled.is_usable(&pool.vitals, now));
        let index = usable.filter(|_| !self.is_fully_leased(pool))?;
        self.take(pool, index, request, now)
    }

    fn take(
        &mut self,
        pool: &Arc<Pool<C>>,
        index: usize,
        request: &Request,
        now: Millis,
    ) -> Option<Grant<C>> {
        if self.queue.demand(now) > 0 {
            return None;
        }
        let (claim, pooled) = (
            self.queue.kinds.claim(request.kind, now),
            self.idle.remove(index),
        );
        Some(self.grant(pool, pooled, Some(claim), now))
    }

    fn grant(
        &mut self,
        pool: &Arc<Pool<C>>,
        pooled: Box<Pooled<C>>,
        claim: Option<Claim>,
        now: Millis,
    ) -> Grant<C> {
        let tracker = Tracker::new::<C>(&pool.vitals);
        let slot = self.leases.insert(Busy {
            tracker: tracker.clone(),
            claim,
            session: pooled.session.clone(),
            epoch: pooled.epoch,
            since: now,
            stranded_at: None,
            is_abandoned: false,
            was_cut_off: false,
            vigil: Vigil::default(),
        });
        Grant::new(pool.clone(), slot, tracker, pooled)
    }

    pub fn dispatch(&mut self, pool: &Arc<Pool<C>>, now: Millis, steps: &mut Vec<Step<C>>) {
        while !self.queue.is_empty()
            && let Some(index) = self.trusted(pool, now)
        {
            match self.queue.next(now) {
                Some(Turn::Serve(caller, claim)) => {
                    let pooled = self.idle.remove(index);
                    steps.push(Step::Reply(
                        caller,
                        Ok(self.grant(pool, pooled, Some(claim), now)),
                    ));
                }
                Some(Turn::Shed(caller)) => steps.push(Step::Reply(caller, Err(Refusal::Shed))),
                None => break,
            }
        }
        while pool.connector.is_lender
            && let Some(pooled) = self.idle.pop()
        {
            steps.push(Step::Return(self.grant(pool, pooled, None, now)));
        }
        let is_short =
            self.used_at.is_some() && !self.is_closed && self.held() < self.limits.min_size;
        self.login_due = None;
        let is_all_leased =
            self.is_fully_leased(pool) || (self.idle.is_empty() && self.held() >= self.queue.size);
        if (!self.queue.is_empty() || is_short) && !is_all_leased {
            self.close_idle_unless(|pooled| pooled.is_usable(&pool.vitals, now), steps);
            self.replenish(pool, is_short, now, steps);
        }
    }

    fn replenish(&mut self, pool: &Pool<C>, is_short: bool, now: Millis, steps: &mut Vec<Step<C>>) {
        let lender = pool.connector.backend.status();
        self.queue.size = lender.map_or(self.limits.max_size, |lender| lender.max_size);
        let keeps_minimum =
            is_short && pool.vitals.breaker.circuit().state() == CircuitState::Closed;
        let (mut lendable, mut wakeup) = (self.lendable(lender), Wakeup::new(now));
        let demand = self.queue.demand(now);
        // Each refusal may bring the account closer to being locked, so it takes a new caller to try again.
        let lacks_new_caller = (self.login_failure.as_ref())
            .is_some_and(|(cause, at)| cause.is_refused_login() && Some(*at) >= self.used_at);
        let may_log_in = !lacks_new_caller || (self.held() == 0 && demand > 0);
        loop {
            let stock = Stock {
                demand,
                called_at: self
                    .used_at
                    .filter(|_| !pool.vitals.is_unanswering.load(Relaxed)),
                idle: self.idle.len() + lendable,
                free: self.queue.size.saturating_sub(self.held()),
                shortfall: if keeps_minimum {
                    self.limits.min_size.saturating_sub(self.held())
                } else {
                    0
                },
            };
            let source = match (self.supply.next(stock, &mut wakeup), lender) {
                (None, _) => break,
                (Some(Way::Login), _) if !may_log_in => break,
                (Some(way), Some(lender)) => {
                    lendable = lendable.saturating_sub(1);
                    Source::Lender {
                        way,
                        must_check: false,
                        is_full: lender.size >= lender.max_size,
                    }
                }
                (Some(Way::Check), None) => {
                    Source::Idle(self.idle.pop().expect("a check is of an idle one"))
                }
                (Some(Way::Login), None) => Source::Login(None),
            };
            self.open(source, now, steps);
        }
        self.login_due = wakeup.at;
    }

    pub fn open(&mut self, source: Source<C>, now: Millis, steps: &mut Vec<Step<C>>) {
        let (handle, registration) = AbortHandle::new_pair();
        let is_queued = matches!(source, Source::Lender { is_full: true, .. });
        let id = self.supply.start(source.way(), handle, is_queued, now);
        steps.push(Step::Open(Task {
            id,
            source,
            registration,
            limits: self.limits,
        }));
    }

    pub fn stop_openings(&mut self, is_stopped: impl FnMut(&Opening<AbortHandle>) -> bool) {
        self.supply
            .take(is_stopped)
            .iter()
            .for_each(|opening| opening.handle.abort());
    }

    pub fn close_idle_unless(
        &mut self,
        mut is_kept: impl FnMut(&Pooled<C>) -> bool,
        steps: &mut Vec<Step<C>>,
    ) {
        steps.extend(
            self.idle
                .extract_if(.., |pooled| !is_kept(pooled))
                .map(Step::Close),
        );
    }

    pub fn has_room_for(&self, pool: &Pool<C>, pooled: &Pooled<C>) -> bool {
        let has_slot = || self.held() + self.supply.count(Way::Check) < self.limits.max_size;
        pool.connector.is_lender
            || pooled.is_in_memory
            || (has_slot() && !pool.connector.backend.is_evicted(&pooled.connection))
    }

    /// Takes in a connection if there is a slot for it. A login that is still under way gives way.
    pub fn shelve(
        &mut self,
        pool: &Pool<C>,
        pooled: Box<Pooled<C>>,
        now: Millis,
        steps: &mut Vec<Step<C>>,
    ) {
        if self.is_closed
            || !self.has_room_for(pool, &pooled)
            || !pooled.is_usable(&pool.vitals, now)
        {
            return steps.push(Step::Close(pooled));
        }
        if !pool.connector.is_lender && self.status().size >= self.limits.max_size {
            self.supply.overtake_one();
        }
        self.idle.push(pooled);
    }

    pub fn refuse_all(&mut self, refusal: &Refusal, steps: &mut Vec<Step<C>>) {
        if !self.queue.is_empty() {
            steps.extend(
                self.queue
                    .clear()
                    .map(|caller| Step::Reply(caller, Err(refusal.clone()))),
            );
        }
    }

    /// Waiting callers are told only if no other connection and no recovery can serve them.
    pub fn note_failed_login(
        &mut self,
        pool: &Pool<C>,
        cause: Cause,
        now: Millis,
        steps: &mut Vec<Step<C>>,
    ) {
        let breaker = &pool.vitals.breaker;
        let is_watched = pool.vitals.judges() && breaker.mode() == crate::breaker::Mode::Automatic;
        let is_hopeless = if cause.is_from_hook {
            // The next try may succeed, as with sqlx. The limit is for callers who have no deadline.
            let limit = (self.limits.connect_timeout).max(pool.acquire_timeout.unwrap_or_default());
            (self.queue.oldest()).is_some_and(|since| now.saturating_sub(since) > millis(limit))
        } else {
            cause.kind().is_lasting() || !is_watched
        };
        if is_hopeless && self.connections(pool.connector.backend.status()) == 0 {
            self.refuse_all(&Refusal::Failed(cause.clone()), steps);
        }
        self.supply.note_failed_login(now);
        // A probe would only be refused too, and could not open the circuit.
        if !(cause.is_refused_login() && self.held() > 0) {
            pool.vitals.suspect();
        }
        self.login_failure = Some((cause, now));
    }
}
