//! One call from admission to result: the only attempt, and the only retry loop.

use std::{pin::pin, sync::Arc};

use tracing::Instrument;

use super::{
    acquire::{Origin, acquire},
    backend::{Connection, FaultKind},
    call_error::CallError,
    engine::Dialect,
    experience::Experience,
    label::Site,
    lease::Lease,
    pool::Pool,
    rules::{
        fate::{Fate, fate},
        fault::Fault,
        session::{Holder, Sent, Session, Tx, Wire},
        timing::{SETTLE_GRACE, SETTLE_LIMIT},
    },
    tracker::Halt,
    transaction::{self, NotCommitted, Opening, TransactionOptions},
    watch::{Cut, Timer, doomed, interrupted},
};
use crate::{
    cause::{Cause, CauseKind, chain},
    error::{BreakerError, Error},
    retry::{Attempts, CallOptions, Setback},
};

/// A statement that takes its server down does so each time that it is sent.
const MOST_LOSSES: u32 = 2;

/// What the caller has said about its closure.
pub enum Intent<C: Connection, E> {
    Once,
    Idempotent,
    Read,
    /// With the way to make the caller's error from the driver's.
    Transaction(TransactionOptions, fn(C::Error) -> E),
}

pub struct Call<'a, C: Connection> {
    pub pool: &'a Arc<Pool<C>>,
    pub experience: &'a Experience,
    pub options: CallOptions,
    pub origin: Origin,
    pub site: Site,
    /// The handle asks for the server to refuse writes.
    pub is_read_only: bool,
}

struct Failed<E> {
    error: Error<E>,
    /// `Some` if another attempt would be safe and might help.
    setback: Option<Setback>,
    /// It was a read, and the server has now refused it as a write.
    was_a_write: bool,
}

impl<E> From<BreakerError> for Failed<E> {
    fn from(error: BreakerError) -> Self {
        Self {
            error: error.into(),
            setback: None,
            was_a_write: false,
        }
    }
}

/// How far one attempt got.
struct Progress<C: Connection, T, E> {
    /// What the closure returned.
    result: Option<Result<T, E>>,
    /// The driver's error for a BEGIN or a COMMIT that the server declined.
    declined: Option<C::Error>,
    receipt: Option<Vec<String>>,
    left_transaction_open: bool,
}

impl<C: Connection> Call<'_, C> {
    /// Runs the closures that `work` makes, one for each attempt.
    pub fn run<T, E: CallError<K>, K, W>(
        mut self,
        intent: Intent<C, E>,
        work: impl FnMut() -> W,
    ) -> impl Future<Output = Result<T, Error<E>>>
    where
        W: AsyncFnOnce(&mut Lease<C>) -> Result<T, E>,
    {
        let method = match intent {
            Intent::Once => "execute",
            Intent::Idempotent => "execute_idempotent",
            Intent::Read => "read",
            Intent::Transaction(..) => "transaction",
        };
        self.origin = self.origin.at(self.site, method);
        let span = self.origin.label.span(&self.pool.vitals.breaker);
        self.run_in_span(intent, work).instrument(span)
    }

    /// The same for a call that has its label and its span already.
    pub async fn run_in_span<T, E: CallError<K>, K, W>(
        self,
        intent: Intent<C, E>,
        mut work: impl FnMut() -> W,
    ) -> Result<T, Error<E>>
    where
        W: AsyncFnOnce(&mut Lease<C>) -> Result<T, E>,
    {
        let mut attempts = Attempts::new(&self.pool.vitals.breaker, self.options);
        let (mut losses, mut earlier) = (0, None::<Error<E>>);
        loop {
            let transaction = match intent {
                Intent::Transaction(options, _) => Some(options),
                // A read that turns out to write must not do so twice, so the server sees to that.
                _ if self.is_read_only || (matches!(intent, Intent::Read) && earlier.is_some()) => {
                    C::DIALECT.map(|_| TransactionOptions {
                        isolation: None,
                        read_only: true,
                    })
                }
                _ => None,
            };
            let Failed {
                error,
                setback,
                was_a_write,
            } = match self
                .attempt(&mut attempts, &intent, transaction, work())
                .await
            {
                Ok(value) => return Ok(value),
                Err(failed) => failed,
            };
            let applied_nothing = error
                .breaker_error()
                .is_some_and(|error| !error.is_outcome_unknown());
            let error = match earlier.take() {
                // That this attempt applied nothing says nothing about an earlier one.
                Some(earlier) if earlier.is_outcome_unknown() && applied_nothing => earlier,
                Some(_) if was_a_write && losses > 0 && !self.is_read_only => {
                    let text =
                        "a call that is declared a read writes, and its first attempt was cut off";
                    BreakerError::OutcomeUnknown(Cause::new(CauseKind::Misconfigured, text)).into()
                }
                _ => error,
            };
            losses += u32::from(setback == Some(Setback::Loss));
            match setback.filter(|_| losses < MOST_LOSSES && !matches!(intent, Intent::Once)) {
                Some(setback) if Box::pin(attempts.again(setback)).await => earlier = Some(error),
                _ => {
                    if error.is_outcome_unknown() {
                        self.note_unknown_outcome();
                    }
                    return Err(error);
                }
            }
        }
    }

    async fn attempt<T, E: CallError<K>, K>(
        &self,
        attempts: &mut Attempts<'_>,
        intent: &Intent<C, E>,
        transaction: Option<TransactionOptions>,
        work: impl AsyncFnOnce(&mut Lease<C>) -> Result<T, E>,
    ) -> Result<T, Failed<E>> {
        let transaction = transaction
            .map(|options| {
                C::DIALECT
                    .map(|dialect| (options, dialect))
                    .ok_or_else(no_transactions)
            })
            .transpose()?;
        let mut lease = acquire(self.pool, attempts, self.origin).await?;
        let tracker = lease.tracker().clone();
        let mut progress = Progress {
            result: None,
            declined: None,
            receipt: None,
            left_transaction_open: false,
        };
        let cut = {
            let body = pin!(async {
                if let Some((options, dialect)) = transaction
                    && let Err(error) = Box::pin(self.begin(&mut lease, options, dialect)).await
                {
                    return progress.declined = Some(error);
                }
                lease.session(|session| {
                    (session.holder, session.is_declared_read) =
                        (Holder::Closure, matches!(intent, Intent::Read));
                });
                let result = work(&mut lease).await;
                let is_unchecked = lease.session(|session| {
                    session.holder = Holder::Caller;
                    // Without transactions, only an error leaves something to find out.
                    if C::DIALECT.is_none() && result.is_ok() {
                        session.tx = Tx::None;
                        session.answered_at = Some(tracker.vitals.now());
                        tracker.vitals.answered.note(tracker.vitals.now());
                    }
                    session.tx == Tx::Unchecked
                });
                let is_explained = result
                    .as_ref()
                    .is_err_and(|error| note_error(&lease, error));
                progress.result = Some(result);
                if let Some((_, dialect)) = transaction {
                    Box::pin(self.end(&mut lease, dialect, &mut progress)).await;
                } else if is_unchecked && !is_explained {
                    progress.left_transaction_open = Box::pin(is_left_open(&mut lease)).await;
                }
            });
            Timer::new(attempts.deadline, attempts.limit)
                .supervise(&tracker, body)
                .await
                .err()
        };
        lease.report.make(&tracker);
        lease.is_concluded = true;
        match (transaction, progress.result) {
            // The check ran out of time, so what was acknowledged may yet be rolled back.
            (None, Some(Ok(_))) if matches!(cut, Some(Cut::Deadline(_))) => {
                Err(conclude::<T, E>(&tracker.record().session, None, cut))
            }
            (None, Some(Ok(value))) if !progress.left_transaction_open => Ok(value),
            (None, result) => {
                let failed = conclude(&tracker.record().session, result, cut);
                // The closure's own error then carries the breaker's.
                let is_carried = failed.error.call_error().is_some() && failed.setback.is_none();
                if is_carried && tracker.record().has_unknown_outcome {
                    self.note_unknown_outcome();
                }
                Err(failed)
            }
            (Some((_, dialect)), result) => {
                progress.result = result;
                Box::pin(self.conclude_transaction(lease, dialect, attempts, intent, progress, cut))
                    .await
            }
        }
    }

    fn note_unknown_outcome(&self) {
        let breaker = &self.pool.vitals.breaker;
        self.origin.label.note_unknown_outcome(breaker, None);
    }

    async fn begin(
        &self,
        lease: &mut Lease<C>,
        options: TransactionOptions,
        dialect: &Dialect,
    ) -> Result<(), C::Error> {
        let opening = Opening {
            statement: (dialect.begin)(options.isolation, options.read_only),
            read_only: options.read_only,
            needs_proof: true,
            site: self.site,
            experience: self.experience,
        };
        transaction::begin(lease, dialect, opening).await
    }

    async fn end<T, E>(
        &self,
        lease: &mut Lease<C>,
        dialect: &Dialect,
        progress: &mut Progress<C, T, E>,
    ) {
        lease.session(|session| self.experience.note(self.site, session));
        if matches!(progress.result, Some(Err(_))) {
            lease.session(Session::doom);
            return transaction::roll_back_for_proof(lease, dialect).await;
        }
        let receipt = Some((&mut progress.receipt, self.experience));
        if let Err(NotCommitted::Declined(error)) =
            transaction::commit(lease, dialect, receipt).await
        {
            progress.declined = Some(error);
        }
    }

    async fn conclude_transaction<T, E>(
        &self,
        lease: Lease<C>,
        dialect: &Dialect,
        attempts: &Attempts<'_>,
        intent: &Intent<C, E>,
        progress: Progress<C, T, E>,
        cut: Option<Cut>,
    ) -> Result<T, Failed<E>> {
        let Progress {
            result,
            declined,
            receipt,
            ..
        } = progress;
        let mut session = lease.end();
        if fate(&session) == Fate::Unknown
            && (!session.is_usable() || (cut.is_some() && session.tx != Tx::Committing))
        {
            if session.tx == Tx::Committing {
                crate::effects::note();
            }
            let limit = attempts
                .remaining()
                .unwrap_or(SETTLE_LIMIT)
                .clamp(SETTLE_GRACE, SETTLE_LIMIT);
            transaction::settle(self.pool, dialect, &mut session, receipt.as_deref(), limit).await;
        }
        let fate = fate(&session);
        if fate != Fate::NotApplied {
            crate::effects::note();
        }
        let error = match (result, declined, cut, intent) {
            (Some(Ok(value)), ..) if session.tx == Tx::Committed => return Ok(value),
            (_, _, Some(Cut::Deadline(cause)), _) if fate != Fate::NotApplied => {
                return Err(BreakerError::OutcomeUnknown(cause).into());
            }
            // The closure's own error would tell the caller that all was undone.
            _ if fate != Fate::NotApplied => {
                return Err(BreakerError::OutcomeUnknown(transaction::torn(&session)).into());
            }
            _ if session.wire == Wire::Dead => interrupted(&session, session.trouble()).into(),
            (Some(Err(error)), ..) => Error::Call(error),
            (_, _, Some(cut), _) => return Err(cut.into_error(&session).into()),
            (_, Some(error), _, Intent::Transaction(_, lift)) => Error::Call(lift(error)),
            _ => doomed(&session).into(),
        };
        let was_a_write = session
            .fault
            .as_ref()
            .is_some_and(|fault| fault.kind == FaultKind::ReadOnly);
        Err(Failed {
            error,
            setback: setback(&session),
            was_a_write: was_a_write && matches!(intent, Intent::Read),
        })
    }
}

fn no_transactions() -> BreakerError {
    BreakerError::Unavailable(Cause::new(
        CauseKind::Misconfigured,
        "this kind of pool has no transactions",
    ))
}

fn setback(session: &Session) -> Option<Setback> {
    if session.wire == Wire::Dead {
        Some(Setback::Loss)
    } else {
        session.had_conflict.then_some(Setback::Conflict)
    }
}

/// Says how a call that was no transaction failed.
fn conclude<T, E>(session: &Session, result: Option<Result<T, E>>, cut: Option<Cut>) -> Failed<E> {
    // A read is run again under the server's own guard, which a batch or a procedure can step out of.
    let is_harmless = session.is_declared_read && !session.has_sent_batch;
    let cut_off = |cause| match is_harmless {
        true => BreakerError::Unavailable(cause),
        false => interrupted(session, cause),
    };
    let error = match (result, cut) {
        (Some(Ok(_)), _) => return left_open().into(),
        _ if session.wire == Wire::Dead => cut_off(session.trouble()).into(),
        (Some(Err(error)), _) => Error::Call(error),
        (None, Some(Cut::Halt(Halt::Refused(error)))) => return error.into(),
        (None, Some(Cut::Deadline(cause) | Cut::Halt(Halt::Lost(cause)))) => {
            return cut_off(cause).into();
        }
        (None, None) => unreachable!("the closure has either returned or been cut off"),
    };
    let setback = setback(session).filter(|_| is_harmless || !session.is_declared_read);
    Failed {
        error,
        setback,
        was_a_write: false,
    }
}

pub fn left_open() -> BreakerError {
    let text = "the call left a transaction open, which has been rolled back; use `transaction` or `begin`";
    BreakerError::OutcomeUnknown(Cause::new(CauseKind::Misconfigured, text))
}

/// Asks the server whether the caller has left a transaction open. If the connection is lost, what was
/// acknowledged stands, as it would with sqlx.
pub async fn is_left_open<C: Connection>(lease: &mut Lease<C>) -> bool {
    let (grant, is_usable) = (lease.grant_mut(), |session: &mut Session| {
        session.is_usable()
    });
    if !grant.tracker.session(is_usable) || grant.drain().await.is_err() {
        return false;
    }
    let is_open = match C::DIALECT {
        Some(_) => grant.is_in_transaction().await,
        None => grant.ping().await.map(|()| false),
    };
    if matches!(is_open, Ok(false)) {
        lease.session(|session| session.tx = Tx::None);
    }
    is_open.unwrap_or(false)
}

/// Notes what the closure's error says about statements that ran unseen. False if it leaves open
/// whether the connection still works.
fn note_error<C: Connection, K>(lease: &Lease<C>, error: &impl CallError<K>) -> bool {
    let (tracker, error) = (lease.tracker(), error.as_std_error());
    let mut is_explained = true;
    if tracker.session(|session| session.sent == Sent::Unseen && session.is_usable()) {
        let diagnose = |error| Some(Fault::new(C::diagnose(error)?, error));
        // A lost connection in the chain may be another one that the closure used.
        match error
            .into_iter()
            .flat_map(chain)
            .find_map(diagnose)
            .filter(|fault| !fault.ends_session())
        {
            Some(fault) => tracker.note_fault(fault),
            None => is_explained = false,
        }
    }
    if let Some(error) = error {
        tracker.classify(error);
    }
    is_explained
}
