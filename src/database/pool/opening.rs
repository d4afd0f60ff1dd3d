//! Runs a check or a login apart from any caller, and puts its connection in the pool.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
    task::{Context, Waker},
};

use futures_util::{
    FutureExt,
    future::{AbortRegistration, Abortable},
};

use super::{
    Pool,
    connector::{Miss, Pooled},
    state::Step,
    view::Closed,
};
use crate::{
    cause::{Cause, CauseKind},
    database::{
        backend::{Connection, Limits},
        rules::supply::{OpeningId, Way},
    },
};

pub enum Source<C> {
    Idle(Box<Pooled<C>>),
    /// With a connection, only its set-up is left to do.
    Login(Option<C>),
    /// The backend's own pool, which is expected to go this way.
    Lender {
        way: Way,
        must_check: bool,
        is_full: bool,
    },
}

impl<C> Source<C> {
    pub fn way(&self) -> Way {
        match self {
            Self::Idle(_) => Way::Check,
            Self::Login(_) => Way::Login,
            Self::Lender { way, .. } => *way,
        }
    }
}

pub struct Task<C> {
    pub id: OpeningId,
    pub source: Source<C>,
    pub registration: AbortRegistration,
    pub limits: Limits,
}

/// Reports to the pool when it is dropped, so that no slot is lost however the opening ends.
struct Report<C: Connection> {
    pool: Weak<Pool<C>>,
    id: OpeningId,
    epoch: u64,
    revision: u64,
    result: Option<Result<Box<Pooled<C>>, Miss>>,
}

pub fn start<C: Connection>(
    pool: &Arc<Pool<C>>,
    Task {
        id,
        source,
        registration,
        limits,
    }: Task<C>,
) {
    let report = Report {
        pool: Arc::downgrade(pool),
        id,
        epoch: pool.vitals.epoch(),
        revision: pool.connector.revision(),
        result: None,
    };
    let Ok(runtime) = tokio::runtime::Handle::try_current() else {
        return;
    };
    pool.connector.runtimes.note(&runtime);
    let connector = pool.connector.clone();
    let open = async move {
        match source {
            Source::Lender { must_check, .. } => connector.borrow(must_check).await,
            Source::Idle(pooled) => Box::pin(connector.check(pooled)).await,
            Source::Login(login) => Box::pin(connector.open(login, limits))
                .await
                .map_err(Miss::Login),
        }
    };
    let mut task = Box::pin(async move {
        let mut report = report;
        let panicked = |_| {
            Err(Miss::Login(Cause::of_hook(
                CauseKind::Misconfigured,
                "connecting panicked",
            )))
        };
        let ended = Abortable::new(AssertUnwindSafe(open).catch_unwind(), registration).await;
        report.result = ended.ok().map(|result| result.unwrap_or_else(panicked));
    });
    // A pool that has a connection ready gives it at once, which needs no task.
    let cx = &mut Context::from_waker(Waker::noop());
    if !pool.connector.is_lender || task.as_mut().poll(cx).is_pending() {
        runtime.spawn(task);
    }
}

impl<C: Connection> Drop for Report<C> {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else {
            return;
        };
        let now = pool.vitals.now();
        pool.update(now, |state, steps| {
            match (state.supply.finish(self.id), self.result.take()) {
                (None, Some(Ok(pooled))) => steps.push(Step::Close(pooled)),
                (None, _) => {}
                (Some(opening), Some(Ok(mut pooled))) => {
                    if opening.way == Way::Login {
                        state.supply.note_login(opening.since, now);
                        state.login_failure = None;
                        // However short its life, a caller who is waiting now gets it.
                        pooled.expires = pooled.expires.max(now + 1);
                    }
                    // However long it took, it is not checked a second time.
                    (pooled.answered_at, pooled.vetted) = (now, pool.vitals.losses());
                    state.shelve(&pool, pooled, now, steps);
                }
                (Some(_), Some(Err(Miss::Check { vetted }))) => {
                    pool.vitals.note_closed(Closed::Lost);
                    if vetted == pool.vitals.losses() {
                        pool.vitals.note_loss(vetted);
                    }
                }
                // The pool has moved to another host meanwhile.
                (Some(_), Some(Err(Miss::Login(_)))) if self.epoch != pool.vitals.epoch() => {}
                (Some(_), Some(Err(Miss::Login(_))))
                    if self.revision != pool.connector.revision() =>
                {
                    state.supply.note_failed_login(now)
                }
                (Some(_), Some(Err(Miss::Login(cause)))) => {
                    state.note_failed_login(&pool, cause, now, steps)
                }
                // Its runtime has ended. The pause keeps another from being started and dropped at once.
                (Some(_), None) => state.supply.note_failed_login(now),
            }
        });
    }
}
