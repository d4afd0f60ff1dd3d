//! A primary that stops taking writes, and the server that takes over.

use sqlx::Postgres;

use crate::prelude::*;

on_each!(networked: the_pool_leaves_a_read_only_server);
on_each!([postgres, postgres_deadpool, sqlite]: full_storage_degrades_and_reads_go_on);

const INSERT: &str = "INSERT INTO t VALUES (1, 1)";

async fn the_pool_leaves_a_read_only_server(kind: Kind) {
    let is_postgres = kind.0 == Engine::Postgres;
    let old = if is_postgres {
        Server::postgres()
    } else {
        Server::mysql()
    };
    let new = Rig::new(kind).await;
    let rig = Rig::named(kind, Some(&old), new.name.clone()).await;
    let db = rig.db_with(4, unhurried(Config::for_database()));
    db.fill().await;
    if is_postgres {
        old.psql("ALTER SYSTEM SET default_transaction_read_only = on");
        old.psql("SELECT pg_reload_conf()");
    } else {
        old.mysql_admin("SET GLOBAL read_only = 1");
    }
    let is_read_only = || {
        db.breaker
            .health()
            .degraded
            .contains(&Degradation::ReadOnly)
    };
    eventually("health says so", async || {
        db.execute(INSERT).await.is_err() && is_read_only()
    })
    .await;
    for _ in 0..50 {
        db.execute("SELECT count(*) FROM t").await.unwrap();
        assert_matches!(db.execute(INSERT).await, Err(Error::Call(_)));
        pause(20).await;
    }
    assert!(is_read_only() && db.opened() == 0);

    // One that is on its way back to a user's sqlx pool could be handed on before it is closed.
    eventually("every connection is back", async || {
        db.status().idle == db.status().size
    })
    .await;
    rig.proxy().switch(new.port);
    eventually("the prober finds the new primary", async || !is_read_only()).await;
    let replies = join_all((0..8).map(|_| db.execute(INSERT))).await;
    assert!(replies.iter().all(Result::is_ok), "{replies:?}");
    assert_eq!(new.admin.number("SELECT count(*) FROM t").await, 8);
    eventually("no session is left on the old server", async || {
        rig.proxy().open_flows() <= 5
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn several_urls_follow_a_promotion() {
    let primary = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&primary)).await;
    let standby = Server::standby_of(primary.port);
    let builder = GuardedPool::<Postgres>::builder(rig.url_at(standby.port));
    let db = builder
        .failover(rig.url_at(free_port()))
        .failover(rig.url())
        .build()
        .unwrap();
    sqlx::raw_sql(INSERT).execute(&db).await.unwrap();

    let for_reads = GuardedPool::<Postgres>::builder(rig.url_at(standby.port))
        .replica()
        .build()
        .unwrap();
    assert!(
        sqlx::raw_sql(INSERT)
            .execute(&for_reads)
            .await
            .unwrap_err()
            .as_database_error()
            .is_some()
    );

    eventually("the standby has the row", async || {
        sqlx::raw_sql("SELECT * FROM t")
            .fetch_one(&for_reads)
            .await
            .is_ok()
    })
    .await;
    primary.stop();
    let read = async || {
        db.read(async |c| {
            sqlx::query_scalar::<_, i64>("SELECT count(*) FROM t")
                .fetch_one(c)
                .await
        })
        .await
    };
    eventually("the standby serves reads that fall back", async || {
        let count = async |c: &mut Conn<Postgres>| {
            sqlx::query_scalar::<_, i64>("SELECT count(*) FROM t")
                .fetch_one(c)
                .await
        };
        let answer = db.fallback().read(count).await;
        answer.is_ok_and(|answer| (answer.value, answer.source) == (1, Source::Replica))
    })
    .await;
    assert!(read().await.is_err(), "a plain read is never behind");
    assert!(!for_reads.health().degraded.contains(&Degradation::ReadOnly));
    assert!(sqlx::raw_sql(INSERT).execute(&db).await.is_err());

    standby.psql("SELECT pg_promote()");
    eventually("writes resume", async || {
        sqlx::raw_sql(INSERT).execute(&db).await.is_ok()
    })
    .await;
    assert!(!db.health().degraded.contains(&Degradation::ReadOnly));
    assert_eq!(read().await.unwrap(), 2);
}

async fn full_storage_degrades_and_reads_go_on(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    let (fill, free, write) = match kind.0 {
        Engine::Sqlite => (
            "PRAGMA max_page_count = 1",
            "PRAGMA max_page_count = 9999",
            "INSERT INTO t VALUES (1, zeroblob(99999))",
        ),
        _ => (
            "CREATE FUNCTION no_room() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN RAISE disk_full; END$$; \
             CREATE TRIGGER no_room BEFORE INSERT ON t EXECUTE FUNCTION no_room()",
            "DROP TRIGGER no_room ON t",
            INSERT,
        ),
    };
    db.execute(fill).await.unwrap();
    for _ in 0..50 {
        assert_matches!(db.execute(write).await, Err(Error::Call(_)));
        db.execute("SELECT count(*) FROM t").await.unwrap();
    }
    let is_failing = || {
        db.breaker
            .health()
            .degraded
            .contains(&Degradation::WritesFailing)
    };
    db.breaker.check_health().await.unwrap().unwrap();
    assert!(is_failing(), "a passing probe proves nothing about writes");
    db.run(How::Execute, [free, write]).await.unwrap();
    assert!(!is_failing() && db.opened() == 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writes_that_wait_for_a_missing_standby_leave_room_for_reads() {
    let server = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&server)).await;
    let db = rig.db_with(10, brisk());
    let require_standby = |name: &str| {
        server.psql(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{name}'"
        ));
        server.psql("SELECT pg_reload_conf()");
    };
    db.fill().await;
    require_standby("absent");
    pause(500).await;
    let call = |index: usize| {
        if index.is_multiple_of(2) {
            db.within(5_000).statement("SELECT 1")
        } else {
            db.statement(INSERT)
        }
    };
    let replies = traffic(500, 10, call).await;
    assert!(replies.iter().step_by(2).all(Result::is_ok));
    assert!(replies.iter().skip(1).step_by(2).all(Result::is_err));
    assert!(replies.iter().any(|reply| matches!(
        reply,
        Err(Error::Breaker(BreakerError::Saturated(
            Saturation::PoolBusy
        )))
    )));
    assert!(
        db.breaker
            .health()
            .degraded
            .contains(&Degradation::WritesFailing)
    );
    assert!(rig.running("INSERT").await <= 8);

    require_standby("");
    eventually("a write succeeds", async || {
        db.execute(INSERT).await.is_ok()
    })
    .await;
    assert!(
        join_all((0..10).map(|_| db.within(5_000).execute(INSERT)))
            .await
            .iter()
            .all(Result::is_ok)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_failed_connect_does_not_move_a_working_pool_to_the_standby() {
    let primary = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&primary)).await;
    let standby = Server::standby_of(primary.port);
    let db = GuardedPool::<Postgres>::builder(rig.url())
        .failover(rig.url_at(standby.port))
        .build()
        .unwrap();
    sqlx::raw_sql(INSERT).execute(&db).await.unwrap();
    for fault in [support::proxy::Proxy::refuse, support::proxy::Proxy::stall] {
        fault(rig.proxy());
        let _ = db.breaker().check_health().await;
        sqlx::raw_sql(INSERT).execute(&db).await.unwrap();
    }
}
