//! One database call from admission to result, with its retries.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::Instant;

use super::{
    call_error::CallError,
    checkout::{NoConnection, checkout},
    engine::{Fault, FaultKind},
    link::Link,
    probe::within,
    source::{Session, Source, SqlSession},
    trace::{Seen, Trace, Verdict},
    transaction::{self, NotCommitted, TransactionOptions},
    unseen,
    watch::Watch,
};
use crate::{
    breaker::{CircuitBreaker, Permit},
    cause::{Cause, CauseKind, chain},
    error::{BreakerError, Error},
    retry::{Attempts, CallOptions, Setback},
};

/// What the caller has said about running the closure twice.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Intent {
    Once,
    Idempotent,
    Read,
}

pub struct Run<'a, P> {
    link: &'a Arc<Link>,
    pool: &'a P,
    is_bound: bool,
    has_lost_connection: bool,
    pub limit: Option<Duration>,
    pub attempts: Attempts<'a>,
}

struct Failed<E> {
    error: Error<E>,
    /// `Some` if another attempt would be safe and might help.
    setback: Option<Setback>,
}

impl<E> From<BreakerError> for Failed<E> {
    fn from(error: BreakerError) -> Self {
        Self { error: error.into(), setback: None }
    }
}

impl<'a, P: Source> Run<'a, P> {
    pub fn new(link: &'a Arc<Link>, pool: &'a P, options: CallOptions) -> Self {
        let limit = options.limit(&link.breaker);
        let attempts = Attempts::new(&link.breaker, CallOptions { deadline: Some(limit), ..options });
        Self { link, pool, is_bound: true, has_lost_connection: false, limit, attempts }
    }

    /// For a pool that comes with the call, and need not be the one that came with the last.
    pub fn unbound(link: &'a Arc<Link>, pool: &'a P) -> Self {
        // In an outage, a pool that replaces the old one may be the only one that works.
        if !link.is_bound() || link.breaker.0.probes.is_running() {
            link.bind(pool);
        }
        Self { is_bound: false, ..Self::new(link, pool, CallOptions::default()) }
    }

    /// Admits the call and gets its connection. Nothing has been sent yet, so failures are retried.
    pub async fn lease<B: AsRef<CircuitBreaker>>(
        &mut self,
        breaker: impl Fn() -> B,
    ) -> Result<(Permit<B>, P::Connection), BreakerError> {
        loop {
            let mut permit = self.attempts.admit(&breaker).await?;
            let (cause, counts, may_retry) =
                match checkout(self.link, self.pool, self.is_bound, self.attempts.deadline).await {
                    Ok(connection) => return Ok((permit, connection)),
                    Err(NoConnection::Refused(error)) => {
                        permit.withdraw();
                        drop(permit);
                        if error.rejection().is_some() && self.attempts.await_recovery().await? {
                            continue;
                        }
                        return Err(error);
                    }
                    Err(NoConnection::TimedOut(cause)) => (cause, true, false),
                    Err(NoConnection::Failed(miss)) => {
                        let kind = miss.cause.kind();
                        let lasts = matches!(
                            kind,
                            CauseKind::LoginRejected | CauseKind::Misconfigured | CauseKind::Closed
                        );
                        (miss.cause, miss.counts && kind != CauseKind::Closed, !lasts)
                    }
                };
            if counts {
                permit.fail(cause.clone(), Duration::ZERO);
            }
            drop(permit);
            if !(may_retry && self.attempts.again(Setback::FAILURE).await) {
                return Err(BreakerError::Unavailable(cause));
            }
        }
    }

    pub async fn execute<T, E: CallError<K>, K>(
        mut self,
        work: impl AsyncFnOnce(&mut P::Connection) -> Result<T, E>,
    ) -> Result<T, Error<E>> {
        self.attempt(Intent::Once, work).await.map_err(|failed| failed.error)
    }

    pub async fn repeat<T, E: CallError<K>, K>(
        mut self,
        intent: Intent,
        work: impl AsyncFnOnce(&mut P::Connection) -> Result<T, E> + Clone,
    ) -> Result<T, Error<E>> {
        let mut earlier = None;
        loop {
            let Failed { error, setback } = match self.attempt(intent, work.clone()).await {
                Ok(value) => return Ok(value),
                Err(failed) => failed,
            };
            // That a later attempt applied nothing says nothing about an earlier one.
            let applied_nothing = error.breaker_error().is_some_and(|error| !error.is_outcome_unknown());
            let error = earlier.filter(|_| applied_nothing && intent == Intent::Idempotent).unwrap_or(error);
            if !self.goes_again(setback).await {
                return Err(error);
            }
            earlier = Some(error);
        }
    }

    /// A statement that kills its session does so on each attempt, and must not make a streak alone.
    fn conclude(&mut self, trace: &Trace, permit: &mut Permit<&CircuitBreaker>, started: Instant) {
        let is_lost =
            trace.saw(Seen::DEAD) && trace.fault().is_some_and(|fault| fault.kind == FaultKind::Lost);
        if is_lost && std::mem::replace(&mut self.has_lost_connection, true) {
            trace.judge(Verdict::Ignored);
        }
        trace.conclude(permit, started.elapsed());
    }

    async fn goes_again(&mut self, setback: Option<Setback>) -> bool {
        match setback {
            Some(setback) => self.attempts.again(setback).await,
            None => false,
        }
    }

    async fn attempt<T, E: CallError<K>, K>(
        &mut self,
        intent: Intent,
        work: impl AsyncFnOnce(&mut P::Connection) -> Result<T, E>,
    ) -> Result<T, Failed<E>> {
        let link = self.link;
        let (mut permit, mut connection) = self.lease(|| &link.breaker).await?;
        let (trace, started) = (connection.trace().clone(), Instant::now());
        if intent == Intent::Read {
            trace.mark(Seen::REFUSE_WRITES);
        }
        let ended = {
            let body = pin!(async {
                let result = work(&mut connection).await;
                if result.as_ref().is_err_and(|error| !explains(&connection, error)) {
                    Box::pin(ping(&mut connection)).await;
                }
                trace.mark(Seen::RETURNED);
                result
            });
            Watch::new(link, self.attempts.deadline).supervise(&trace, self.limit, body).await
        };
        if ended.is_err() {
            Box::pin(acquit_if_idle(&mut connection, self.limit)).await;
        }
        self.conclude(&trace, &mut permit, started);

        let cut_off = |cause| match intent != Intent::Read && trace.saw(Seen::SENT | Seen::RAW) {
            true => BreakerError::OutcomeUnknown(cause),
            false => BreakerError::Unavailable(cause),
        };
        match ended.map_err(cut_off)? {
            Ok(_) if trace.saw(Seen::WRITE_AFTER_OWN_BEGIN) && !trace.saw(Seen::RAW) => {
                let cause = Cause::new(CauseKind::Misconfigured, "the closure sent BEGIN and never COMMIT");
                Err(BreakerError::OutcomeUnknown(cause).into())
            }
            Ok(value) => Ok(value),
            Err(error) => Err(explain(&trace, error, intent == Intent::Read, cut_off)),
        }
    }
}

impl<P: Source<Connection: SqlSession>> Run<'_, P> {
    pub async fn transaction<T, E, K>(
        mut self,
        options: TransactionOptions,
        work: impl AsyncFnOnce(&mut P::Connection) -> Result<T, E> + Clone,
    ) -> Result<T, Error<E>>
    where
        E: CallError<K> + From<<P::Connection as SqlSession>::DriverError>,
    {
        loop {
            match self.attempt_transaction(options, work.clone()).await {
                Ok(value) => return Ok(value),
                Err(Failed { error, setback }) if !self.goes_again(setback).await => return Err(error),
                Err(_) => {}
            }
        }
    }

    async fn attempt_transaction<T, E, K>(
        &mut self,
        options: TransactionOptions,
        work: impl AsyncFnOnce(&mut P::Connection) -> Result<T, E>,
    ) -> Result<T, Failed<E>>
    where
        E: CallError<K> + From<<P::Connection as SqlSession>::DriverError>,
    {
        let (link, dialect) = (self.link, P::Connection::DIALECT);
        let (mut permit, mut connection) = self.lease(|| &link.breaker).await?;
        let (trace, started) = (connection.trace().clone(), Instant::now());
        let (mut receipt, mut value) = (None, None);
        let takes_baseline = dialect.commits_implicitly
            && !options.read_only
            && link.baselines.is_due(self.pool.status().max_size);
        let ended = {
            let body = pin!(async {
                let driver = |error| Error::Call(E::from(error));
                if takes_baseline {
                    unseen::take_baseline(&mut connection).await.map_err(driver)?;
                }
                let (first, last) = options.receipt_queries(dialect);
                let statement = (dialect.begin)(options.isolation, options.read_only);
                receipt = transaction::begin(&mut connection, &statement, options.read_only, first)
                    .await
                    .map_err(driver)?;
                match work(&mut connection).await {
                    Ok(output) => value = Some(output),
                    Err(error) => {
                        explains(&connection, &error);
                        // It also shows whether the connection is lost; that is noted in the trace.
                        let _ = transaction::rollback(&mut connection).await;
                        return Err(Error::Call(error));
                    }
                }
                if let Some(query) = last.filter(|_| !trace.saw(Seen::ERROR)) {
                    // If this fails, so does the commit, which says why.
                    receipt = connection.control(query).await.ok().flatten();
                }
                transaction::commit(&mut connection).await.map_err(|failure| match failure {
                    NotCommitted::Declined(error) => driver(error),
                    NotCommitted::Other(error) => error.into(),
                })
            });
            Watch::new(link, self.attempts.deadline).supervise(&trace, self.limit, body).await
        };
        if ended.is_err() {
            Box::pin(acquit_if_idle(&mut connection, self.limit)).await;
        }
        self.conclude(&trace, &mut permit, started);
        connection.mind_transaction();
        if trace.saw(Seen::RAW) && trace.implicit_commits.load(Relaxed) > 0 {
            link.baselines.note_needed();
        }

        let has_escaped = trace.may_have_escaped(dialect);
        let may_have_committed = (has_escaped || trace.saw(Seen::COMMITTING)) && !options.read_only;
        let cut_off = |cause| match may_have_committed {
            true => BreakerError::OutcomeUnknown(cause),
            false => BreakerError::Unavailable(cause),
        };
        let mut failed = match ended.map_err(cut_off)? {
            Ok(()) => return Ok(value.expect("the closure's value is stored before the commit")),
            Err(Error::Call(error)) => explain(&trace, error, true, cut_off),
            Err(Error::Breaker(error)) => match trace.fault().filter(Fault::ends_session) {
                Some(fault) => Failed { error: cut_off(fault.cause).into(), setback: Some(Setback::FAILURE) },
                None => Failed {
                    error: error.into(),
                    setback: trace.saw(Seen::CONFLICT).then_some(Setback::Conflict),
                },
            },
        };
        if !may_have_committed {
            return Err(failed);
        }
        // The closure's or a conflict's own error would tell the caller that all was undone.
        if failed.setback.take() == Some(Setback::Conflict) || trace.is_split() {
            let text = format_args!(
                "part of the transaction may have committed, and the rest did not: {}",
                trace.doom()
            );
            return Err(cut_off(Cause::new(CauseKind::Failed, text)).into());
        }
        let (only_reply_is_missing, cause) = (trace.saw(Seen::DEAD) && !has_escaped, trace.doom());
        drop((permit, connection, trace));
        if let Some((receipt, value)) = receipt.zip(value).filter(|_| only_reply_is_missing) {
            match transaction::settle(link, self.pool, &receipt, self.attempts.remaining()).await {
                Some(true) => return Ok(value),
                Some(false) => {
                    failed = Failed {
                        error: BreakerError::Unavailable(cause).into(),
                        setback: Some(Setback::FAILURE),
                    };
                }
                None => {}
            }
        }
        Err(failed)
    }
}

/// Notes what the closure's error says about statements that ran unseen. False if it leaves open
/// whether the connection still works.
fn explains<S: Session, K>(connection: &S, error: &impl CallError<K>) -> bool {
    let (trace, error) = (connection.trace(), error.as_std_error());
    let mut explained = true;
    if trace.saw(Seen::RAW) && !trace.saw(Seen::DEAD) {
        // A lost connection in the chain may be another one that the closure used.
        let fault = error.into_iter().flat_map(chain).find_map(|error| connection.diagnose(error));
        match fault.filter(|fault| !fault.ends_session()) {
            Some(fault) => trace.note_fault(fault),
            None => explained = false,
        }
    }
    if let Some(error) = error {
        trace.apply_classifier(error);
    }
    explained
}

async fn ping<S: Session>(connection: &mut S) {
    let limit = connection.trace().link.patience();
    match within(limit, "checking the connection", connection.ping()).await {
        // It may only be busy with a statement that the closure gave up on.
        Err(fault) if fault.cause.kind() == CauseKind::TimedOut => connection.trace().mark(Seen::DIRTY),
        Err(fault) => connection.trace().note_fault(fault),
        Ok(()) => {}
    }
}

/// A call that ran out of time on the driver's own connection may have been waiting for something
/// else. If so, the connection answers at once.
async fn acquit_if_idle<S: Session>(connection: &mut S, limit: Option<Duration>) {
    let trace = connection.trace().clone();
    if trace.saw(Seen::RAW) && !trace.saw(Seen::DEAD) && !trace.has_unfinished() {
        let moment = trace.link.patience().min(limit.unwrap_or(Duration::MAX)) / 10;
        if within(moment, "the ping", connection.ping()).await.is_ok() {
            trace.judge(Verdict::Ignored);
        }
    }
}

/// Turns the closure's error into the caller's. `is_undone` if a failure left nothing applied.
fn explain<E>(
    trace: &Trace,
    error: E,
    is_undone: bool,
    cut_off: impl Fn(Cause) -> BreakerError,
) -> Failed<E> {
    match (trace.fault(), trace.refusal()) {
        (Some(fault), _) if fault.ends_session() => {
            Failed { error: cut_off(fault.cause).into(), setback: Some(Setback::FAILURE) }
        }
        (Some(fault), _) if fault.kind == FaultKind::Broken && is_undone => cut_off(fault.cause).into(),
        // Another statement of the call may have written, which the refusal would deny.
        (_, Some(refusal)) => match cut_off(Cause::new(CauseKind::Failed, &refusal)) {
            unknown if unknown.is_outcome_unknown() => unknown.into(),
            _ => refusal.into(),
        },
        _ => Failed {
            error: Error::Call(error),
            setback: trace.saw(Seen::CONFLICT).then_some(Setback::Conflict),
        },
    }
}
