#[cfg(not(all(test, circuit_loom)))]
use std::sync::atomic::{AtomicU64, Ordering};

#[cfg(all(test, circuit_loom))]
use loom::sync::atomic::{AtomicU64, Ordering};

use crate::circuit::{Circuit, CircuitState, Generation, Reason, Step};

/// A change of generation. Exactly one thread learns of each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Transition {
    pub from: CircuitState,
    pub to: CircuitState,
    pub reason: Reason,
    pub generation: Generation,
}

/// The circuit, shared between threads without a lock.
#[derive(Debug, Default)]
pub(crate) struct CircuitCell(AtomicU64);

impl CircuitCell {
    #[inline]
    pub fn load(&self) -> Circuit {
        Circuit::unpack(self.0.load(Ordering::Acquire))
    }

    /// Applies `rule` to the current circuit, again if another thread got in first.
    #[inline]
    pub fn update<T>(&self, rule: impl Fn(Circuit) -> (Step, T)) -> (Option<Transition>, T) {
        let mut word = self.0.load(Ordering::Acquire);
        loop {
            let before = Circuit::unpack(word);
            let ((after, reason), output) = rule(before);
            if after != before
                && let Err(current) =
                    self.0.compare_exchange(word, after.pack(), Ordering::AcqRel, Ordering::Acquire)
            {
                word = current;
                continue;
            }
            let transition = reason.map(|reason| Transition {
                from: before.state(),
                to: after.state(),
                reason,
                generation: after.generation(),
            });
            return (transition, output);
        }
    }
}

#[cfg(all(test, circuit_loom))]
mod loom_tests {
    use loom::{sync::Arc, thread};

    use super::*;
    use crate::circuit::{Admission, CircuitBreakerConfig, Outcome};

    fn config() -> CircuitBreakerConfig {
        CircuitBreakerConfig { failure_threshold: 2, half_open_max_attempts: 2, ..Default::default() }
    }

    fn race<T: 'static>(cell: &Arc<CircuitCell>, work: fn(&CircuitCell, usize) -> T) -> Vec<T> {
        let spawn = |index| {
            let cell = cell.clone();
            thread::spawn(move || work(&cell, index))
        };
        let threads: Vec<_> = (0..3).map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    fn fail(cell: &CircuitCell) -> Option<Transition> {
        cell.update(|c| (c.record(Generation::default(), Outcome::Failure, &config(), 0), ())).0
    }

    #[test]
    fn racing_failures_open_once() {
        loom::model(|| {
            let cell = Arc::default();
            assert_eq!(race(&cell, |cell, _| fail(cell)).iter().flatten().count(), 1);
            assert_eq!(cell.load().state(), CircuitState::Open);
        });
    }

    #[test]
    fn racing_callers_share_the_trial_slots() {
        loom::model(|| {
            let cell: Arc<CircuitCell> = Arc::default();
            cell.update(|c| (c.trip(Reason::FailureStreak, &config(), 0), ()));
            let results = race(&cell, |cell, _| cell.update(|c| c.admit(&config(), 60_000)));
            assert_eq!(results.iter().filter(|r| r.1 == Admission::Trial).count(), 2);
            assert_eq!(results.iter().filter(|r| r.0.is_some()).count(), 1);
        });
    }

    #[test]
    fn failures_admitted_before_a_reset_never_outlive_it() {
        loom::model(|| {
            let cell = Arc::default();
            race(&cell, |cell, index| match index {
                0 => cell.update(|c| (c.reset(0), ())).0,
                _ => fail(cell),
            });
            assert_eq!((cell.load().state(), cell.load().streak()), (CircuitState::Closed, 0));
        });
    }
}
