use std::{future::poll_fn, pin::pin, sync::Arc, time::Duration};

use super::{
    Pool,
    connector::{Pooled, hang_up},
    view::Closed,
};
use crate::{
    breaker::lock,
    circuit::Millis,
    database::{
        backend::{Connection, Hook, Purpose, Rows, fault_of},
        rules::{
            kinds::Kind,
            session::{Sent, Session},
        },
        tracker::Tracker,
        vitals::spawn,
    },
};

/// Each nested transaction that was dropped may have queued a rollback that fails.
const MOST_STRAY_ERRORS: usize = 100;
const HELD: &str = "the connection is taken only when the grant ends";

/// A place in the pool, which is free again when this is dropped.
struct Slot<C: Connection> {
    pool: Arc<Pool<C>>,
    index: usize,
    /// The connection that comes back with it.
    returned: Option<Box<Pooled<C>>>,
    /// The lease says how long its kind takes.
    is_typical: bool,
}

impl<C: Connection> Drop for Slot<C> {
    fn drop(&mut self) {
        let (pool, now) = (&self.pool, self.pool.vitals.now());
        pool.vitals.breaker.0.telemetry.connections_in_use(-1.0);
        let is_closed = pool.update(now, |state, steps| {
            let mut busy = state.leases.remove(self.index);
            state.stranded -= usize::from(busy.stranded_at.is_some());
            if let Some(claim) = &mut busy.claim {
                if busy.was_cut_off {
                    state.queue.kinds.note_cut_off(claim);
                }
                state.queue.kinds.release(claim, self.is_typical, now);
            }
            if let Some(mut pooled) = self.returned.take() {
                pooled.used_at = now;
                state.shelve(pool, pooled, now, steps);
            }
            state.is_closed
        });
        if is_closed {
            pool.closing.notify_waiters();
        }
    }
}

/// A connection and its slot. Dropping it keeps the connection only if nothing was sent on it.
pub struct Grant<C: Connection> {
    pooled: Option<Box<Pooled<C>>>,
    slot: Option<Slot<C>>,
    pub tracker: Arc<Tracker>,
}

impl<C: Connection> Grant<C> {
    pub(super) fn new(
        pool: Arc<Pool<C>>,
        index: usize,
        tracker: Arc<Tracker>,
        pooled: Box<Pooled<C>>,
    ) -> Self {
        pool.vitals.breaker.0.telemetry.connections_in_use(1.0);
        let slot = Slot {
            pool,
            index,
            returned: None,
            is_typical: false,
        };
        Self {
            pooled: Some(pooled),
            slot: Some(slot),
            tracker,
        }
    }

    pub fn pool(&self) -> &Arc<Pool<C>> {
        &self.slot.as_ref().expect(HELD).pool
    }

    pub fn pooled(&self) -> &Pooled<C> {
        self.pooled.as_ref().expect(HELD)
    }

    pub fn parts(&mut self) -> (&mut C, &Arc<Tracker>) {
        (
            &mut self.pooled.as_mut().expect(HELD).connection,
            &self.tracker,
        )
    }

    /// Runs SQL of this crate's own.
    pub async fn ask(&mut self, sql: &str) -> Result<Rows, C::Error> {
        let (connection, tracker) = self.parts();
        tracker.request::<C, _>(connection.ask(sql)).await
    }

    pub async fn ping(&mut self) -> Result<(), C::Error> {
        let (connection, tracker) = self.parts();
        tracker.request::<C, _>(connection.ping()).await
    }

    pub async fn is_in_transaction(&mut self) -> Result<bool, C::Error> {
        let (connection, tracker) = self.parts();
        tracker
            .request::<C, _>(connection.is_in_transaction())
            .await
    }

    pub async fn rollback(&mut self) -> Result<(), C::Error> {
        let (connection, tracker) = self.parts();
        tracker.request::<C, _>(connection.rollback()).await
    }

    /// Runs the application's hook, and says whether the connection is to be kept.
    pub async fn run_hook(&mut self, hook: Hook) -> Result<bool, C::Error> {
        let connector = self.pool().connector.clone();
        let idle_for = match hook {
            Hook::BeforeAcquire => connector.vitals.now().saturating_sub(self.pooled().used_at),
            Hook::AfterRelease => 0,
        };
        let (connection, tracker) = self.parts();
        let hook = (connector.backend).run_hook(hook, connection, Duration::from_millis(idle_for));
        tracker.session(|session| session.is_in_hook = true);
        tracker.request::<C, _>(hook).await
    }

    /// Swaps the connection to an in-memory database for a new one, which is opened first so that the
    /// database lives on. False if that fails, or if the new one does not see the same database.
    pub async fn replace_in_memory(&mut self) -> bool {
        let connector = self.pool().connector.clone();
        let (backend, old) = (&connector.backend, self.parts().0);
        let login = backend.connect(connector.current_host(), Purpose::Calls);
        let in_memory = C::DIALECT.and_then(|dialect| dialect.in_memory.as_ref());
        let (Some(in_memory), Ok(mut other)) = (in_memory, login.await) else {
            return false;
        };
        let schema = old.ask(in_memory.schema).await.ok();
        let is_fit = schema.is_some()
            && schema == other.ask(in_memory.schema).await.ok()
            && backend.set_up(&mut other).await.is_ok();
        if is_fit {
            std::mem::swap(old, &mut other);
        }
        hang_up(other).await;
        is_fit
    }

    /// Reads the replies to statements that were dropped, and notes their errors as the caller's.
    pub async fn drain(&mut self) -> Result<(), C::Error> {
        let (connection, tracker) = self.parts();
        for left in (0..MOST_STRAY_ERRORS).rev() {
            // With nothing to read it ends at once, which is no answer from the database.
            let (mut exchange, mut drain) = (tracker.exchange(), connection.drain());
            let mut polls = 0_u64;
            let result = poll_fn(|cx| {
                polls += 1;
                exchange.poll(cx, |cx| drain.as_mut().poll(cx))
            })
            .await;
            exchange.end(|_| {});
            if polls > 1 && result.is_ok() {
                tracker.vitals.answered.note(tracker.vitals.now());
            }
            let Err(error) = result else { break };
            tracker.note_fault(fault_of::<C>(&error));
            if left == 0 || !tracker.session(|session| session.is_usable()) {
                return Err(error);
            }
        }
        tracker.session(Session::drained);
        Ok(())
    }

    /// Notes that nobody is waiting for it any more. `patience` is how long its caller had stayed,
    /// if it left in mid-statement having spent most of that in the queue.
    pub fn abandon(&self, was_cut_off: bool, patience: Option<Millis>) {
        let Slot { pool, index, .. } = self.slot.as_ref().expect(HELD);
        let mut state = lock(&pool.state);
        let busy = &mut state.leases[*index];
        (busy.is_abandoned, busy.was_cut_off) = (true, was_cut_off);
        if let Some(patience) = patience {
            state.queue.note_late_give_up(patience, pool.vitals.now());
        }
    }

    /// Counts a lease that serves one call after another as having ended on time, and begun anew.
    #[allow(dead_code, reason = "not every adapter shares connections")]
    pub fn renew(&self, kind: Kind) {
        let Slot { pool, index, .. } = self.slot.as_ref().expect(HELD);
        let (now, state) = (pool.vitals.now(), &mut *lock(&pool.state));
        let (busy, kinds) = (&mut state.leases[*index], &mut state.queue.kinds);
        if let Some(claim) = &mut busy.claim {
            kinds.release(claim, false, now);
            let kind = kinds.arrive(kind, now);
            (*claim, busy.since) = (kinds.claim(kind, now), now);
            state.used_at = Some(now);
        }
    }

    /// Puts a clean connection back. `answered_at` is when it last showed that it works.
    pub fn keep(mut self, answered_at: Option<Millis>, is_typical: bool) {
        self.put_back(answered_at, is_typical);
    }

    fn put_back(&mut self, answered_at: Option<Millis>, is_typical: bool) {
        let (Some(mut pooled), Some(mut slot)) = (self.pooled.take(), self.slot.take()) else {
            return;
        };
        let (connector, vitals) = (&slot.pool.connector, &slot.pool.vitals);
        slot.is_typical = is_typical;
        pooled.answered_at = answered_at.unwrap_or(pooled.answered_at);
        if !connector.is_lender {
            return slot.returned = Some(pooled);
        }
        let epoch = pooled.epoch;
        if epoch != vitals.epoch() {
            vitals.note_closed(Closed::HostChanged);
            return spawn(hang_up(pooled.connection));
        }
        connector.note_returned(&pooled);
        let Some(mut rest) = pooled.connection.give_back() else {
            return;
        };
        // The pool's own ping has no time limit, and a mute socket would keep its slot for ever.
        let tracker = self.tracker.clone();
        spawn(async move {
            let mut exchange = tracker.exchange();
            let returned = poll_fn(|cx| exchange.poll(cx, |cx| rest.as_mut().poll(cx)));
            tracker.unless_halted(pin!(returned)).await;
            drop(rest);
            // The pool cannot tell this connection from those that lead to the new host.
            if epoch != slot.pool.vitals.epoch() {
                slot.pool.connector.backend.discard_idle();
            }
            drop(slot);
        });
    }

    /// Closes a connection that is in step with the server.
    pub fn close(mut self, is_typical: bool) {
        self.slot.as_mut().expect(HELD).is_typical = is_typical;
        self.tracker.vitals.note_closed(Closed::Session);
        spawn(hang_up(self.pooled.take().expect(HELD).connection));
    }

    /// Takes the connection out of the pool. Its slot is free once the grant is dropped.
    pub fn detach(&mut self) -> C {
        self.tracker.vitals.note_closed(Closed::Evicted);
        self.pooled.take().expect(HELD).connection
    }

    /// Closes the socket without a word.
    pub fn discard(mut self) {
        self.tracker.vitals.note_closed(Closed::Lost);
        self.pooled = None;
    }
}

impl<C: Connection> Drop for Grant<C> {
    fn drop(&mut self) {
        let is_unused = |session: &mut Session| {
            session.sent == Sent::Nothing
                && !session.is_in_transaction()
                && session.answered_at.is_none()
        };
        if self.pooled.is_some() && self.tracker.session(is_unused) {
            self.put_back(None, false);
        }
    }
}
