//! New connections fail while the pooled ones work, so those must be kept and keep serving.

use crate::prelude::*;

on_each!(networked:
    pooled_connections_keep_serving_when_new_ones_are_refused,
    a_pool_full_of_unwatched_closures_keeps_serving_too,
    one_stuck_checkout_does_not_cost_the_pool_its_working_connections,
    hanging_connects_do_not_open_the_circuit,
    connections_that_were_busy_serve_again_while_connects_hang,
    one_lost_connection_does_not_retire_the_rest,
    a_busy_pool_is_spared_too_while_connects_hang,
    connections_lost_together_count_once_though_the_rest_are_spared
);
on_each!(postgres: a_connection_limit_is_named_and_pooled_connections_keep_serving);

async fn a_connection_limit_is_named_and_pooled_connections_keep_serving(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.execute("SELECT 1").await.unwrap();
    rig.admin
        .execute(format!("ALTER DATABASE {} CONNECTION LIMIT 0", rig.name))
        .await
        .unwrap();
    assert_eq!(
        cause_kind(rig.db().execute("SELECT 1").await),
        CauseKind::TooManyConnections
    );
    let replies =
        join_all([1.5, 0.01, 0.01, 0.01].map(|seconds| db.execute(rig.sleep(seconds)))).await;
    assert!(replies.iter().all(Result::is_ok), "{replies:?}");
    assert_eq!(db.opened(), 0);
}

async fn pooled_connections_keep_serving_when_new_ones_are_refused(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    join_all((0..2).map(|_| db.execute(rig.sleep(0.1)))).await;
    rig.proxy().refuse();
    let mut replies = traffic(100, 5, |_| db.execute(rig.sleep(0.02))).await;
    assert!(db.breaker.check_health().await.unwrap().is_err());
    pause(1_500).await;
    replies.extend(join_all((0..4).map(|_| db.execute(rig.sleep(0.25)))).await);
    assert!(
        replies.iter().all(Result::is_ok),
        "{:?}",
        replies.iter().find(|reply| reply.is_err())
    );
    assert_eq!(db.opened(), 0);
}

async fn a_pool_full_of_unwatched_closures_keeps_serving_too(kind: Kind) {
    let rig = Rig::new(kind).await;
    let pools = [kind, Kind(kind.0, Pool::Bare)]
        .map(|kind| Db::open(kind, &rig.url(), 2, Config::for_database()));
    join_all(pools.iter().map(Db::fill)).await;
    rig.proxy().refuse();
    let replies = pools.iter().map(async |db| {
        let steps = vec![Step::Raw(rig.sleep(0.1)); 40];
        let jobs = join_all((0..2).map(|_| db.run(How::Execute, steps.clone())));
        let queued = traffic(10, 300, |_| db.statement("SELECT 1"));
        let (jobs, queued) = tokio::join!(biased; jobs, queued);
        jobs.into_iter().chain(queued).collect::<Vec<_>>()
    });
    for replies in join_all(replies).await {
        assert_all_served(&replies);
    }
    assert_eq!(pools[0].opened(), 0);
}

async fn one_stuck_checkout_does_not_cost_the_pool_its_working_connections(kind: Kind) {
    let rig = Rig::new(kind).await;
    // sqlx's own check is PostgreSQL's Sync or MySQL's COM_PING.
    let ping = match kind {
        kinds::postgres_sqlx => "S\0\0\0\x04",
        kinds::mysql_sqlx => "\x01\0\0\0\x0e",
        kinds::mysql => "/* circuit_breaker */",
        _ => "SELECT 1",
    };
    for probing in [true, false] {
        rig.proxy().heal();
        rig.proxy().clear_trap();
        let db = rig.db_with(
            3,
            Config {
                probing,
                ..Config::for_database()
            },
        );
        db.fill().await;
        rig.proxy().refuse();
        if probing {
            db.breaker.check_health().await.unwrap().unwrap_err();
        }
        // A probe may take the trap, or the monitor may just have checked the connections itself.
        eventually("a check hangs", async || {
            rig.proxy().trap(ping, Trap::Freeze);
            pause(600).await;
            db.within(15_000).execute("SELECT 2").await.unwrap();
            pause(300).await;
            db.status().idle < 3
        })
        .await;
        eventually("only the mute one is gone", async || db.status().idle == 2).await;
        assert_eq!(db.opened(), 0);
    }
}

async fn hanging_connects_do_not_open_the_circuit(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        4,
        Config {
            probe_timeout: Some(ms(1_000)),
            ..Config::for_database()
        },
    );
    db.fill().await;
    db.time_a_connect().await;
    rig.proxy().stall();
    db.execute(rig.sleep(5.5)).await.unwrap();
    db.execute("SELECT 1").await.unwrap();
    assert_eq!(db.opened(), 0);
}

async fn connections_that_were_busy_serve_again_while_connects_hang(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(2, Config::for_database());
    db.fill().await;
    db.time_a_connect().await;
    let busy = join_all((0..2).map(|_| db.execute(rig.sleep(2.5))));
    rig.proxy().stall();
    assert!(busy.await.iter().all(Result::is_ok));
    db.recovers().await;
}

async fn one_lost_connection_does_not_retire_the_rest(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(4, unhurried(Config::for_database()));
    db.fill().await;
    rig.proxy().refuse();
    db.breaker.check_health().await.unwrap().unwrap_err();
    survives_a_lost_connection(&rig, &db).await;
}

async fn survives_a_lost_connection(rig: &Rig, db: &Db) {
    rig.proxy().trap("doomed", Trap::LoseReply);
    assert!(
        db.execute("SELECT 1 AS doomed")
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
    db.execute("SELECT 1").await.unwrap();
    assert_eq!(db.opened(), 0);
}

async fn a_busy_pool_is_spared_too_while_connects_hang(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(3, unhurried(Config::for_database()));
    db.fill().await;
    rig.proxy().stall();
    let has_probed = AtomicBool::new(false);
    let callers = join_all((0..8).map(async |_| {
        while !has_probed.load(SeqCst) {
            db.execute(rig.sleep(0.02)).await.unwrap();
        }
    }));
    tokio::join!(callers, async {
        db.breaker.check_health().await.unwrap().unwrap_err();
        has_probed.store(true, SeqCst);
    });
    survives_a_lost_connection(&rig, &db).await;
}

async fn connections_lost_together_count_once_though_the_rest_are_spared(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        6,
        unhurried(Config {
            probing: false,
            ..Config::for_database()
        }),
    );
    db.fill().await;
    rig.proxy().refuse();
    db.breaker.check_health().await.unwrap().unwrap_err();
    let sent = tokio::spawn(join_all((0..4).map(|_| db.execute(rig.sleep(20.0)))));
    eventually("the queries run", async || rig.running("(20)").await == 4).await;
    db.execute("SELECT 1").await.unwrap();
    rig.proxy().heal();
    rig.proxy().reset();
    assert!(
        sent.await
            .unwrap()
            .into_iter()
            .all(|reply| reply.unwrap_err().is_outcome_unknown())
    );
    db.execute("INSERT INTO t VALUES (1, 1)").await.unwrap();
    assert_eq!(db.opened(), 0);
}

#[tokio::test]
async fn a_server_that_is_shutting_down_gracefully_serves_the_callers_in_the_queue() {
    let rig = Rig::alone(kinds::postgres).await;
    let db = rig.db_with(1, Config::for_database());
    db.fill().await;
    rig.server().stop_gracefully();
    let calls = [rig.sleep(4.0), "SELECT 1".to_owned()].map(|sql| db.statement(sql));
    assert_all_served(&join_all(calls).await);
}
