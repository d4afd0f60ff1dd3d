//! What is particular to SQLite.

use sqlx::{Executor, Sqlite};

use crate::prelude::*;

on_each!([sqlite, sqlite_sqlx]:
    contention_loses_no_increment,
    an_in_memory_database_survives_cancellation_and_a_trip,
    a_damaged_file_opens_the_circuit_and_the_probe_never_creates_one,
    a_write_that_cannot_commit_is_not_acknowledged,
    nothing_autocommits_after_sqlite_rolls_back
);

async fn contention_loses_no_increment(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin
        .execute("INSERT INTO t VALUES (1, 0)")
        .await
        .unwrap();
    let db = rig.db();
    let worker = async |worker| {
        let mut acknowledged = 0;
        for _ in 0..100 {
            let reply = match worker % 2 {
                0 => db
                    .run(
                        How::Transaction,
                        ["SELECT n FROM t", "UPDATE t SET n = n + 1"],
                    )
                    .await
                    .map(Some)
                    .unwrap(),
                _ => db
                    .run(
                        How::Execute,
                        [
                            "BEGIN",
                            "SELECT n FROM t",
                            "UPDATE t SET n = n + 1",
                            "COMMIT",
                        ],
                    )
                    .await
                    .ok(),
            };
            acknowledged += i64::from(reply.is_some());
        }
        acknowledged
    };
    let acknowledged: i64 = join_all((0..8).map(worker)).await.into_iter().sum();
    assert_eq!(
        (rig.admin.number("SELECT n FROM t").await, db.opened()),
        (acknowledged, 0)
    );
}

async fn an_in_memory_database_survives_cancellation_and_a_trip(kind: Kind) {
    use futures_util::FutureExt;
    let db = Db::open(kind, "sqlite::memory:", 1, Config::for_database());
    db.run(
        How::Execute,
        ["CREATE TABLE t (n)", "INSERT INTO t VALUES (7)"],
    )
    .await
    .unwrap();
    for call in 0..200 {
        let mut work = db.run(How::Transaction, ["SELECT n FROM t", "SELECT 2"]);
        for _ in 0..call % 8 {
            if (&mut work).now_or_never().is_some() {
                break;
            }
            tokio::task::yield_now().await;
        }
    }
    (0..3).for_each(|_| db.breaker.admit().unwrap().failure("forced"));
    db.recovers().await;
    assert_eq!((db.number("SELECT n FROM t").await, db.opened()), (7, 1));
}

async fn a_damaged_file_opens_the_circuit_and_the_probe_never_creates_one(kind: Kind) {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("data");
    let db = Db::open(
        kind,
        &format!("sqlite://{}?mode=rwc", path.display()),
        2,
        Config::for_database(),
    );
    db.run(
        How::Execute,
        ["CREATE TABLE t (n)", "INSERT INTO t VALUES (7)"],
    )
    .await
    .unwrap();
    let intact = std::fs::read(&path).unwrap();
    std::fs::write(&path, [0xab; 8192]).unwrap();
    eventually("it opens", async || {
        db.execute("SELECT n FROM t")
            .await
            .unwrap_err()
            .rejection()
            .is_some()
    })
    .await;
    eventually("a probe fails", async || {
        db.breaker.metrics().failed_probes > 0
    })
    .await;
    assert_eq!(cause_kind(db.execute("SELECT 1").await), CauseKind::Storage);

    std::fs::remove_file(&path).unwrap();
    eventually("the probe misses it", async || {
        cause_kind(db.execute("SELECT 1").await) == CauseKind::Unreachable
    })
    .await;
    assert!(!path.exists());
    std::fs::write(dir.path().join("restored"), intact).unwrap();
    std::fs::rename(dir.path().join("restored"), &path).unwrap();
    db.recovers().await;
    assert_eq!(db.number("SELECT n FROM t").await, 7);
}

async fn a_write_that_cannot_commit_is_not_acknowledged(kind: Kind) {
    let dir = tempfile::tempdir().unwrap();
    let url = format!("sqlite://{}?mode=rwc", dir.path().join("data").display());
    let db = Db::open(kind, &url, 1, Config::for_database());
    db.run(
        How::Execute,
        [
            "CREATE TABLE t (n)",
            "INSERT INTO t VALUES (1)",
            "PRAGMA busy_timeout = 20",
        ],
    )
    .await
    .unwrap();
    let reader = sqlx::SqlitePool::connect(&url).await.unwrap();
    let mut reading = reader.begin().await.unwrap();
    reading.fetch_all("SELECT * FROM t").await.unwrap();
    for sql in [
        "INSERT INTO t VALUES (2) RETURNING n",
        "WITH v AS (SELECT 2) INSERT INTO t SELECT * FROM v RETURNING n",
    ] {
        assert_matches!(
            db.execute(Step::One(sql.into())).await,
            Err(Error::Call(_)),
            "{sql}"
        );
    }
    assert_eq!(db.opened(), 0);
}

async fn nothing_autocommits_after_sqlite_rolls_back(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin
        .execute("CREATE UNIQUE INDEX one ON t (id)")
        .await
        .unwrap();
    let (db, first) = (rig.db(), Step::from("INSERT INTO t VALUES (1, 1)"));
    let attempt = |sql: &str| Step::Try(Box::new(sql.into()));
    let rolls_back = attempt("INSERT OR ROLLBACK INTO t VALUES (1, 1)");
    for steps in [
        vec![first.clone(), rolls_back.clone()],
        vec![
            first.clone(),
            rolls_back,
            attempt("INSERT INTO t VALUES (2, 2)"),
        ],
    ] {
        assert_matches!(
            breaker_error(db.run(How::Transaction, steps).await),
            BreakerError::RolledBack(_)
        );
    }
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 0);
    db.run(
        How::Transaction,
        [
            first,
            attempt("INSERT INTO t VALUES (1, 1)"),
            "INSERT INTO t VALUES (2, 2)".into(),
        ],
    )
    .await
    .unwrap();
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 2);
}

#[tokio::test]
async fn an_in_memory_database_outlives_the_pool_s_timeouts() {
    let db = GuardedPool::<Sqlite>::builder(":memory:")
        .idle_timeout(ms(1))
        .max_lifetime(ms(1))
        .build()
        .unwrap();
    sqlx::raw_sql("CREATE TABLE t (n)")
        .execute(&db)
        .await
        .unwrap();
    pause(1_200).await;
    sqlx::raw_sql("SELECT * FROM t").execute(&db).await.unwrap();
}

#[tokio::test]
async fn a_health_check_ahead_of_the_first_call_does_not_keep_the_file_from_being_made() {
    let dir = tempfile::tempdir().unwrap();
    let db = Db::open(
        kinds::sqlite,
        &format!("sqlite://{}/new?mode=rwc", dir.path().display()),
        1,
        Config::for_database(),
    );
    assert!(db.breaker.check_health().await.unwrap().is_err());
    pause(500).await;
    db.execute("CREATE TABLE t (n)").await.unwrap();
}

on_each!([sqlite, sqlite_sqlx]: a_file_that_is_moved_away_and_back_keeps_its_rows);

async fn a_file_that_is_moved_away_and_back_keeps_its_rows(kind: Kind) {
    let dir = tempfile::tempdir().unwrap();
    let (path, away) = (dir.path().join("data"), dir.path().join("away"));
    let db = Db::open(
        kind,
        &format!("sqlite://{}?mode=rwc", path.display()),
        1,
        brisk(),
    );
    let set_up = [
        "PRAGMA journal_mode = WAL",
        "CREATE TABLE t AS SELECT 7 AS n",
    ];
    db.run(How::Execute, set_up).await.unwrap();
    std::fs::rename(&path, &away).unwrap();
    for _ in 0..3 {
        db.execute("SELECT n FROM t").await.unwrap_err();
    }
    std::fs::rename(&away, &path).unwrap();
    db.recovers().await;
    assert_eq!(db.number("SELECT n FROM t").await, 7);
}
