//! Logins that are slow, refused or hung hold up neither statements nor other logins.

use sqlx::{Executor, Postgres};

use crate::prelude::*;

on_each!(postgres: a_lost_session_does_not_empty_the_pool_of_a_server_that_takes_no_logins);
on_each!(networked: slow_logins_do_not_end_long_statements, a_long_statement_costs_one_login_for_probes);
on_each!([postgres, postgres_deadpool, mysql_sqlx]: the_first_caller_waits_for_a_waking_database);

async fn a_lost_session_does_not_empty_the_pool_of_a_server_that_takes_no_logins(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (db, control) = (rig.db(), rig.bare());
    tokio::join!(db.fill(), control.fill());
    support::server::POSTGRES.psql(&format!(
        "ALTER DATABASE {} ALLOW_CONNECTIONS false",
        rig.name
    ));
    for db in [&db, &control] {
        let lost = db.execute("SELECT pg_terminate_backend(pg_backend_pid())");
        lost.await.unwrap_err();
        assert_all_served(&traffic(100, 10, |_| db.statement("SELECT 1")).await);
    }
    assert_eq!((db.status().idle, db.opened()), (9, 0));
}

async fn slow_logins_do_not_end_long_statements(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(2, Config::for_database());
    db.fill().await;
    rig.proxy().delay_handshake(ms(5_000));
    assert_all_served(&join_all((0..2).map(|_| db.statement(rig.sleep(6.0)))).await);
    db.statement("SELECT 1").await.unwrap();
}

async fn a_long_statement_costs_one_login_for_probes(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.db().statement(rig.sleep(4.0)).await.unwrap();
    assert!(
        rig.proxy().accepted().len() <= 3,
        "{}",
        rig.proxy().accepted().len()
    );
}

async fn the_first_caller_waits_for_a_waking_database(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.proxy().delay_handshake(ms(6_000));
    let (db, control) = (rig.db(), rig.bare());
    assert_all_served(&join_all([db.statement("SELECT 1"), control.statement("SELECT 1")]).await);
}

#[tokio::test]
async fn connect_waits_for_a_port_to_open_and_for_a_slow_login() {
    let rig = Rig::new(kinds::postgres).await;
    rig.proxy().go_down();
    rig.proxy().delay_handshake(ms(3_000));
    let (connected, ()) = tokio::join!(GuardedPool::<Postgres>::connect(rig.url()), async {
        pause(2_500).await;
        rig.proxy().heal();
    });
    sqlx::raw_sql("SELECT 1")
        .execute(&connected.unwrap())
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn hooks_that_hang_hold_up_no_other_login() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::builder(rig.url())
        .max_size(2)
        .after_connect(|c| {
            Box::pin(async move { c.execute("SELECT pg_sleep(0.5)").await.map(drop) })
        })
        .build()
        .unwrap()
        .deadline(ms(15_000));
    let calls = join_all((0..2).map(|_| sqlx::raw_sql("SELECT 1").execute(&db)));
    let (replies, ()) = tokio::join!(calls, async {
        eventually("the hooks run", async || rig.running("pg_sleep").await == 2).await;
        rig.proxy().go_silent();
        pause(3_000).await;
        rig.proxy().heal();
    });
    // The circuit may have opened on them. The next caller must not wait for the hooks.
    assert!(replies.iter().all(|reply| {
        reply
            .as_ref()
            .err()
            .is_none_or(|error| !BreakerError::find(error).unwrap().is_outcome_unknown())
    }));
    sqlx::raw_sql("SELECT 1")
        .execute(&db.wait_for_recovery().deadline(ms(8_000)))
        .await
        .unwrap();
}

#[test]
fn a_pool_outlives_the_runtime_that_first_used_it() {
    let runtime = || {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap()
    };
    for kind in [kinds::postgres, kinds::mysql, kinds::sqlite] {
        let rig = runtime().block_on(Rig::new(kind));
        let db = rig.db();
        for _ in 0..3 {
            runtime()
                .block_on(db.statement("INSERT INTO t VALUES (1, 1)"))
                .unwrap();
        }
    }
}

/// The clock is paused, so that an hour of silence takes no time.
#[tokio::test]
async fn a_silent_mysql_is_sent_too_few_handshakes_to_block_the_host() {
    let rig = Rig::new(kinds::mysql).await;
    let config = Config::for_database();
    let breaker = CircuitBreaker::with_clock("database", config, Clock::tokio()).unwrap();
    let builder = GuardedPool::<sqlx::MySql>::builder(rig.url()).breaker(breaker);
    let db = builder.connect().await.unwrap();
    rig.proxy().go_silent();
    tokio::time::pause();
    for _ in 0..1_200 {
        let db = db.clone();
        tokio::spawn(async move { sqlx::raw_sql("SELECT 1").execute(&db).await });
        pause(3_000).await;
        // The proxy runs in real time.
        std::thread::sleep(ms(1));
    }
    let handshakes = rig.proxy().accepted().len();
    assert!((20..90).contains(&handshakes), "{handshakes}");
}

#[tokio::test]
async fn a_slow_hook_of_a_wrapped_pool_is_waited_for() {
    let rig = Rig::new(kinds::postgres).await;
    let runs = Arc::new(AtomicUsize::new(0));
    let counter = runs.clone();
    let options = sqlx::postgres::PgPoolOptions::new().after_connect(move |_, _| {
        counter.fetch_add(1, SeqCst);
        Box::pin(async {
            pause(2_000).await;
            Ok(())
        })
    });
    let breaker = DatabaseCircuitBreaker::new("own", Config::for_database()).unwrap();
    let db = breaker.wrap(options.connect_lazy(&rig.url()).unwrap());
    let call = sqlx::query("SELECT 1")
        .execute(&db.deadline(ms(15_000)))
        .await;
    call.unwrap();
    assert!(runs.load(SeqCst) <= 2, "{runs:?}");
}
