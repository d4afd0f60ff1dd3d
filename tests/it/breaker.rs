//! The generic breaker, on paused time.

use std::future::{pending, ready};

use crate::prelude::*;

fn breaker(config: Config) -> CircuitBreaker {
    CircuitBreaker::with_clock("test", config, Clock::tokio()).unwrap()
}

fn fail(breaker: &CircuitBreaker, times: usize) {
    for _ in 0..times {
        assert_matches!(
            breaker.call(|| Err::<(), _>("down")),
            Err(Error::Call("down"))
        );
    }
}

fn succeed(breaker: &CircuitBreaker) -> Result<(), Error<String>> {
    breaker.call(|| Ok(()))
}

async fn takes(millis: u64) -> Result<(), String> {
    pause(millis).await;
    Ok(())
}

async fn transitions(events: &mut Events) -> Vec<(CircuitState, Reason)> {
    let mut seen = Vec::new();
    while let Ok(Some(event)) = tokio::time::timeout(ms(1), events.recv()).await {
        if let Event::StateChanged { to, reason, .. } = event {
            seen.push((to, reason));
        }
    }
    seen
}

/// A health check that passes while the flag is up.
fn switchable_check(breaker: &CircuitBreaker) -> Arc<AtomicBool> {
    let is_up = Arc::new(AtomicBool::new(false));
    let flag = is_up.clone();
    breaker.set_health_check(move || {
        ready(if flag.load(SeqCst) {
            Ok(())
        } else {
            Err("still down".into())
        })
    });
    is_up
}

#[test]
fn presets_have_their_published_values() {
    let presets = [
        Config::default(),
        Config::for_database(),
        Config::for_external_service(),
        Config::strict(),
    ];
    let values = presets.map(|c| {
        (
            c.failure_threshold,
            c.recovery_timeout.as_secs(),
            c.half_open_max_attempts,
            c.success_threshold,
        )
    });
    assert_eq!(
        values,
        [(5, 60, 3, 3), (3, 30, 3, 3), (5, 300, 3, 3), (3, 600, 3, 3)]
    );
}

#[test]
fn a_bad_setting_is_named_with_its_value_and_range() {
    let error = |config| CircuitBreaker::new("x", config).unwrap_err().to_string();
    assert_eq!(
        error(Config {
            failure_threshold: 0,
            ..brisk()
        }),
        "invalid failure_threshold: 0 is outside 1 to 30000"
    );
    assert!(
        error(Config {
            failure_rate: Some(f64::NAN),
            ..brisk()
        })
        .contains("failure_rate: NaN")
    );
    assert!(
        error(Config {
            recovery_timeout: Duration::MAX,
            ..brisk()
        })
        .contains("recovery_timeout")
    );
    assert!(CircuitBreaker::new("", brisk()).is_err());
}

#[tokio::test(start_paused = true)]
async fn it_opens_rejects_tries_and_closes() {
    let breaker = breaker(brisk());
    let mut events = breaker.subscribe();
    fail(&breaker, 2);
    succeed(&breaker).unwrap();
    fail(&breaker, 3);
    pause(500).await;
    let message = succeed(&breaker).unwrap_err().to_string();
    assert_eq!(
        message,
        r#"SVC001: circuit "test" is open, retry after 1.5s (last cause: a call failed with &str)"#
    );

    pause(1_500).await;
    let trials: Vec<_> = (0..3).map(|_| breaker.admit().unwrap()).collect();
    assert_eq!(
        succeed(&breaker).unwrap_err().rejection().unwrap().code(),
        Code::TrialsTaken
    );
    assert_eq!(breaker.health().codes, [Code::Degraded]);
    trials.into_iter().for_each(Permit::success);

    let expected = [
        (Open, Reason::FailureStreak),
        (HalfOpen, Reason::TimeoutElapsed),
        (Closed, Reason::TrialsSucceeded),
    ];
    assert_eq!(transitions(&mut events).await, expected);
    let metrics = breaker.metrics();
    assert_eq!(
        (
            metrics.successes,
            metrics.failures,
            metrics.rejections,
            metrics.opened
        ),
        (4, 5, 2, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn a_trial_that_ends_without_a_verdict_frees_its_slot() {
    let breaker = breaker(Config {
        half_open_max_attempts: 1,
        success_threshold: 1,
        ..brisk()
    });
    for _ in 0..20 {
        breaker.reset();
        fail(&breaker, 3);
        pause(2_000).await;
        assert!(
            tokio::time::timeout(ms(5), breaker.execute(pending::<Result<(), String>>()))
                .await
                .is_err()
        );
        drop(breaker.execute(ready(Ok::<(), String>(()))));
        let handle = breaker.clone();
        let panics =
            async move { handle.call::<(), String>(|| std::panic::resume_unwind(Box::new(()))) };
        assert!(tokio::spawn(panics).await.is_err());
        assert!(
            breaker
                .call_with(|_| Outcome::Ignored, || Err::<(), _>("duplicate"))
                .unwrap_err()
                .call_error()
                .is_some()
        );
        assert_eq!(breaker.state(), HalfOpen);

        assert!(breaker_error(breaker.execute(pending::<Result<(), String>>()).await).is_timeout());
        pause(2_000).await;
        let leaked = breaker.admit().unwrap();
        assert!(succeed(&breaker).is_err());
        pause(4_000).await;
        succeed(&breaker).unwrap();
        leaked.failure("late");
        assert_eq!(breaker.state(), Closed);
    }
}

#[tokio::test(start_paused = true)]
async fn results_from_before_a_transition_change_nothing() {
    let breaker = breaker(brisk());
    let mut events = breaker.subscribe();
    let mut old: Vec<_> = (0..32).map(|_| breaker.admit().unwrap()).collect();
    let mut release = || {
        old.drain(..4).for_each(|permit| permit.failure("late"));
        old.drain(..4).for_each(Permit::success);
    };
    fail(&breaker, 3);
    pause(1_000).await;
    release();
    assert_eq!(
        succeed(&breaker)
            .unwrap_err()
            .rejection()
            .unwrap()
            .retry_after(),
        ms(1_000)
    );
    pause(1_000).await;
    assert_eq!(breaker.state(), HalfOpen);
    release();
    (0..3).for_each(|_| succeed(&breaker).unwrap());
    release();
    let before_reset: Vec<_> = (0..5).map(|_| breaker.admit().unwrap()).collect();
    breaker.reset();
    before_reset
        .into_iter()
        .for_each(|permit| permit.failure("late"));
    release();
    let states: Vec<_> = transitions(&mut events)
        .await
        .into_iter()
        .map(|(state, _)| state)
        .collect();
    assert_eq!(states, [Open, HalfOpen, Closed]);
}

#[tokio::test(start_paused = true)]
async fn rare_failures_still_make_a_streak() {
    let breaker = breaker(Config::default());
    for _ in 0..5 {
        assert_eq!(breaker.state(), Closed);
        pause(5_000).await;
        fail(&breaker, 1);
    }
    assert_eq!(breaker.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn the_rate_is_checked_on_a_success_too_and_forgets_old_calls() {
    let breaker = breaker(Config {
        failure_threshold: 100,
        minimum_calls: 10,
        ..brisk()
    });
    (0..1_000).for_each(|_| succeed(&breaker).unwrap());
    fail(&breaker, 30);
    assert_eq!(breaker.state(), Closed);
    pause(10_000).await;
    fail(&breaker, 9);
    assert_eq!(breaker.state(), Closed);
    succeed(&breaker).unwrap();
    assert_eq!(breaker.state(), Open);
}

#[tokio::test(start_paused = true)]
async fn slow_calls_degrade_and_trip_only_on_request() {
    for (slow_call_rate, state) in [(None, Closed), (Some(0.5), Open)] {
        let breaker = breaker(Config {
            slow_call_rate,
            slow_call_threshold: ms(100),
            ..brisk()
        });
        for _ in 0..20 {
            breaker.execute(takes(100)).await.unwrap();
        }
        assert_eq!((breaker.state(), breaker.metrics().slow_calls), (state, 20));
        assert_eq!(breaker.health().degraded, [Degradation::Slow]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_probe_ends_the_cooldown_and_only_trials_close() {
    let breaker = breaker(Config::strict());
    let is_up = switchable_check(&breaker);
    pause(60_000).await;
    assert_eq!(breaker.metrics().probes, 0);
    fail(&breaker, 3);
    let mut events = breaker.subscribe();
    pause(10_000).await;
    assert!(
        (18..=30).contains(&breaker.metrics().probes),
        "{:?}",
        breaker.metrics()
    );
    assert_eq!(
        events.recv().await.unwrap().code(),
        Some(Code::HealthCheckFailed)
    );
    assert_eq!(
        breaker.health().codes,
        [Code::Open, Code::HealthCheckFailed]
    );
    assert_eq!(
        succeed(&breaker)
            .unwrap_err()
            .rejection()
            .unwrap()
            .retry_after(),
        ms(500)
    );
    is_up.store(true, SeqCst);
    pause(700).await;
    let probes = breaker.metrics().probes;
    pause(60_000).await;
    assert_eq!(
        (breaker.state(), breaker.metrics().probes),
        (HalfOpen, probes)
    );
}

#[tokio::test(start_paused = true)]
async fn a_broken_probe_does_not_keep_a_working_service_shut() {
    let breaker = breaker(brisk());
    breaker.set_health_check(|| async { std::panic::resume_unwind(Box::new(())) });
    fail(&breaker, 3);
    pause(2_000).await;
    for _ in 0..3 {
        breaker.execute(takes(900)).await.unwrap();
    }
    assert_eq!(breaker.health().status, HealthStatus::Pass);
}

#[tokio::test(start_paused = true)]
async fn half_open_admits_no_more_than_its_trials() {
    let breaker = breaker(brisk());
    fail(&breaker, 3);
    pause(2_000).await;
    let call = |_| breaker.execute(takes(500));
    assert_eq!(
        join_all((0..500).map(call)).await.iter().flatten().count(),
        3
    );
}

#[tokio::test(start_paused = true)]
async fn a_flapping_service_stops_being_believed() {
    let breaker = breaker(brisk());
    let is_up = switchable_check(&breaker);
    let mut closes = 0;
    for tick in 0..6_000 {
        is_up.store(tick % 230 < 30, SeqCst);
        let before = breaker.state();
        let _ = breaker.call(|| {
            if is_up.load(SeqCst) {
                Ok(())
            } else {
                Err("down")
            }
        });
        closes += u32::from(before != Closed && breaker.state() == Closed);
        pause(10).await;
    }
    assert!(closes <= 2, "{closes} closes");

    is_up.store(true, SeqCst);
    for _ in 0..1_500 {
        let _ = succeed(&breaker);
        pause(10).await;
    }
    fail(&breaker, 3);
    pause(100).await;
    assert_eq!(breaker.state(), HalfOpen, "a stable spell resets the wait");
}

#[tokio::test(start_paused = true)]
async fn a_dropped_breaker_stops_probing() {
    let alive = || {
        tokio::runtime::Handle::current()
            .metrics()
            .num_alive_tasks()
    };
    let breakers: Vec<_> = (0..1_000).map(|_| breaker(brisk())).collect();
    for breaker in &breakers {
        switchable_check(breaker);
        fail(breaker, 3);
    }
    pause(1_000).await;
    assert!(alive() >= 1_000);
    drop(breakers);
    pause(1_000).await;
    assert_eq!(alive(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn listeners_cannot_block_callers_and_see_transitions_in_order() {
    let breaker = CircuitBreaker::new(
        "test",
        Config {
            failure_threshold: 1,
            ..Config::default()
        },
    )
    .unwrap();
    let (mut in_order, _never_read) = (breaker.subscribe(), breaker.subscribe());
    let (mut events, handle) = (breaker.subscribe(), breaker.clone());
    let meddler = tokio::spawn(async move {
        events.recv().await;
        assert!(handle.metrics().opened > 0);
        handle.reset();
        std::panic::resume_unwind(Box::new(()));
    });
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..25 {
                    let _ = breaker.call(|| Err::<(), _>("down"));
                    breaker.reset();
                }
            });
        }
    });
    assert!(meddler.await.is_err());
    let seen = transitions(&mut in_order).await;
    assert_eq!(seen.len() as u64, 2 * breaker.metrics().opened);
    assert!(
        seen.chunks(2)
            .all(|pair| pair[0].0 == Open && pair[1].0 == Closed),
        "{seen:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn overrides_hold_shadow_and_expire() {
    let breaker = breaker(brisk());
    breaker.set_mode(Mode::HoldOpen, ms(9_000));
    assert_eq!(
        succeed(&breaker)
            .unwrap_err()
            .rejection()
            .unwrap()
            .retry_after(),
        ms(9_000)
    );
    pause(9_000).await;
    succeed(&breaker).unwrap();

    breaker.set_mode(Mode::HoldClosed, None);
    fail(&breaker, 50);
    assert_eq!((breaker.state(), breaker.metrics().failures), (Closed, 50));

    breaker.reset();
    breaker.set_mode(Mode::Shadow, None);
    fail(&breaker, 10);
    assert_eq!(
        (breaker.state(), breaker.metrics().shadow_rejections),
        (Open, 7)
    );
}

#[tokio::test(start_paused = true)]
async fn a_concurrency_limit_refuses_without_tripping() {
    let breaker = breaker(Config {
        max_concurrent_calls: Some(4),
        ..brisk()
    });
    for _ in 0..2 {
        let call = |_| breaker.execute(takes(5));
        let mut results = join_all((0..50).map(call)).await;
        assert_eq!(results.iter().flatten().count(), 4);
        assert_matches!(
            breaker_error(results.remove(49)),
            BreakerError::Saturated(Saturation::ConcurrencyLimit)
        );
    }
    assert_eq!(breaker.health().status, HealthStatus::Pass);
}

#[tokio::test(start_paused = true)]
async fn retries_back_off_and_skip_timeouts_and_rejections() {
    let breaker = breaker(Config {
        failure_threshold: 5,
        ..brisk()
    });
    let (runs, started) = (AtomicUsize::new(0), tokio::time::Instant::now());
    let flaky = || {
        ready(if runs.fetch_add(1, SeqCst) < 2 {
            Err("flaky")
        } else {
            Ok(7)
        })
    };
    assert_eq!(breaker.execute_idempotent(flaky).await.unwrap(), 7);
    assert!((ms(75)..=ms(152)).contains(&started.elapsed()));

    let hangs = || {
        runs.fetch_add(1, SeqCst);
        pending::<Result<(), String>>()
    };
    assert!(
        breaker
            .execute_idempotent(hangs)
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
    fail(&breaker, 4);
    assert!(
        breaker
            .execute_idempotent(hangs)
            .await
            .unwrap_err()
            .rejection()
            .is_some()
    );
    assert_eq!(runs.load(SeqCst), 4);

    let patient = breaker.deadline(ms(5_000)).wait_for_recovery();
    assert_eq!(patient.execute(ready(Ok::<_, String>(1))).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn one_call_s_retries_make_no_streak_but_may_end_one() {
    let breaker = CircuitBreaker::with_clock("test", Config::strict(), Clock::tokio()).unwrap();
    breaker
        .execute_idempotent(|| ready(Err::<(), _>("a blip")))
        .await
        .unwrap_err();
    assert_eq!((breaker.metrics().failures, breaker.state()), (3, Closed));
    let mut replies = [Err("a blip"), Ok(())].into_iter();
    breaker
        .execute_idempotent(|| ready(replies.next().unwrap()))
        .await
        .unwrap();
    fail(&breaker, 2);
    assert_eq!(breaker.state(), Closed);
}

#[test]
fn no_call_goes_uncounted_however_many_threads_come_and_go() {
    let breaker = CircuitBreaker::new("test", Config::default()).unwrap();
    for _ in 0..3 {
        std::thread::scope(|scope| {
            for _ in 0..150 {
                scope.spawn(|| (0..2_000).for_each(|_| succeed(&breaker).unwrap()));
            }
        });
    }
    assert_eq!(breaker.metrics().successes, 900_000);
}

#[tokio::test(start_paused = true)]
async fn the_text_of_a_call_s_error_reaches_only_its_caller() {
    const PRIVATE: &str = "card 4111 declined";
    let declined = || Err::<(), _>(PRIVATE);
    for way in 0..5 {
        let breaker = breaker(Config {
            failure_threshold: 1,
            ..brisk()
        });
        let own = match way {
            0 => breaker.call(declined),
            1 => breaker.execute(ready(declined())).await,
            2 => breaker.execute_idempotent(|| ready(declined())).await,
            3 => {
                breaker
                    .deadline(None)
                    .execute_with(|_| Outcome::Failure, ready(declined()))
                    .await
            }
            _ => {
                breaker.admit().unwrap().failure(PRIVATE);
                Err(Error::Call(PRIVATE))
            }
        };
        assert_eq!(own.unwrap_err().to_string(), PRIVATE);
        let rejected = breaker_error(succeed(&breaker));
        assert_eq!(rejected.cause().unwrap().kind(), CauseKind::Failed);
        let shared = format!("{rejected} {rejected:?} {:?}", breaker.health());
        assert!(!shared.contains(PRIVATE), "{shared}");
    }
}

#[tokio::test]
async fn a_breaker_s_error_is_found_inside_an_application_s_own() {
    #[derive(Debug, thiserror::Error)]
    enum AppError {
        #[error("the ledger failed")]
        Ledger(#[from] sqlx::Error),
    }

    let db = GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:")
        .await
        .unwrap();
    let unknown = BreakerError::OutcomeUnknown(Cause::new(CauseKind::TimedOut, "no answer"));
    let error = db
        .transaction(async |_| Err::<(), _>(AppError::Ledger(unknown.clone().into())))
        .await
        .unwrap_err();
    assert!(BreakerError::find(&error).is_some_and(BreakerError::is_outcome_unknown));
    let error = anyhow::Error::from(error);
    assert!(error.chain().any(|error| error.is::<AppError>()));
    assert!(error.chain().any(|error| error.is::<sqlx::Error>()));
}

#[tokio::test(start_paused = true)]
async fn a_quiet_spell_in_half_open_adds_no_trials() {
    for quiet in [2_900, 3_900, 5_000, 3_600_000] {
        let breaker = breaker(brisk());
        fail(&breaker, 3);
        pause(2_000).await;
        assert_eq!(breaker.state(), HalfOpen);
        pause(quiet).await;
        let leaked: Vec<_> = (0..9).filter_map(|_| breaker.admit().ok()).collect();
        assert_eq!(leaked.len(), 3, "after {quiet} ms");
        pause(1_000).await;
        assert!(breaker.admit().is_err(), "trials get their whole deadline");
        pause(1_000).await;
        assert!(breaker.admit().is_ok(), "hung trials are written off");
    }
}
