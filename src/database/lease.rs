//! What a caller holds, and what has to go ahead of its statements.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    pin::pin,
    sync::Arc,
};

use futures_util::future::BoxFuture;
use tokio::time::Instant;

use super::{
    backend::{Connection, Statement},
    engine::{AfterError, RENEW_WITNESS, SET_WITNESS},
    label::Label,
    pool::Grant,
    release::release,
    rules::{
        audit::Counters,
        session::{Failures, Sent, Session, Tx, Wear, Wire, Witness},
    },
    tracker::Tracker,
    watch::{Held, Report, Timer, Watch, interrupted, note_effects},
};
use crate::{
    breaker::{CircuitBreaker, Permit},
    caller::Caller,
    circuit::{Millis, millis},
};

const HELD: &str = "the grant is taken only when the lease ends";

/// A connection that one call holds. It dereferences to the driver's own connection.
///
/// What runs there cannot be watched, so the server is afterwards asked whether a transaction was
/// left open. That costs one round trip, which a statement that is [watched](Self::watch) saves.
///
/// Dropping it returns the connection to its pool. A statement that is still running is left to
/// finish in the background, and an open transaction is rolled back.
pub struct Lease<C: Connection> {
    grant: Option<Grant<C>>,
    pub(super) report: Report,
    /// It is set when there is no closure, so that each statement keeps the deadline itself.
    pub(super) held: Option<Held>,
    /// How long its caller waited for it.
    queued: Millis,
    /// The session's counts of statements ahead of the transaction's first unvouched one.
    pub(super) baseline: Option<Counters>,
    /// Its statements are kept from committing by themselves once the server has ended the
    /// transaction. Only a closure's are: with that, the application's `SET autocommit = 1` commits.
    pub(super) holds_commits: bool,
    /// What puts back a setting that this crate has changed.
    pub(super) undo: Option<&'static str>,
    /// Its closure's call has ended, and says itself what became of the work.
    pub(super) is_concluded: bool,
}

impl<C: Connection> Lease<C> {
    #[inline]
    pub(super) fn new(
        grant: Grant<C>,
        label: Label,
        permit: Permit<CircuitBreaker>,
        started: Instant,
        queued: Millis,
    ) -> Self {
        let mut record = grant.tracker.record();
        (record.label, record.caller) = (label, Some(Caller::current()));
        drop(record);
        Self {
            grant: Some(grant),
            report: Report {
                permit: Some(permit),
                started,
            },
            held: None,
            queued,
            baseline: None,
            holds_commits: false,
            undo: None,
            is_concluded: false,
        }
    }

    /// Runs one statement so that the breaker sees it start and end. This is how a driver's own
    /// methods or executor are implemented on a lease.
    ///
    /// # Errors
    /// The driver's own, or a breaker's inside it if the statement is refused.
    pub async fn watch<'a, T>(
        &'a mut self,
        statement: Statement,
        run: impl FnOnce(&'a mut C) -> BoxFuture<'a, Result<T, C::Error>>,
    ) -> Result<T, C::Error> {
        if self.is_in_the_way(&statement) {
            Box::pin(self.make_way(statement)).await?;
        }
        let (connection, watch) = self.split(statement);
        watch.run(run(connection)).await
    }

    pub(super) fn grant(&self) -> &Grant<C> {
        self.grant.as_ref().expect(HELD)
    }

    pub(super) fn grant_mut(&mut self) -> &mut Grant<C> {
        self.grant.as_mut().expect(HELD)
    }

    pub(super) fn tracker(&self) -> &Arc<Tracker> {
        &self.grant().tracker
    }

    pub(super) fn session<T>(&self, access: impl FnOnce(&mut Session) -> T) -> T {
        self.tracker().session(access)
    }

    /// The timer for the next wait of a held connection.
    pub(super) fn next_timer(&mut self) -> Timer {
        self.held
            .as_mut()
            .map_or_else(|| Timer::new(None, None), Held::next_timer)
    }

    pub(super) fn split(&mut self, statement: Statement) -> (&mut C, Watch<'_, C>) {
        let (connection, tracker) = self.grant.as_mut().expect(HELD).parts();
        let held = self.held.as_mut().map(|held| (held, &mut self.report));
        (connection, Watch::new(tracker, held, statement))
    }

    /// Whether anything has to be sent or read ahead of `statement`.
    #[inline]
    pub(super) fn is_in_the_way(&self, statement: &Statement) -> bool {
        self.session(|session| {
            session.wire == Wire::Busy
                || session.tx == Tx::Shaken
                || self.needs_arming(session, statement)
        })
    }

    fn needs_arming(&self, session: &Session, statement: &Statement) -> bool {
        let lacks_baseline = session.traits.commits_implicitly
            && !statement.looks_back
            && self.baseline.is_none()
            && !session.is_read_only;
        matches!(session.tx, Tx::Open | Tx::Shaken)
            && !session.vouches_for(statement)
            && (session.witness == Witness::Due
                || (lacks_baseline && session.sent <= Sent::Vouched))
    }

    /// Sees to that, within the deadline of a held connection.
    pub(super) async fn make_way(&mut self, statement: Statement) -> Result<(), C::Error> {
        let (tracker, timer) = (
            self.tracker().clone(),
            self.held.as_mut().map(Held::next_timer),
        );
        let mut work = pin!(async {
            self.settle_down().await?;
            if self.session(|session| self.needs_arming(session, &statement)) {
                self.arm().await?;
            }
            Ok(())
        });
        let Some(timer) = timer else {
            return work.await;
        };
        let error = match timer.supervise(&tracker, work.as_mut()).await {
            Ok(Err(error)) if tracker.session(|session| session.is_usable()) => return Err(error),
            Ok(Err(_)) => tracker.session(|session| interrupted(session, session.trouble())),
            Ok(Ok(())) => return Ok(()),
            Err(cut) => tracker.session(|session| cut.into_error(session)),
        };
        Err(C::embed(tracker.tell(error))
            .expect("only a driver that can carry a breaker's error is held"))
    }

    /// Waits for abandoned statements, and finds out whether the transaction has survived an error,
    /// on an engine where the next statement would otherwise commit by itself.
    pub(super) async fn settle_down(&mut self) -> Result<(), C::Error> {
        if self.session(|session| {
            session.is_usable() && (session.wire == Wire::Busy || session.sent == Sent::Unseen)
        }) {
            self.grant_mut().drain().await?;
        }
        if !self.session(|session| session.tx == Tx::Shaken && session.is_usable()) {
            return Ok(());
        }
        // Otherwise it may lie under the caller's savepoints or be gone with DDL, and the commit checks it.
        let is_witness_alone = self
            .session(|session| session.witness == Witness::Set && session.sent <= Sent::Vouched);
        let (sql, fails_if_open) = match C::DIALECT.map(|dialect| &dialect.after_error) {
            // While commits are held, a new transaction follows at once, and only the witness can tell.
            Some(AfterError::FailsIfEnded(_)) if is_witness_alone => (RENEW_WITNESS, false),
            Some(AfterError::FailsIfEnded(sql)) => (*sql, false),
            Some(AfterError::FailsIfOpen(sql)) => (*sql, true),
            Some(AfterError::Aborts(_)) | None => return Ok(()),
        };
        let is_open = match self.grant_mut().ask(sql).await {
            Err(error) if !self.session(|session| session.is_usable()) => return Err(error),
            answer => answer.is_err() == fails_if_open,
        };
        let goes_on = is_open || Box::pin(self.may_have_committed()).await?;
        self.session(|session| session.tx = if goes_on { Tx::Open } else { Tx::Doomed });
        Ok(())
    }

    /// Whether it may have been DDL that ended the transaction, which is allowed. The commit then
    /// finds out whether any of it was rolled back.
    async fn may_have_committed(&mut self) -> Result<bool, C::Error> {
        let is_possible = self.session(|session| {
            session.witness == Witness::Set && session.sent > Sent::Vouched && !session.had_conflict
        });
        let audit = C::DIALECT.and_then(|dialect| dialect.audit.as_ref());
        let Some(audit) = audit.filter(|_| is_possible && !self.holds_commits) else {
            return Ok(false);
        };
        let Some(before) = self.baseline else {
            return Ok(true);
        };
        let after = (audit.read_counters)(&self.grant_mut().ask(audit.counters).await?);
        Ok(after.commits > before.commits)
    }

    /// Prepares to show afterwards what a statement that is not vouched for did to the transaction.
    pub(super) async fn arm(&mut self) -> Result<(), C::Error> {
        let Some(audit) = C::DIALECT.and_then(|dialect| dialect.audit.as_ref()) else {
            self.grant_mut().ask(SET_WITNESS).await?;
            self.session(|session| session.witness = Witness::Set);
            return Ok(());
        };
        self.session(|session| session.wear = session.wear.max(Wear::Altered));
        let sql = match self.holds_commits {
            true => &format!("{}; {}", audit.hold_commits, audit.counters),
            false => audit.counters,
        };
        match self.grant_mut().ask(sql).await {
            Ok(rows) => self.baseline = Some((audit.read_counters)(&rows)),
            Err(error) if !self.session(|session| session.is_usable()) => return Err(error),
            // A server that only speaks the protocol may lack the counters.
            Err(_) => {}
        }
        Ok(())
    }

    /// Sets the witness through `send`, where nothing can be awaited.
    pub(super) fn send_witness(tracker: &Tracker, send: impl FnOnce(&'static str) -> bool) {
        let is_due = |session: &mut Session| {
            session.witness == Witness::Due
                && matches!(session.tx, Tx::Open | Tx::Shaken)
                && (session.wire == Wire::Idle || (session.wire == Wire::Busy && C::PIPELINES))
        };
        if tracker.session(is_due) && send(SET_WITNESS) {
            tracker.session(|session| session.witness = Witness::Set);
        }
    }

    /// Ends the lease, and returns what was known of it.
    pub(super) fn end(mut self) -> Session {
        let session = self.session(|session| session.clone());
        self.release();
        session
    }

    /// Ends the lease without returning its connection.
    pub(super) fn into_grant(mut self) -> Grant<C> {
        self.note_effects();
        self.grant.take().expect(HELD)
    }

    /// Notes what may have been applied. A write that was left running has nobody else to report it.
    fn note_effects(&self) {
        let is_left_running = self.session(|session| {
            let may_commit = match session.tx {
                Tx::None | Tx::Unchecked => session.has_written,
                tx => tx == Tx::Committing,
            };
            note_effects(session) && may_commit && session.wire == Wire::Busy
        });
        if is_left_running && !self.is_concluded {
            self.tracker().note_unknown_outcome();
        }
    }

    /// Notes that the caller has the driver's own connection.
    fn expose(&self) {
        self.session(|session| {
            session.expose();
            if self.held.is_some() {
                note_effects(session);
            }
        });
    }

    fn release(&mut self) {
        if let Some(grant) = self.grant.take() {
            let held_for = || millis(self.report.started.elapsed());
            let patience = (self.queued > 0)
                .then(held_for)
                .filter(|&held_for| held_for < self.queued);
            release(
                grant,
                patience.map(|held_for| self.queued + held_for),
                self.undo,
            );
        }
    }
}

impl<C: Connection> Deref for Lease<C> {
    type Target = C::Raw;

    fn deref(&self) -> &C::Raw {
        let (connection, tracker) = (&self.grant().pooled().connection, self.tracker());
        if C::SENDS_SHARED {
            Self::send_witness(tracker, |sql| connection.send(sql));
            self.expose();
        }
        connection.raw()
    }
}

impl<C: Connection> DerefMut for Lease<C> {
    fn deref_mut(&mut self) -> &mut C::Raw {
        // What happens there says nothing about the database, and may take any time.
        if self.held.is_some() {
            self.report.permit = None;
        }
        let (connection, tracker) = self.grant_mut().parts();
        // After the server's error the witness would fail, and the caller's next statement would get that
        // failure. It counts as sent, so that the commit finds it missing.
        let has_failed = tracker.session(|session| session.failures != Failures::None);
        Self::send_witness(tracker, |sql| has_failed || connection.send_mut(sql));
        self.expose();
        self.grant_mut().parts().0.raw_mut()
    }
}

impl<C: Connection> fmt::Debug for Lease<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").finish_non_exhaustive()
    }
}

impl<C: Connection> Drop for Lease<C> {
    fn drop(&mut self) {
        if self.grant.is_some() {
            self.note_effects();
        }
        self.release();
    }
}
