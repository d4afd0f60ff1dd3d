//! The only place where a caller gets a connection.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use tokio::time::Instant;

use super::{
    backend::{Connection, is_local},
    label::{Label, Site},
    lease::Lease,
    pool::{Entry, Grant, Place, Pool, Refusal, closed, no_connection},
    rules::{
        admission::{Arrival, Gate, Outlook, Patience},
        kinds::Kind,
        queue::Request,
    },
    vetting::Search,
};
use crate::{
    breaker::{Alarm, CircuitBreaker, Mode, Permit, Waiting},
    cause::CauseKind,
    circuit::millis,
    error::{BreakerError, Saturation},
    retry::{Attempts, Setback, Wait},
};

/// How a call is to be queued.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub kind: Kind,
    pub is_background: bool,
    pub label: Label,
}

impl Origin {
    pub fn at(mut self, site: Site, method: &'static str) -> Self {
        (self.label.site, self.label.method) = (Some(site), method);
        self
    }
}

/// Admits a call and gets its connection. Nothing has been sent, so every error is "not applied".
pub async fn acquire<C: Connection>(
    pool: &Arc<Pool<C>>,
    attempts: &mut Attempts<'_>,
    origin: Origin,
) -> Result<Lease<C>, BreakerError> {
    let (vitals, breaker) = (&pool.vitals, &pool.vitals.breaker);
    let deadline = attempts.deadline.map(|deadline| vitals.time_of(deadline));
    let request = Request {
        kind: origin.kind,
        deadline,
        is_background: origin.is_background,
    };
    let call_deadline = attempts.deadline;
    if let Some(timeout) = pool.acquire_timeout {
        let end = Instant::now().checked_add(timeout);
        attempts.deadline = call_deadline.into_iter().chain(end).min();
    }
    let mut search = Search::default();
    loop {
        let mut permit = match breaker
            .is_admitting()
            .then(|| Permit::request(breaker.clone()))
        {
            None | Some(Err(BreakerError::Rejected(_))) => {
                Box::pin(wait_for_admission(pool, attempts, origin)).await?
            }
            Some(permit) => permit?,
        };
        let mut started = Instant::now();
        let entered = vitals.time_of(started);
        let asked = started;
        let turn = match pool.enter(request, entered) {
            Ok(Entry::Granted(grant)) => Ok(grant),
            Ok(Entry::Queued(place)) => {
                let turn = wait_in_queue(place, breaker, attempts.deadline).await;
                started = Instant::now();
                turn
            }
            Err(cause) => Err(Miss::Refused(Refusal::Failed(cause))),
        };
        breaker.0.telemetry.waited_for_connection(started - asked);
        let (cause, may_retry) = match turn {
            Ok(grant) => {
                let queued = vitals.time_of(started) - entered;
                let mut lease = Lease::new(grant, origin.label, permit, started, queued);
                // A lease that only opens the pool has no caller for the hook to see.
                if pool.has_before_acquire && origin.kind != Kind::Nobody {
                    match Box::pin(search.offer(pool, lease, attempts)).await? {
                        Some(approved) => lease = approved,
                        None => continue,
                    }
                }
                attempts.deadline = call_deadline;
                return Ok(lease);
            }
            Err(Miss::Refused(Refusal::CircuitOpen)) => {
                permit.withdraw();
                continue;
            }
            Err(Miss::Refused(Refusal::Shed)) => {
                return Err(saturated(permit, Saturation::Overloaded));
            }
            Err(Miss::TooManyWaiting(error)) => {
                permit.withdraw();
                return Err(error);
            }
            Err(Miss::Deadline) => match (search.explain_wait(), pool.explain_wait(entered)) {
                (Some(hook_failure), _) => {
                    permit.withdraw();
                    return Err(no_connection(hook_failure));
                }
                (None, Some(cause)) => (cause, false),
                (None, None) => return Err(saturated(permit, Saturation::PoolBusy)),
            },
            Err(Miss::Refused(Refusal::Failed(cause))) => {
                let may_retry = !cause.kind().is_lasting();
                (cause, may_retry)
            }
        };
        if cause.kind() != CauseKind::Closed {
            permit.fail_unless_monitored(cause.clone(), Duration::ZERO);
        }
        drop(permit);
        if !(may_retry && Box::pin(attempts.again(Setback::FAILURE)).await) {
            return Err(no_connection(cause));
        }
    }
}

/// Gets a connection that is idle now, with no check and no hook.
pub fn try_acquire<C: Connection>(pool: &Arc<Pool<C>>, origin: Origin) -> Option<Lease<C>> {
    let breaker = Some(&pool.vitals.breaker).filter(|breaker| breaker.is_admitting())?;
    let mut permit = Permit::request(breaker.clone()).ok()?;
    let request = Request {
        kind: origin.kind,
        deadline: None,
        is_background: origin.is_background,
    };
    let Some(grant) = pool.take_idle(request) else {
        permit.withdraw();
        return None;
    };
    Some(Lease::new(grant, origin.label, permit, Instant::now(), 0))
}

fn saturated(mut permit: Permit<CircuitBreaker>, limit: Saturation) -> BreakerError {
    permit.withdraw();
    permit.breaker().note_shed();
    permit.breaker().saturated(limit)
}

enum Miss {
    Refused(Refusal),
    TooManyWaiting(BreakerError),
    Deadline,
}

async fn wait_in_queue<C: Connection>(
    mut place: Place<'_, C>,
    breaker: &CircuitBreaker,
    deadline: Option<Instant>,
) -> Result<Grant<C>, Miss> {
    let (mut turn, mut waiting) = (pin!(place.turn()), None);
    poll_fn(|cx| {
        if let Poll::Ready(reply) = turn.as_mut().poll(cx) {
            return Poll::Ready(reply.map_err(Miss::Refused));
        }
        let (_, alarm) = match &mut waiting {
            Some(waiting) => waiting,
            None => {
                let place = Waiting::join(breaker).map_err(Miss::TooManyWaiting)?;
                waiting.insert((place, deadline.map(Alarm::at).unwrap_or_default()))
            }
        };
        alarm.poll(cx).map(|()| Err(Miss::Deadline))
    })
    .await
}

/// Gets a permit from a circuit that is not closed, waiting while the trouble may be short.
async fn wait_for_admission<C: Connection>(
    pool: &Arc<Pool<C>>,
    attempts: &Attempts<'_>,
    origin: Origin,
) -> Result<Permit<CircuitBreaker>, BreakerError> {
    let (vitals, breaker) = (&pool.vitals, &pool.vitals.breaker);
    let arrival = Arrival {
        at: vitals.time_of(attempts.began),
        opens_pool: origin.kind == Kind::Nobody,
        waits_for_recovery: attempts.waits_for_recovery,
        found_monitor_stalled: pool.is_monitor_stalled(),
    };
    pool.rouse();
    let mut trial_wait_ends = None;
    let waits_until = |code| {
        let (trouble, now) = (pool.trouble(), vitals.now());
        let gate = Gate {
            outlook: match &trouble {
                None => Outlook::Unexplained,
                Some(it) if it.is_over => Outlook::Recovering,
                Some(it) if it.revision == pool.connector.revision() => Outlook::Down(&it.outage),
                Some(it) => Outlook::Outdated(&it.outage),
            },
            code,
            is_automatic: vitals.judges() && breaker.mode() == Mode::Automatic,
            is_local: is_local::<C>(),
            ride_through: breaker.settings().ride_through.map(millis),
            connect_timeout: millis(pool.connector.backend.limits().connect_timeout),
        };
        if gate.wants_probe() {
            vitals.suspect();
        }
        let end = match gate.patience(arrival, now)? {
            Patience::ForRecovery => return Some(Wait::ForRecovery),
            Patience::ForTrials(wait) => *trial_wait_ends.get_or_insert(now + wait),
            Patience::Until(end) => end,
        };
        Some(Wait::Until(vitals.instant_of(end)))
    };
    tokio::select! {
        biased;
        () = pool.close_event() => Err(no_connection(closed())),
        admitted = attempts.admit_within(|| breaker.clone(), waits_until) => admitted,
    }
}
