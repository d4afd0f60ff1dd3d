//! Runs `before_acquire` on a caller's connection, and decides what follows when it does not approve.

use std::{pin::pin, sync::Arc, time::Duration};

use tokio::{
    sync::SemaphorePermit,
    time::{Instant, sleep, timeout_at},
};

use super::{
    backend::{Connection, Hook},
    lease::Lease,
    pool::{Pool, no_connection},
    rules::session::{Tx, Wear, Wire},
    tracker::Halt,
    watch::{Cut, Timer},
};
use crate::{
    breaker::{Permit, Waiting},
    cause::{Cause, CauseKind},
    error::BreakerError,
    retry::Attempts,
};

/// The pause between failures doubles from this to a fifth of the whole wait, as sqlx's does for
/// `after_connect`.
const FIRST_PAUSE: Duration = Duration::from_millis(10);

/// What came of the hook, if the caller need not give up at once.
pub enum Vetted {
    Approved,
    Refused,
    Failed(Cause),
}

impl<C: Connection> Lease<C> {
    /// Runs the hook. Unless that approves, the lease is only good for dropping.
    pub(super) async fn vet(&mut self, timer: Timer) -> Result<Vetted, BreakerError> {
        let (tracker, is_in_memory) = (self.tracker().clone(), self.grant().pooled().is_in_memory);
        // Unless the hook ends and approves, the connection is replaced. One that has to be kept is
        // at least rid of any transaction that the hook has left open.
        let before = self.session(|session| {
            let before = (session.wear, session.tx);
            session.wear = Wear::Stale;
            if is_in_memory {
                session.tx = Tx::Unchecked;
            }
            before
        });
        let answer = timer.supervise(&tracker, pin!(self.ask_hook())).await;
        let vetted = match answer {
            Ok(vetted) => vetted?,
            Err(Cut::Halt(Halt::Lost(cause))) => Vetted::Failed(cause),
            Err(Cut::Deadline(cause)) => return Err(no_connection(cause)),
            Err(Cut::Halt(Halt::Refused(error))) => return Err(error),
        };
        match vetted {
            Vetted::Approved => self.session(|session| (session.wear, session.tx) = before),
            _ => self.report.permit.iter_mut().for_each(Permit::withdraw),
        }
        Ok(vetted)
    }

    async fn ask_hook(&mut self) -> Result<Vetted, BreakerError> {
        let is_in_memory = self.grant().pooled().is_in_memory;
        let error = match self.grant_mut().run_hook(Hook::BeforeAcquire).await {
            Ok(true) => return Ok(Vetted::Approved),
            Ok(false) if !is_in_memory || self.grant_mut().replace_in_memory().await => {
                return Ok(Vetted::Refused);
            }
            Ok(false) => {
                let text = "before_acquire refused the only connection to an in-memory database";
                return Err(no_connection(Cause::new(CauseKind::Misconfigured, text)));
            }
            Err(error) => Cause::of(CauseKind::Failed, &error),
        };
        let service = self.tracker().vitals.breaker.name();
        tracing::warn!(target: "db_circuit_breaker", service, cause = %error, "before_acquire failed");
        let kind = self.session(|session| {
            if is_in_memory {
                // An I/O error is the hook's own here, and closing would destroy the database.
                session.wire = Wire::Idle;
            }
            match session.is_usable() {
                true => CauseKind::Misconfigured,
                false => CauseKind::ConnectionLost,
            }
        });
        let cause = Cause::new(kind, format_args!("before_acquire failed: {error}"));
        match is_in_memory {
            // The connection is kept, so the caller would only get it again.
            true => Err(no_connection(cause)),
            false => Ok(Vetted::Failed(cause)),
        }
    }
}

/// One caller's search for a connection that the hook approves.
#[derive(Default)]
pub struct Search<'a> {
    latest_failure: Option<Cause>,
    pause: Duration,
    seat: Option<SemaphorePermit<'a>>,
}

impl<'a> Search<'a> {
    /// Returns the lease if the hook approves, and otherwise `None` once it is time to try another.
    pub async fn offer<C: Connection>(
        &mut self,
        pool: &'a Arc<Pool<C>>,
        mut lease: Lease<C>,
        attempts: &Attempts<'_>,
    ) -> Result<Option<Lease<C>>, BreakerError> {
        let timer = Timer::new(attempts.deadline, attempts.limit);
        let cause = match lease.vet(timer).await {
            Ok(Vetted::Approved) => return Ok(Some(lease)),
            Ok(Vetted::Refused) => return Ok(None),
            Ok(Vetted::Failed(cause)) => cause,
            Err(error) => return Err(self.explain_wait().map_or(error, no_connection)),
        };
        drop(lease);
        if self.latest_failure.replace(cause.clone()).is_none() {
            return Ok(None);
        }
        let _waiting = Waiting::join(&pool.vitals.breaker)?;
        tokio::select! {
            () = pool.close_event() => Ok(None),
            may_go_on = self.back_off(pool, attempts) => match may_go_on {
                Some(()) => Ok(None),
                None => Err(no_connection(cause)),
            },
        }
    }

    /// Each failure costs a login. sqlx bounds those by pausing in a slot of the pool. A seat does
    /// the same, and leaves the slots to the callers whose hook works.
    async fn back_off<C: Connection>(
        &mut self,
        pool: &'a Pool<C>,
        attempts: &Attempts<'_>,
    ) -> Option<()> {
        let limit = pool.connector.backend.limits().connect_timeout;
        let end = (attempts.deadline).or_else(|| attempts.began.checked_add(limit))?;
        if self.seat.is_none() {
            let seat = timeout_at(end, pool.retry_seats.acquire()).await;
            self.seat = Some(seat.ok()?.ok()?);
        }
        self.pause = (self.pause * 2)
            .min((end - attempts.began) / 5)
            .max(FIRST_PAUSE);
        if Instant::now() + self.pause >= end {
            return None;
        }
        sleep(self.pause).await;
        Some(())
    }

    /// The hook's error, if that is why the caller was still waiting.
    pub fn explain_wait(&self) -> Option<Cause> {
        let failure = self.latest_failure.clone();
        failure.filter(|cause| cause.kind() == CauseKind::Misconfigured)
    }
}
