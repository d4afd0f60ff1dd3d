use std::{fmt, sync::atomic::Ordering::Relaxed, time::Duration};

use super::{CircuitBreaker, Degradation, Mode, lock, prober::LONGEST_GAP};
use crate::{
    cause::{Cause, CauseKind},
    circuit::{Admission, CircuitState, Generation, Millis, Outcome, millis},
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
    /// A call that failed while others succeeded: it counts towards the rate, not the streak.
    #[cfg_attr(not(feature = "deadpool"), expect(dead_code))]
    Exception,
    /// Let through by an override: counted in the totals, but it does not move the circuit.
    Bystander,
}

/// Leave to make one call, for code that does not fit a closure. Dropping it without a verdict
/// counts as [`Outcome::Ignored`] and frees its trial slot.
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
    #[inline]
    pub(crate) fn request(breaker: B) -> Result<Self, BreakerError> {
        let handle = breaker.as_ref();
        let circuit = handle.circuit();
        let (generation, role) = if circuit.state() == CircuitState::Closed && handle.0.mode.is_automatic() {
            (circuit.generation(), Role::Call)
        } else {
            handle.admit_in_trouble().map_err(BreakerError::Rejected)?
        };
        let limit = handle.0.concurrency_limit.load(Relaxed);
        let full = limit != 0 && handle.0.running.fetch_add(1, Relaxed) >= limit;
        let mut permit = Self { breaker, generation, role, limited: limit != 0, recorded: false };
        if full {
            permit.withdraw();
            return Err(permit.breaker().saturated(Saturation::ConcurrencyLimit));
        }
        Ok(permit)
    }

    /// Reports that the dependency answered.
    pub fn success(mut self) {
        self.succeed(Duration::ZERO);
    }

    /// Reports that the dependency did not work, and why.
    pub fn failure(mut self, cause: impl fmt::Display) {
        self.fail(Cause::new(CauseKind::Failed, cause), Duration::ZERO);
    }

    #[inline]
    pub(crate) fn breaker(&self) -> &CircuitBreaker {
        self.breaker.as_ref()
    }

    #[inline]
    pub(crate) fn succeed(&mut self, took: Duration) {
        self.recorded = true;
        let breaker = self.breaker.as_ref();
        let circuit = breaker.circuit();
        let routine = self.role == Role::Call
            && circuit.generation() == self.generation
            && circuit.streak() == 0
            && (took.is_zero() || took < breaker.settings().slow_call_threshold)
            && breaker.now() < breaker.0.next_window_check.load(Relaxed);
        if routine {
            breaker.0.counters.local().successes.bump();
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
        self.breaker().record(self.generation, self.role, Outcome::Failure, took);
    }

    #[cfg(feature = "deadpool")]
    pub(crate) fn fail_among_successes(&mut self, cause: Cause, took: Duration) {
        if self.role == Role::Call {
            self.role = Role::Exception;
        }
        self.fail(cause, took);
    }

    /// Gives the permit back as if it had never been asked for.
    pub(crate) fn withdraw(&mut self) {
        self.recorded = true;
        if self.role == Role::Trial {
            let admitted_in = self.generation;
            self.breaker().apply(|c, config, now| c.record(admitted_in, Outcome::Ignored, config, now));
        }
    }
}

impl<B: AsRef<CircuitBreaker>> Drop for Permit<B> {
    #[inline]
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
    /// Asks for leave to make one call. Prefer [`execute`](Self::execute), which also times the
    /// call and gives it a deadline.
    ///
    /// # Errors
    /// If the call is rejected or the concurrency limit is reached.
    #[inline]
    pub fn admit(&self) -> Result<Permit<&Self>, BreakerError> {
        Permit::request(self)
    }

    fn admit_in_trouble(&self) -> Result<(Generation, Role), Rejection> {
        let mode = self.mode();
        let bystander = || Ok((self.circuit().generation(), Role::Bystander));
        match mode {
            Mode::HoldClosed => return bystander(),
            Mode::HoldOpen => {
                let remaining =
                    self.mode_and_remaining().1.unwrap_or_else(|| millis(self.settings().recovery_timeout));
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
                bystander()
            }
            Admission::TrialsTaken => Err(self.reject(Code::TrialsTaken, TRIALS_TAKEN_RETRY)),
            Admission::Open { remaining } => Err(self.reject_open(remaining, circuit.relapse_wait(&config))),
        }
    }

    /// The rejection for a caller who was admitted, but had not started when the circuit opened.
    #[cfg(feature = "deadpool")]
    pub(crate) fn late_rejection(&self) -> Option<Rejection> {
        let (circuit, config) = (self.circuit(), self.settings());
        self.is_rejecting()
            .then(|| self.reject_open(circuit.remaining(&config, self.now()), circuit.relapse_wait(&config)))
    }

    fn reject_open(&self, remaining: Millis, relapse_wait: Millis) -> Rejection {
        // A breaker may have opened outside a runtime, where no prober could start.
        let probing = self.0.probes.is_running() || (self.0.probes.has_check() && self.wake_prober());
        let wait = if probing { remaining.min(relapse_wait.max(millis(LONGEST_GAP))) } else { remaining };
        self.reject(Code::Open, wait)
    }

    #[inline]
    fn reject(&self, code: Code, retry_after: Millis) -> Rejection {
        let shard = self.0.counters.local();
        shard.rejections.bump();
        self.0.telemetry.rejection(code);
        let retry_after_ms = retry_after.try_into().unwrap_or(u32::MAX);
        Rejection { code, retry_after_ms, outage: shard.outage.load_full() }
    }

    pub(crate) fn saturated(&self, limit: Saturation) -> BreakerError {
        self.0.counters.saturated.bump();
        self.0.telemetry.saturation();
        BreakerError::Saturated(limit)
    }

    /// A permit to report on work that has outlived its own, such as a held connection's.
    #[cfg(feature = "_sqlx")]
    pub(crate) fn permit_unasked(&self) -> Permit<&Self> {
        let circuit = self.circuit();
        let role = if circuit.state() == CircuitState::Closed { Role::Call } else { Role::Bystander };
        Permit { breaker: self, generation: circuit.generation(), role, limited: false, recorded: false }
    }

    fn record(&self, admitted_in: Generation, role: Role, outcome: Outcome, took: Duration) {
        let (config, now, counters) = (self.settings(), self.now(), &self.0.counters);
        let seen = self.circuit();
        let outcome = if seen.generation() == admitted_in { outcome } else { Outcome::Ignored };
        let slow = outcome != Outcome::Ignored && took >= config.slow_call_threshold;
        self.0.telemetry.call(outcome, took);

        // A plain success never waits: if the window is taken, its holder does the same work.
        let mut window = match outcome {
            Outcome::Ignored => None,
            Outcome::Success if !slow => self.0.window.try_lock().ok(),
            _ => Some(lock(&self.0.window)),
        };
        let next_bucket = window.as_mut().map(|window| window.roll(counters.totals(), &config, now));
        match outcome {
            Outcome::Success => counters.local().successes.bump(),
            Outcome::Failure => counters.failures.bump(),
            Outcome::Ignored => counters.local().ignored.bump(),
        }
        if slow {
            counters.slow.bump();
        }
        let tally = window.zip(next_bucket).map(|(window, next_bucket)| {
            let tally = window.tally(counters.totals(), &config, now);
            // With a rate already too high, the success that reaches `minimum_calls` must look.
            let next_check = if tally.excess(&config).is_some() { 0 } else { next_bucket };
            self.0.next_window_check.store(next_check, Relaxed);
            tally
        });

        if slow && tally.is_some_and(|tally| tally.slow * DEGRADED_SLOW_SHARE >= tally.calls) {
            self.degrade(Degradation::Slow, config.window);
        }
        if role == Role::Bystander {
            return;
        }
        let moves_circuit = role != Role::Exception && self.mode() != Mode::HoldClosed;
        let outcome = if moves_circuit { outcome } else { Outcome::Ignored };
        self.apply(|circuit, config, now| circuit.record(admitted_in, outcome, config, now));
        if let (Role::Call | Role::Exception, Some(reason)) =
            (role, tally.and_then(|tally| tally.verdict(&config)))
        {
            self.trip(seen, reason);
        }
    }
}
