use std::{fmt, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{CircuitBreaker, Degradation, Mode, counters::Frequent, lock, prober::LONGEST_GAP};
use crate::{
    cause::{Cause, CauseKind},
    circuit::{Admission, Circuit, Generation, Millis, Outcome, millis},
    error::{BreakerError, Code, Rejection, Saturation},
};

/// Trials are short, so a caller who found none free may soon try again.
const TRIALS_TAKEN_RETRY: Millis = 100;
/// The breaker is degraded while at least one call in this many is slow.
const DEGRADED_SLOW_SHARE: u64 = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Role {
    Call,
    Trial,
    /// A call whose failure counts towards the rate, not the streak.
    RateOnly,
    /// Let through by an override: counted in the totals, but it does not move the circuit.
    CountOnly,
    /// A trial that has freed its slot for now. It does not move the circuit unless it gets one
    /// back.
    #[cfg(any(feature = "axum", feature = "reqwest"))]
    PausedTrial,
}

/// Permission to make one call, for code that does not fit in a closure. Report the result with
/// [`success`](Self::success) or [`failure`](Self::failure). Dropping the permit without either
/// counts as [`Outcome::Ignored`], and lets another trial start if the circuit is half-open.
///
/// ```
/// # use db_circuit_breaker::*;
/// # fn main() -> Result<(), BoxError> {
/// let breaker = CircuitBreaker::new("search", CircuitBreakerConfig::default())?;
/// let permit = breaker.admit()?;
/// match "not a number".parse::<u8>() {
///     Ok(_) => permit.success(),
///     Err(error) => permit.failure(error),
/// }
/// assert_eq!(breaker.metrics().failures, 1);
/// # Ok(()) }
/// ```
#[must_use]
#[derive(Debug)]
pub struct Permit<B: AsRef<CircuitBreaker>> {
    breaker: B,
    generation: Generation,
    role: Role,
    limited: bool,
    recorded: bool,
}

impl<B: AsRef<CircuitBreaker>> Permit<B> {
    #[inline(always)]
    pub(crate) fn request(breaker: B) -> Result<Self, BreakerError> {
        let handle = breaker.as_ref();
        match Circuit::closed_generation(handle.0.circuit.packed()) {
            Some(generation)
                if handle.0.mode.is_automatic() && handle.0.hot.concurrency_limit().is_none() =>
            {
                Ok(Self {
                    breaker,
                    generation,
                    role: Role::Call,
                    limited: false,
                    recorded: false,
                })
            }
            _ => {
                let (generation, role, limited) = handle.admit_with_care()?;
                Ok(Self {
                    breaker,
                    generation,
                    role,
                    limited,
                    recorded: false,
                })
            }
        }
    }

    /// Reports that the dependency answered.
    pub fn success(mut self) {
        self.succeed(Duration::ZERO);
    }

    /// Reports that the dependency did not work. Only the type of `error` is recorded, since its
    /// text may hold data that other callers must not see.
    pub fn failure(mut self, error: impl fmt::Display) {
        self.fail(Cause::of_call(&error), Duration::ZERO);
    }

    #[inline]
    pub(crate) fn breaker(&self) -> &CircuitBreaker {
        self.breaker.as_ref()
    }

    #[inline(always)]
    pub(crate) fn succeed(&mut self, took: Duration) {
        self.succeed_at(self.breaker().now(), took);
    }

    #[inline(always)]
    pub(super) fn succeed_at(&mut self, now: Millis, took: Duration) {
        self.recorded = true;
        let breaker = self.breaker.as_ref();
        let routine = self.role == Role::Call
            && Circuit::is_calm(breaker.0.circuit.packed(), self.generation)
            && !breaker.0.hot.is_slow(took)
            && now < breaker.0.next_window_check.load(Relaxed);
        if routine {
            breaker.0.counters.bump(Frequent::Success);
            breaker.0.telemetry.call(Outcome::Success, took);
        } else {
            breaker.record(self.generation, self.role, Outcome::Success, took);
        }
    }

    pub(crate) fn fail(&mut self, cause: Cause, took: Duration) {
        self.recorded = true;
        if self.breaker().circuit().generation() == self.generation {
            self.breaker().set_last_cause(cause);
        }
        self.breaker()
            .record(self.generation, self.role, Outcome::Failure, took);
    }

    /// Reports a failure that does not show that the whole dependency is down. If the breaker has a
    /// monitor, the failure is counted but does not move the circuit.
    pub(crate) fn fail_unless_monitored(&mut self, cause: Cause, took: Duration) {
        if self.breaker().is_monitored() {
            self.breaker().withdraw(self.generation, self.role);
            self.role = Role::CountOnly;
        }
        let is_timeout = cause.kind() == CauseKind::TimedOut;
        self.fail(cause, took);
        if is_timeout && self.breaker().is_monitored() {
            self.breaker().weigh_timeouts();
        }
    }

    /// Lets a failure count towards the rate only.
    pub(crate) fn keep_out_of_streak(&mut self) {
        if self.role == Role::Call {
            self.role = Role::RateOnly;
        }
    }

    /// Gives the permit back as if it had never been asked for.
    #[cfg(feature = "deadpool")]
    pub(crate) fn withdraw(&mut self) {
        self.recorded = true;
        self.breaker().withdraw(self.generation, self.role);
    }
}

#[cfg(any(feature = "axum", feature = "reqwest"))]
impl<B: AsRef<CircuitBreaker>> Permit<B> {
    #[inline]
    pub(crate) fn is_trial(&self) -> bool {
        self.role == Role::Trial
    }

    /// Frees a trial's slot while it waits for something other than the dependency.
    pub(crate) fn lend_slot(&mut self) {
        self.breaker().withdraw(self.generation, self.role);
        self.role = Role::PausedTrial;
    }

    /// Returns a permit that reports in place of this one, but holds no trial slot and no place
    /// under the concurrency limit. It is for a response body, which its reader may hold for any
    /// time.
    pub(crate) fn defer(&mut self) -> Permit<CircuitBreaker> {
        if self.is_trial() {
            self.lend_slot();
        }
        self.recorded = true;
        Permit {
            breaker: self.breaker().clone(),
            generation: self.generation,
            role: self.role,
            limited: false,
            recorded: false,
        }
    }

    /// Makes a paused trial count again, if a slot is free and the state has not changed meanwhile.
    #[inline]
    pub(crate) fn reclaim_slot(&mut self) {
        if self.role == Role::PausedTrial && self.breaker().take_slot(self.generation) {
            self.role = Role::Trial;
        }
    }
}

impl<B: AsRef<CircuitBreaker>> Drop for Permit<B> {
    #[inline(always)]
    fn drop(&mut self) {
        let breaker = self.breaker.as_ref();
        if !self.recorded {
            breaker.record(self.generation, self.role, Outcome::Ignored, Duration::ZERO);
        }
        if self.limited {
            breaker.0.running.fetch_sub(1, Relaxed);
        }
    }
}

impl CircuitBreaker {
    /// Asks for permission to make one call. Prefer [`execute`](Self::execute), which also times the
    /// call and gives it a deadline.
    ///
    /// # Errors
    /// If the call is rejected or the concurrency limit is reached.
    #[inline(always)]
    pub fn admit(&self) -> Result<Permit<&Self>, BreakerError> {
        Permit::request(self).inspect(|_| crate::effects::note())
    }

    /// The last value says whether the call takes a place under the concurrency limit.
    #[inline]
    fn admit_with_care(&self) -> Result<(Generation, Role, bool), BreakerError> {
        let circuit = self.circuit();
        let remaining = circuit.remaining_of(self.0.hot.recovery_timeout(), self.now());
        if remaining > 0 && self.0.mode.is_automatic() {
            return Err(BreakerError::Rejected(self.reject_open(circuit, remaining)));
        }
        let (generation, role) = self.admit_in_trouble().map_err(BreakerError::Rejected)?;
        let limit = self.0.hot.concurrency_limit();
        if limit.is_some_and(|limit| {
            self.0
                .running
                .try_update(Relaxed, Relaxed, |n| (n < limit).then_some(n + 1))
                .is_err()
        }) {
            self.withdraw(generation, role);
            return Err(self.saturated(Saturation::ConcurrencyLimit));
        }
        Ok((generation, role, limit.is_some()))
    }

    fn withdraw(&self, admitted_in: Generation, role: Role) {
        if role == Role::Trial {
            self.apply(|circuit, config, now| {
                circuit.record(admitted_in, Outcome::Ignored, config, now)
            });
        }
    }

    #[cfg(any(feature = "axum", feature = "reqwest"))]
    fn take_slot(&self, admitted_in: Generation) -> bool {
        let (config, now) = (self.settings(), self.now());
        let take = |circuit: Circuit| match circuit.admit(&config, now) {
            (step, Admission::Trial) if step.0.generation() == admitted_in => (step, true),
            _ => ((circuit, None), false),
        };
        self.0.circuit.update(take).1
    }

    #[inline(never)]
    fn admit_in_trouble(&self) -> Result<(Generation, Role), Rejection> {
        let mode = self.mode();
        let count_only = || Ok((self.circuit().generation(), Role::CountOnly));
        match mode {
            Mode::HoldClosed => return count_only(),
            Mode::HoldOpen => {
                let remaining = self
                    .mode_and_remaining()
                    .1
                    .unwrap_or_else(|| millis(self.settings().recovery_timeout));
                return Err(self.reject(Code::Open, remaining));
            }
            Mode::Automatic | Mode::Shadow => {}
        }
        let (config, now) = (self.settings(), self.now());
        let (transition, (admission, circuit)) = self.0.circuit.update(|circuit| {
            let (step, admission) = circuit.admit(&config, now);
            (step, (admission, step.0))
        });
        if let Some(transition) = transition {
            self.announce(transition);
        }
        match admission {
            Admission::Call => Ok((circuit.generation(), Role::Call)),
            Admission::Trial => Ok((circuit.generation(), Role::Trial)),
            _ if mode == Mode::Shadow => {
                self.0.counters.shadow_rejections.bump();
                self.0.telemetry.shadow_rejection();
                count_only()
            }
            Admission::TrialsTaken => Err(self.reject(Code::TrialsTaken, TRIALS_TAKEN_RETRY)),
            Admission::Open { remaining } => Err(self.reject_open(circuit, remaining)),
        }
    }

    /// Whether the circuit is closed, with no override.
    #[inline]
    pub(crate) fn is_admitting(&self) -> bool {
        Circuit::closed_generation(self.0.circuit.packed()).is_some() && self.0.mode.is_automatic()
    }

    /// The code that a call would be rejected with now, and how long that may last if nothing
    /// happens. It counts nothing and moves nothing, so that a caller can wait in silence.
    pub(crate) fn obstacle(&self) -> Option<(Code, Millis)> {
        match self.mode_and_remaining() {
            (Mode::HoldOpen, remaining) => Some((Code::Open, remaining.unwrap_or(Millis::MAX))),
            (Mode::HoldClosed | Mode::Shadow, _) => None,
            (Mode::Automatic, _) => match self.circuit().admit(&self.settings(), self.now()).1 {
                Admission::Call | Admission::Trial => None,
                Admission::TrialsTaken => Some((Code::TrialsTaken, TRIALS_TAKEN_RETRY)),
                Admission::Open { remaining } => Some((Code::Open, remaining)),
            },
        }
    }

    #[inline]
    fn reject_open(&self, circuit: Circuit, remaining: Millis) -> Rejection {
        // A breaker may have opened outside a runtime, where no prober could start.
        let probing =
            self.0.probes.is_running() || (self.0.probes.has_check() && self.wake_prober());
        let wait = if probing {
            remaining.min(circuit.uncapped_relapse_wait().max(millis(LONGEST_GAP)))
        } else {
            remaining
        };
        self.reject(Code::Open, wait)
    }

    #[inline]
    fn reject(&self, code: Code, retry_after: Millis) -> Rejection {
        self.0.telemetry.rejection(code);
        let retry_after_ms = retry_after.try_into().unwrap_or(u32::MAX);
        Rejection {
            code,
            retry_after_ms,
            outage: self.0.counters.count_rejection(),
        }
    }

    pub(crate) fn saturated(&self, limit: Saturation) -> BreakerError {
        self.0.counters.saturated.bump();
        self.0.telemetry.saturation();
        BreakerError::Saturated(limit)
    }

    /// Returns a permit for reporting work that outlasts its first permit, such as on a held
    /// connection.
    #[cfg(feature = "deadpool")]
    pub(crate) fn permit_unasked(&self) -> Permit<Self> {
        let circuit = self.circuit();
        let is_closed = circuit.state() == crate::CircuitState::Closed;
        let role = if is_closed {
            Role::Call
        } else {
            Role::CountOnly
        };
        Permit {
            breaker: self.clone(),
            generation: circuit.generation(),
            role,
            limited: false,
            recorded: false,
        }
    }

    /// With a monitor, timeouts do not open the circuit, and calls with a short deadline never last
    /// long enough to count as slow. This raises SVC004 for them.
    fn weigh_timeouts(&self) {
        let (config, recent) = (self.settings(), self.recent());
        if recent.failures >= config.failure_threshold.into()
            && recent.failures * DEGRADED_SLOW_SHARE >= recent.calls
            && self.probe_failure().is_none()
        {
            self.degrade(Degradation::Slow, config.window);
        }
    }

    fn record(&self, admitted_in: Generation, role: Role, outcome: Outcome, took: Duration) {
        let (config, now, counters) = (self.settings(), self.now(), &self.0.counters);
        let seen = self.circuit();
        let outcome = if seen.generation() == admitted_in {
            outcome
        } else {
            Outcome::Ignored
        };
        let slow = outcome != Outcome::Ignored && self.0.hot.is_slow(took);
        self.0.telemetry.call(outcome, took);

        // A success never waits for the lock on the window, since whoever holds it makes the same
        // check.
        let mut window = match outcome {
            Outcome::Ignored => None,
            Outcome::Success if !slow => self.0.window.try_lock().ok(),
            _ => Some(lock(&self.0.window)),
        };
        let next_bucket = window
            .as_mut()
            .map(|window| window.roll(counters.totals(), &config, now));
        match outcome {
            Outcome::Success => counters.bump(Frequent::Success),
            Outcome::Failure => counters.failures.bump(),
            Outcome::Ignored => counters.bump(Frequent::Ignored),
        }
        if slow {
            counters.slow.bump();
        }
        let tally = window.zip(next_bucket).map(|(window, next_bucket)| {
            let mut tally = window.tally(counters.totals(), &config, now);
            if tally.failures > 0 && self.is_monitored() {
                tally.failures = 0;
            }
            // If a rate is already too high, the success that reaches `minimum_calls` must check
            // it.
            let next_check = if tally.excess(&config).is_some() {
                0
            } else {
                next_bucket
            };
            self.0.next_window_check.store(next_check, Relaxed);
            tally
        });

        if slow && tally.is_some_and(|tally| tally.slow * DEGRADED_SLOW_SHARE >= tally.calls) {
            self.degrade(Degradation::Slow, config.window);
        }
        if !matches!(role, Role::Call | Role::Trial | Role::RateOnly) {
            return;
        }
        let moves_circuit = (role, outcome) != (Role::RateOnly, Outcome::Failure)
            && self.mode() != Mode::HoldClosed;
        let outcome = if moves_circuit {
            outcome
        } else {
            Outcome::Ignored
        };
        self.apply(|circuit, config, now| circuit.record(admitted_in, outcome, config, now));
        if let (Role::Call | Role::RateOnly, Some(reason)) =
            (role, tally.and_then(|tally| tally.verdict(&config)))
        {
            self.trip(seen, reason);
        }
    }
}
