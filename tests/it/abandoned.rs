//! Work that may commit is left to finish when its caller goes away.

use futures_util::{FutureExt, StreamExt};
use sqlx::{AssertSqlSafe, Executor, MySql, Postgres, Sqlite};
use support::rival::INSERT;

use crate::prelude::*;

on_each!(networked: a_procedure_that_waits_for_a_lock_is_finished, a_select_that_writes_is_finished);
on_each!(postgres: an_index_that_is_built_concurrently_ends_up_valid);
on_each!([postgres, postgres_deadpool, mysql, sqlite]: a_read_only_statement_is_stopped);
on_each!([sqlite, sqlite_sqlx]: a_batch_is_finished);

/// Long enough for anything that stops abandoned statements to have done so.
const A_WHILE: u64 = 1_500;

/// Drops `call` once the server shows `count` statements with `text` in them.
async fn abandon(rig: &Rig, text: &str, count: i64, call: impl Future<Output = Reply>) {
    tokio::select! {
        reply = call => panic!("it did not wait: {reply:?}"),
        _ = eventually("it runs", async || rig.running(text).await == count) => {}
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_write_that_waits_for_its_standby_stays_unseen() {
    let server = Server::postgres();
    let pools = [Pool::Bare, Pool::BuiltIn, Pool::Sqlx, Pool::Deadpool];
    let rigs = pools.map(|pool| Rig::on(Kind(Engine::Postgres, pool), Some(&server)));
    let rigs = join_all(rigs).await;
    for rig in &rigs {
        rig.set_up(["CREATE UNIQUE INDEX ON t (id)"]).await;
    }
    let require_standby = |name: &str| {
        server.psql(&format!(
            "ALTER SYSTEM SET synchronous_standby_names = '{name}'"
        ));
        server.psql("SELECT pg_reload_conf()");
    };
    require_standby("absent");
    pause(500).await;
    let insert = "INSERT INTO t VALUES (1, 1) ON CONFLICT DO NOTHING";
    let resend = async |rig: &Rig| {
        let db = rig.db();
        abandon(rig, "ON CONFLICT", 1, db.execute(insert)).await;
        let resent = tokio::spawn(db.execute(insert));
        pause(2 * A_WHILE).await;
        assert!(!resent.is_finished(), "{:?} acknowledged it", rig.kind);
        assert_eq!(rig.rows().await, 0, "{:?}", rig.kind);
        (rig.admin.clone(), resent)
    };
    let resent = join_all(rigs.iter().map(resend)).await;
    require_standby("");
    for (admin, resent) in resent {
        resent.await.unwrap().unwrap();
        assert_eq!(admin.number("SELECT count(*) FROM t").await, 1);
    }
}

/// Abandons `sql`, which writes a row and then waits for a lock, by a drop, a deadline, and on sqlx.
async fn is_finished_behind_a_lock(kind: Kind, routine: &str, sql: &str) {
    let rig = Rig::new(kind).await;
    rig.add_locks().await;
    rig.set_up([routine]).await;
    let (holder, db, bare) = (rig.session(), rig.db(), rig.bare());
    holder
        .execute("BEGIN; UPDATE locks SET n = 0")
        .await
        .unwrap();
    let waiting = if kind.0 == Engine::MySql {
        "n + 10"
    } else {
        "transfer"
    };
    db.fill().await;
    abandon(&rig, waiting, 1, bare.statement(sql)).await;
    abandon(&rig, waiting, 2, db.statement(sql)).await;
    assert!(
        db.within(500)
            .execute(sql)
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
    pause(A_WHILE).await;
    holder.execute("COMMIT").await.unwrap();
    rig.quiet().await;
    let credited = rig.admin.number("SELECT n FROM locks WHERE id = 1").await;
    assert_eq!((rig.rows().await, credited), (3, 30));
}

const TRANSFER: &str = "INSERT INTO t VALUES (1, -10); UPDATE locks SET n = n + 10 WHERE id = 1;";

async fn a_procedure_that_waits_for_a_lock_is_finished(kind: Kind) {
    let routine = match kind.0 {
        Engine::Postgres => format!("CREATE PROCEDURE transfer() LANGUAGE sql AS '{TRANSFER}'"),
        _ => format!("CREATE PROCEDURE transfer() BEGIN {TRANSFER} END"),
    };
    is_finished_behind_a_lock(kind, &routine, "CALL transfer()").await;
}

async fn a_select_that_writes_is_finished(kind: Kind) {
    let routine = match kind.0 {
        Engine::Postgres => {
            format!("CREATE FUNCTION transfer() RETURNS int LANGUAGE sql AS '{TRANSFER} SELECT 1'")
        }
        _ => format!("CREATE FUNCTION transfer() RETURNS INT BEGIN {TRANSFER} RETURN 1; END"),
    };
    is_finished_behind_a_lock(kind, &routine, "SELECT transfer()").await;
}

async fn a_batch_is_finished(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    let call = db.execute(format!("{INSERT}; {}; {INSERT}", rig.sleep(0.4)));
    tokio::select! {
        reply = call => panic!("it did not take its time: {reply:?}"),
        _ = eventually("it has begun", async || rig.rows().await > 0) => {}
    }
    assert_eq!(db.number("SELECT count(*) FROM t").await, 2);
}

async fn an_index_that_is_built_concurrently_ends_up_valid(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (holder, db) = (rig.session(), rig.db());
    db.execute("SELECT 1").await.unwrap();
    holder.run(How::Execute, ["BEGIN", INSERT]).await.unwrap();
    let build = db
        .within(300)
        .execute("CREATE UNIQUE INDEX CONCURRENTLY one ON t (id)");
    assert!(build.await.unwrap_err().is_outcome_unknown());
    pause(A_WHILE).await;
    holder.execute("COMMIT").await.unwrap();
    rig.quiet().await;
    let valid = "SELECT count(*) FROM pg_index WHERE indrelid = 't'::regclass AND indisvalid";
    assert_eq!(rig.admin.number(valid).await, 1);
}

async fn a_read_only_statement_is_stopped(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    db.execute("SELECT 1").await.unwrap();
    if kind.0 == Engine::MySql {
        // ProxySQL would take a plain `KILL` for one of its own sessions.
        rig.proxy().trap("\x03KILL", Trap::FreezeEach);
    }
    let late = db
        .within(300)
        .run(How::ReadOnlyTransaction, [rig.sleep(300.0)]);
    assert_matches!(breaker_error(late.await), BreakerError::Unavailable(_));
    db.within(15_000).execute(INSERT).await.unwrap();
}

/// Takes one row of an `INSERT .. RETURNING` and drops the stream, on each kind of sqlx pool.
macro_rules! rows_that_nobody_reads {
    ($name:ident, $DB:ty, $kind:ident, $set_up:expr, $insert:expr, $rows:expr) => {
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $name() {
            async fn take_one(pool: impl Executor<'_, Database = $DB>) {
                let mut rows = sqlx::query(AssertSqlSafe($insert)).fetch(pool);
                rows.next().map(Option::unwrap).await.unwrap();
            }
            let rig = Rig::new(kinds::$kind).await;
            rig.set_up([$set_up]).await;
            let bare = sqlx::Pool::<$DB>::connect_lazy(&rig.direct_url()).unwrap();
            let breaker = DatabaseCircuitBreaker::new("database", Config::for_database()).unwrap();
            let wrapped = breaker.wrap(sqlx::Pool::<$DB>::connect_lazy(&rig.direct_url()).unwrap());
            let built_in = GuardedPool::<$DB>::connect(rig.direct_url()).await.unwrap();
            take_one(&bare).await;
            take_one(&wrapped).await;
            take_one(&built_in).await;
            eventually("every row is there", async || rig.rows().await == 3 * $rows).await;
        }
    };
}

rows_that_nobody_reads!(
    rows_ahead_of_a_slow_deferred_trigger_are_committed,
    Postgres,
    postgres,
    "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM pg_sleep(1.5); RETURN NULL; END'; \
     CREATE CONSTRAINT TRIGGER slow AFTER INSERT ON t INITIALLY DEFERRED FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION slow()",
    "INSERT INTO t SELECT i, i FROM generate_series(1, 2000) i RETURNING id",
    2_000
);
rows_that_nobody_reads!(
    unread_rows_are_committed_on_postgres,
    Postgres,
    postgres,
    "SELECT 1",
    "INSERT INTO t SELECT i, i FROM generate_series(1, 5000) i RETURNING repeat('x', 8000)",
    5_000
);
rows_that_nobody_reads!(
    unread_rows_are_committed_on_mariadb,
    MySql,
    mysql,
    "CREATE FUNCTION put(a INT) RETURNS TEXT BEGIN INSERT INTO t VALUES (a, a); RETURN repeat('x', 8000); END",
    match support::server::is_mariadb() {
        true => "INSERT INTO t SELECT seq, seq FROM seq_1_to_5000 RETURNING repeat('x', 8000)",
        false =>
            "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c WHERE i < 100) SELECT put(a.i) FROM c a, c b WHERE b.i <= 50",
    },
    5_000
);
rows_that_nobody_reads!(
    unread_rows_are_committed_on_sqlite,
    Sqlite,
    sqlite,
    "SELECT 1",
    "WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c WHERE i < 5000) INSERT INTO t SELECT i, i FROM c RETURNING id",
    5_000
);
