//! Noticing an outage, naming it, and recovering from it.

use futures_util::TryStreamExt;
use sqlx::Executor;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::prelude::*;

on_each!(networked:
    a_refusing_database_opens_the_circuit_and_its_return_closes_it,
    a_silent_database_releases_waiters_and_then_statements,
    a_proxy_that_answers_pings_does_not_hide_a_silent_database,
    a_probe_that_queues_at_a_pooler_does_not_retire_the_pool,
    each_cause_is_named,
    a_busy_pool_is_no_outage,
    the_prober_keeps_out_of_the_pool,
    a_slow_connect_is_not_an_outage,
    no_trial_gets_stuck,
    a_job_can_wait_for_recovery
);
on_each!(postgres: mute_connections_are_retired_though_the_silence_ends_in_a_start_up);
on_each!([postgres, mysql]: a_short_silence_spares_statements_and_does_not_hold_up_recovery);

async fn a_refusing_database_opens_the_circuit_and_its_return_closes_it(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.execute("SELECT 1").await.unwrap();
    rig.proxy().go_down();
    let mut events = db.breaker.subscribe();
    for _ in 0..2 {
        let started = Instant::now();
        eventually("it rejects", async || {
            db.execute("SELECT 1")
                .await
                .unwrap_err()
                .rejection()
                .is_some()
        })
        .await;
        assert!(started.elapsed() < ms(5_000));
        eventually("a probe fails", async || {
            db.breaker.health().codes.contains(&Code::HealthCheckFailed)
        })
        .await;
        assert_eq!(
            cause_kind(db.execute("SELECT 1").await),
            CauseKind::Unreachable
        );
        rig.proxy().heal();
        assert!(
            db.recovers().await < ms(8_000),
            "long before the recovery timeout"
        );
        rig.proxy().go_down();
    }
    let mut story = Vec::new();
    while story.last() != Some(&"closed".to_owned()) {
        story.push(match events.recv().await.unwrap() {
            Event::StateChanged { to, .. } => to.to_string(),
            event => event.code().unwrap().to_string(),
        });
    }
    story.retain(|entry| entry != "SVC003");
    assert_eq!(story, ["open", "half-open", "SVC004", "closed"]);
}

async fn a_silent_database_releases_waiters_and_then_statements(kind: Kind) {
    let rig = Rig::apart(kind).await;
    let db = rig.db();
    db.fill().await;
    db.time_a_connect().await;
    let sent = tokio::spawn(join_all((0..10).map(|_| db.execute(rig.sleep(3.0)))));
    eventually("the queries run", async || rig.running("(3)").await == 10).await;
    rig.proxy().go_silent();
    let started = Instant::now();
    for waiter in join_all((0..20).map(|_| db.execute("SELECT 1"))).await {
        assert_eq!(
            waiter
                .unwrap_err()
                .rejection()
                .unwrap()
                .last_cause()
                .unwrap()
                .kind(),
            CauseKind::TimedOut
        );
    }
    assert!(started.elapsed() < ms(8_000), "{:?}", started.elapsed());
    pause(2_000).await;
    assert!(!sent.is_finished(), "silence alone shows nothing");
    rig.proxy().heal();
    assert!(
        sent.await
            .unwrap()
            .into_iter()
            .all(|reply| reply.unwrap_err().is_outcome_unknown())
    );
    assert!(started.elapsed() < ms(20_000), "{:?}", started.elapsed());
    assert!(db.recovers().await < ms(8_000));
    db.fill().await;
}

async fn a_short_silence_spares_statements_and_does_not_hold_up_recovery(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(2, Config::for_database());
    db.fill().await;
    db.time_a_connect().await;
    rig.proxy().stall();
    let long = tokio::spawn(join_all((0..2).map(|_| db.execute(rig.sleep(7.0)))));
    eventually("it opens", async || db.breaker.state() == Open).await;
    pause(300).await;
    rig.proxy().heal();
    eventually("it closes", async || db.breaker.state() == Closed).await;
    assert!(
        !long.is_finished(),
        "recovery did not wait for the statements"
    );
    assert!(long.await.unwrap().iter().all(Result::is_ok));
    assert!(rig.proxy().open_flows() <= 4);
}

async fn a_proxy_that_answers_pings_does_not_hide_a_silent_database(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        10,
        Config {
            probe_timeout: Some(ms(1_000)),
            ..Config::for_database()
        },
    );
    db.fill().await;
    rig.proxy().trap("SELECT 1", Trap::FreezeEach);
    let error = db.execute("SELECT 1").await.unwrap_err();
    assert!(error.to_string().contains("silent"), "{error}");
}

/// The port of a PostgreSQL that is for ever starting up.
async fn starting_server() -> u16 {
    const FIELDS: &[u8] = b"SFATAL\0VFATAL\0C57P03\0Mthe database system is starting up\0\0";
    let reply = [b"E", &(4 + FIELDS.len() as u32).to_be_bytes()[..], FIELDS].concat();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let _ = client.read(&mut [0; 1_024]).await;
            let _ = client.write_all(&reply).await;
        }
    });
    port
}

async fn mute_connections_are_retired_though_the_silence_ends_in_a_start_up(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(16, Config::for_database());
    db.fill().await;
    rig.proxy().go_silent();
    trip(&db.breaker);
    let fails_with = async |kind| cause_kind(db.execute("SELECT 1").await) == kind;
    eventually("a probe times out", async || {
        fails_with(CauseKind::TimedOut).await
    })
    .await;
    rig.proxy().switch(starting_server().await);
    rig.proxy().heal();
    eventually("a probe is turned away", async || {
        fails_with(CauseKind::NotAccepting).await
    })
    .await;
    rig.proxy().switch(rig.port);
    eventually("none is left", async || db.status().idle == 0).await;
}

async fn a_probe_that_queues_at_a_pooler_does_not_retire_the_pool(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        4,
        unhurried(Config {
            probing: false,
            ..Config::for_database()
        }),
    );
    db.fill().await;
    rig.proxy().trap("SELECT 1", Trap::FreezeEach);
    db.breaker.check_health().await.unwrap().unwrap_err();
    assert_eq!(db.status().idle, 4);
}

async fn each_cause_is_named(kind: Kind) {
    let rig = Rig::new(kind).await;
    let first_error = async |url: &str, deadline| {
        let error = breaker_error(
            Db::open(kind, url, 2, brisk())
                .within(deadline)
                .execute("SELECT 1")
                .await,
        );
        assert!(!format!("{error} {error:?}").contains(PASSWORD) && !error.is_outcome_unknown());
        error.cause().unwrap_or_else(|| panic!("{error}")).kind()
    };
    let started = Instant::now();
    assert_eq!(
        first_error(&rig.url_at(free_port()), 30_000).await,
        CauseKind::Unreachable
    );
    // Without TLS, MySQL follows a wrong password with an RSA exchange, which sqlx is not built for here.
    let is_oracle =
        kind.0 == Engine::MySql && rig.admin.number("SELECT version() LIKE '%MariaDB%'").await == 0;
    let expected = if is_oracle {
        CauseKind::Misconfigured
    } else {
        CauseKind::LoginRejected
    };
    assert_eq!(
        first_error(&rig.url().replace(PASSWORD, "marker-secret-2"), 30_000).await,
        expected
    );
    assert_eq!(
        first_error(&rig.url().replace("marker_db", "missing"), 30_000).await,
        CauseKind::LoginRejected
    );
    assert!(started.elapsed() < ms(10_000));
    rig.proxy().stall();
    assert_eq!(first_error(&rig.url(), 1_000).await, CauseKind::TimedOut);
}

async fn a_busy_pool_is_no_outage(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        2,
        unhurried(Config {
            max_waiting: 10,
            ..Config::for_database()
        }),
    );
    db.fill().await;
    let holders = tokio::spawn(join_all((0..2).map(|_| db.execute(rig.sleep(3.0)))));
    eventually("the queries run", async || rig.running("(3)").await == 2).await;
    let replies = join_all((0..15).map(|_| db.within(1_000).execute("SELECT 1"))).await;
    let limits = replies.into_iter().map(|reply| match breaker_error(reply) {
        BreakerError::Saturated(limit) => limit,
        other => panic!("{other}"),
    });
    let (busy, turned_away): (Vec<_>, Vec<_>) =
        limits.partition(|&limit| limit == Saturation::PoolBusy);
    assert_eq!(
        (busy.len(), turned_away),
        (10, vec![Saturation::TooManyWaiting; 5])
    );
    assert!(holders.await.unwrap().iter().all(Result::is_ok));
    assert_eq!((db.opened(), db.breaker.metrics().failures), (0, 0));
}

async fn the_prober_keeps_out_of_the_pool(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(2, Config::for_database());
    db.fill().await;
    pause(1_500).await;
    let connects = rig.proxy().accepted().len();
    pause(1_000).await;
    assert_eq!(
        rig.proxy().accepted().len(),
        connects,
        "an idle database is left to sleep"
    );

    rig.proxy().go_down();
    eventually("it opens", async || {
        db.execute("SELECT 1")
            .await
            .unwrap_err()
            .rejection()
            .is_some()
    })
    .await;
    pause(200).await;
    rig.proxy().stall();
    // Two probes, and the logins that were under way.
    let mut crowded = 0;
    for _ in 0..200 {
        crowded += u32::from(rig.proxy().open_flows() > 4);
        pause(20).await;
    }
    // The proxy may see a new probe just before it sees the last one close.
    assert!(crowded < 10, "{crowded}");
    rig.proxy().heal();
    eventually("it closes with no call", async || {
        db.breaker.state() == Closed
    })
    .await;
    db.fill().await;
}

async fn a_slow_connect_is_not_an_outage(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.proxy().delay_handshake(ms(1_500));
    let db = rig.db();
    db.execute(rig.sleep(2.0)).await.unwrap();
    assert_eq!((db.opened(), db.breaker.metrics().failed_probes), (0, 0));
}

async fn no_trial_gets_stuck(kind: Kind) {
    let rig = Rig::new(kind).await;
    let config = Config {
        probing: false,
        half_open_max_attempts: 1,
        success_threshold: 1,
        recovery_timeout: ms(200),
        ..brisk()
    };
    let db = rig.db_with(2, config);
    rig.proxy().go_down();
    eventually("it opens", async || {
        db.execute("SELECT 1")
            .await
            .unwrap_err()
            .rejection()
            .is_some()
    })
    .await;
    rig.proxy().heal();
    pause(250).await;
    assert!(
        tokio::time::timeout(ms(100), db.execute(rig.sleep(5.0)))
            .await
            .is_err()
    );
    assert!(tokio::spawn(db.execute(Step::Panic)).await.is_err());
    assert_eq!(db.breaker.state(), HalfOpen);
    assert!(breaker_error(db.execute(rig.sleep(3.0)).await).is_timeout());
    pause(250).await;
    assert_matches!(
        db.within(10_000).execute("SELEC").await,
        Err(Error::Call(_))
    );
    assert_eq!(db.breaker.state(), Closed);
}

async fn a_job_can_wait_for_recovery(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.proxy().go_down();
    let db = rig.db().patient();
    let jobs = tokio::spawn(join_all(
        (0..20).map(|_| db.run(How::Transaction, ["INSERT INTO t VALUES (1, 1)"])),
    ));
    eventually("it opens", async || db.breaker.state() == Open).await;
    pause(500).await;
    rig.proxy().heal();
    assert!(jobs.await.unwrap().iter().all(Result::is_ok));
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 20);
}

#[tokio::test]
async fn commit_rollback_and_streams_end_at_the_deadline() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<sqlx::Postgres>::connect(rig.url())
        .await
        .unwrap();
    db.breaker().set_mode(Mode::HoldClosed, None);
    let db = db.deadline(ms(2_000));
    let found = |error: sqlx::Error| BreakerError::find(&error).cloned().unwrap();

    rig.proxy().trap("ROLLBACK", Trap::Freeze);
    assert!(!found(db.begin().await.unwrap().rollback().await.unwrap_err()).is_outcome_unknown());
    rig.proxy().trap("COMMIT", Trap::Freeze);
    let mut transaction = db.begin().await.unwrap();
    transaction
        .execute("INSERT INTO t VALUES (1, 1)")
        .await
        .unwrap();
    assert!(found(transaction.commit().await.unwrap_err()).is_outcome_unknown());

    let trickle = "SELECT repeat('x', 20000), pg_sleep(0.1) FROM generate_series(1, 30)";
    assert_eq!(
        (&db)
            .fetch(trickle)
            .try_collect::<Vec<_>>()
            .await
            .unwrap()
            .len(),
        30,
        "only each wait is bounded"
    );
    let mut rows = (&db).fetch(trickle);
    rows.try_next().await.unwrap();
    rig.proxy().freeze();
    assert!(found(rows.try_collect::<Vec<_>>().await.unwrap_err()).is_outcome_unknown());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn instances_do_not_reconnect_all_at_once() {
    let rig = Rig::new(kinds::postgres).await;
    let instances: Vec<_> = (0..20)
        .map(|_| rig.db_with(4, unhurried(brisk())))
        .collect();
    // With no backend, the proxy still counts each attempt.
    rig.proxy().switch(free_port());
    let open = async |db: &Db| {
        while db
            .execute("SELECT 1")
            .await
            .unwrap_err()
            .rejection()
            .is_none()
        {}
    };
    join_all(instances.iter().map(open)).await;
    pause(2_000).await;
    let before = rig.proxy().accepted().len();
    pause(2_000).await;
    let healed = rig.proxy().accepted().len();
    // The pauses are random, and make about 115 on average.
    assert!(
        healed - before <= 140,
        "{} attempts in 2 s",
        healed - before
    );

    rig.proxy().delay_handshake(ms(100));
    rig.proxy().switch(support::server::POSTGRES.port);
    join_all(instances.iter().map(Db::fill)).await;
    let times = rig.proxy().accepted().split_off(healed);
    let busiest = times
        .iter()
        .map(|&from| {
            times
                .iter()
                .filter(|&&at| at >= from && at - from < ms(100))
                .count()
        })
        .max();
    assert!(
        busiest.unwrap() <= times.len() * 3 / 4,
        "{busiest:?} of {}",
        times.len()
    );
    assert!(instances.iter().all(|db| db.opened() == 1));
}

#[tokio::test]
async fn the_probe_can_be_replaced() {
    let rig = Rig::new(kinds::postgres).await;
    let db = rig.db();
    db.breaker
        .set_health_check(|| async { Err("not yet".into()) });
    rig.proxy().go_down();
    eventually("it opens", async || {
        db.execute("SELECT 1")
            .await
            .unwrap_err()
            .rejection()
            .is_some()
    })
    .await;
    rig.proxy().heal();
    pause(1_500).await;
    assert_eq!(
        db.breaker.health().last_cause.unwrap().to_string(),
        "not yet"
    );
    assert_eq!(db.breaker.state(), Open);
}
