//! What `GuardedPool` adds to sqlx's idioms: errors that say more, deadlines, resizing and eviction.

use futures_util::TryStreamExt;
use sqlx::{Executor, Postgres, Sqlite, postgres::PgPoolCopyExt};

use crate::prelude::*;

const INSERT: &str = "INSERT INTO t VALUES (1, 1)";
const SLOW_INSERT: &str = "INSERT INTO t SELECT 1, 1 FROM pg_sleep(2)";

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

impl<E: Into<Self>> From<Error<E>> for AppError {
    fn from(error: Error<E>) -> Self {
        match error {
            Error::Call(error) => error.into(),
            Error::Breaker(error) => sqlx::Error::from(error).into(),
        }
    }
}

async fn open(size: usize) -> (Rig, GuardedPool<Postgres>) {
    let rig = Rig::new(kinds::postgres).await;
    let builder = GuardedPool::builder(rig.url()).config(unhurried(Config::for_database()));
    let db = builder.max_size(size).connect().await.unwrap();
    (rig, db)
}

async fn pid(executor: impl sqlx::PgExecutor<'_>) -> i32 {
    let query = sqlx::query_scalar("SELECT pg_backend_pid()");
    query.fetch_one(executor).await.unwrap()
}

#[tokio::test]
async fn each_task_finds_the_reason_for_its_own_pool_timeout() {
    let ((_rig, busy), (_other, open)) = (open(1).await, open(1).await);
    let _held = busy.acquire().await.unwrap();
    open.breaker().set_mode(Mode::HoldOpen, None);
    let both_failed = Arc::new(tokio::sync::Barrier::new(2));
    let [saturated, rejected] = [busy.deadline(ms(100)), open.clone()].map(|db| {
        let both_failed = both_failed.clone();
        tokio::spawn(async move {
            let error = AppError::from(db.acquire().await.unwrap_err());
            assert_matches!(error, AppError::Database(sqlx::Error::PoolTimedOut));
            both_failed.wait().await;
            BreakerError::find(&error).cloned().unwrap()
        })
    });
    assert_matches!(
        saturated.await.unwrap(),
        BreakerError::Saturated(Saturation::PoolBusy)
    );
    assert_eq!(
        rejected.await.unwrap().rejection().unwrap().code(),
        Code::Open
    );
    let unexplained = BreakerError::find(&sqlx::Error::PoolTimedOut);
    assert_matches!(unexplained, Some(BreakerError::Unavailable(_)));

    open.close().await;
    let closed = open.acquire().await.unwrap_err();
    assert_matches!(closed, sqlx::Error::PoolClosed);
    assert_eq!(
        BreakerError::find(&closed).unwrap().cause().unwrap().kind(),
        CauseKind::Closed
    );
}

#[tokio::test]
async fn retrying_on_io_does_not_repeat_a_write_that_is_still_running() {
    let (rig, db) = open(3).await;
    let mut last = None;
    for _ in 0..3 {
        last = sqlx::raw_sql(SLOW_INSERT)
            .execute(&db.deadline(ms(500)))
            .await
            .err();
        if !matches!(last, Some(sqlx::Error::Io(_))) {
            break;
        }
    }
    assert!(
        BreakerError::find(&last.unwrap())
            .unwrap()
            .is_outcome_unknown()
    );
    eventually("it has drained", async || db.pool_view().holders.is_empty()).await;
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 1);
    assert_eq!(db.metrics().unknown_outcomes, 1);

    let kill = sqlx::raw_sql("SELECT pg_terminate_backend(pg_backend_pid())");
    let killed = kill.execute(&db).await.unwrap_err();
    assert!(BreakerError::find(&killed).unwrap().is_outcome_unknown());
}

#[tokio::test]
async fn a_wrapped_pool_keeps_mysqls_number_for_a_refused_login() {
    let rig = Rig::new(kinds::mysql).await;
    let bare = sqlx::MySqlPool::connect_lazy(&rig.url().replace(&rig.name, "forbidden")).unwrap();
    let breaker = DatabaseCircuitBreaker::new("own", Config::for_database()).unwrap();
    let ours = breaker.wrap(bare.clone()).acquire().await.unwrap_err();
    let cause = BreakerError::find(&ours).unwrap().cause().unwrap();
    assert_eq!(cause.kind(), CauseKind::LoginRejected);
    for error in [ours, bare.acquire().await.unwrap_err()] {
        let server = error.as_database_error().unwrap();
        assert_eq!(
            server
                .downcast_ref::<sqlx::mysql::MySqlDatabaseError>()
                .number(),
            1044
        );
    }
}

#[tokio::test]
async fn a_closures_error_reaches_anyhow_and_the_applications_enum() {
    let db = GuardedPool::<Sqlite>::connect("sqlite::memory:")
        .await
        .unwrap();
    let call = || db.transaction(async |c| sqlx::raw_sql("SELECT missing").execute(c).await);
    let own = async { Ok::<_, AppError>(call().await?) }.await;
    assert_matches!(own, Err(AppError::Database(sqlx::Error::Database(_))));
    let any = async { anyhow::Ok(call().await?) }.await.unwrap_err();
    assert!(any.chain().any(|error| error.is::<sqlx::Error>()));
    let flat = async { anyhow::Ok(call().await.map_err(Error::flatten)?) }.await;
    assert!(flat.unwrap_err().is::<sqlx::Error>());
}

#[tokio::test]
async fn a_dropped_write_counts_as_an_unknown_outcome_and_a_dropped_read_does_not() {
    let (rig, db) = open(4).await;
    let running = async |count| {
        eventually("it runs", async || rig.running("pg_sleep").await >= count).await;
    };
    let drop_each = async |sql: &'static str| {
        tokio::select! {
            _ = sqlx::query(sql).execute(&db) => panic!("it ended"),
            _ = db.execute(async |c| sqlx::query(sql).execute(c).await) => panic!("it ended"),
            () = running(2) => {}
        }
        eventually("both have drained", async || {
            db.pool_view().holders.is_empty()
        })
        .await;
        db.metrics().unknown_outcomes
    };
    assert_eq!(drop_each("SELECT pg_sleep(2)").await, 0);
    assert_eq!(drop_each(SLOW_INSERT).await, 2);
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 2);
}

#[tokio::test]
async fn a_savepoint_keeps_the_deadline() {
    let (rig, db) = open(1).await;
    db.breaker().set_mode(Mode::HoldClosed, None);
    let db = db.deadline(ms(1_000));
    let mut transaction = db.begin().await.unwrap();
    transaction.execute(INSERT).await.unwrap();
    rig.proxy().trap("SAVEPOINT", Trap::Freeze);
    let late = tokio::time::timeout(ms(10_000), transaction.begin()).await;
    assert!(BreakerError::find(&late.unwrap().unwrap_err()).is_some());
    transaction.commit().await.unwrap_err();
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 0);
}

macro_rules! savepoints {
    ($($test:ident: $DB:ty),*) => {$(
        #[tokio::test]
        async fn $test() {
            let rig = Rig::new(kinds::$test).await;
            let db = GuardedPool::<$DB>::builder(rig.url()).max_size(1).build().unwrap();
            for commits in [false, true] {
                let mut outer = db.begin().await.unwrap();
                outer.execute(INSERT).await.unwrap();
                let mut undone = outer.begin().await.unwrap();
                undone.execute(INSERT).await.unwrap();
                undone.execute("SELECT missing").await.unwrap_err();
                drop(undone);
                let mut kept = outer.begin().await.unwrap();
                kept.execute(INSERT).await.unwrap();
                kept.commit().await.unwrap();
                if commits {
                    outer.commit().await.unwrap();
                }
            }
            let mut connection = db.acquire().await.unwrap();
            let mut own = connection.begin().await.unwrap();
            own.execute(INSERT).await.unwrap();
            own.commit().await.unwrap();
            assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 3);
        }
    )*};
}

mod savepoints_undo_only_their_own_work {
    use super::*;
    savepoints!(postgres: Postgres, mysql: sqlx::MySql, sqlite: Sqlite);
}

#[tokio::test]
async fn a_copy_out_that_is_dropped_or_refused_leaves_the_pool_in_order() {
    let (rig, db) = open(1).await;
    let writes =
        "COPY (INSERT INTO t SELECT n, n FROM generate_series(1, 50000) n RETURNING *) TO STDOUT";
    let mut rows = db.copy_out_raw(writes).await.unwrap();
    rows.try_next().await.unwrap();
    drop(rows);
    assert!(db.copy_out_raw("COPY missing TO STDOUT").await.is_err());
    assert!(
        db.read_only()
            .copy_in_raw("COPY t FROM STDIN")
            .await
            .is_err()
    );
    assert!(pid(&db).await > 0);
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 50_000);
}

#[tokio::test]
async fn a_hook_that_is_cut_off_or_fails_costs_its_connection() {
    tokio::task_local!(static SQL: &'static str);
    let rig = Rig::new(kinds::postgres).await;
    let builder = GuardedPool::<Postgres>::builder(rig.url()).before_acquire(|c, _| {
        let sql = SQL.try_with(|sql| *sql).unwrap_or("SELECT 1");
        Box::pin(async move { c.execute(sql).await.map(|_| true) })
    });
    let db = builder.max_size(1).connect().await.unwrap();
    let (first, hasty) = (pid(&db).await, db.deadline(ms(300)));
    let late = SQL.scope("SELECT pg_sleep(1)", hasty.acquire()).await;
    assert_matches!(late, Err(sqlx::Error::PoolTimedOut));
    assert_ne!(pid(&db).await, first);
    let failed = SQL.scope("SELECT missing", db.deadline(ms(3_000)).acquire());
    let failed = failed.await.unwrap_err();
    assert!(
        failed.to_string().contains("before_acquire failed"),
        "{failed}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn resizing_and_evicting_under_load_cut_no_call_off() {
    let (rig, db) = open(8).await;
    let write = |_| {
        let db = db.clone();
        async move {
            let mut transaction = db.begin().await?;
            transaction
                .execute("INSERT INTO t SELECT 1, 1 FROM pg_sleep(0.02)")
                .await?;
            transaction.commit().await
        }
    };
    let (replies, ()) = tokio::join!(traffic(200, 5, write), async {
        for size in [1, 6, 3, 12, 2] {
            pause(100).await;
            db.resize(size).unwrap();
            pause(100).await;
            db.evict();
        }
    });
    replies.into_iter().for_each(Result::unwrap);
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 200);
    assert!(db.size() <= 2 && db.metrics().opened == 0);
    assert_eq!(
        db.resize(0).unwrap_err().to_string(),
        "invalid max_size: 0 is outside 1 to 10000"
    );
}

#[tokio::test]
async fn growing_serves_a_waiter_and_eviction_replaces_idle_and_held_connections() {
    let (_rig, db) = open(1).await;
    let mut held = db.acquire().await.unwrap();
    let (idle, ()) = tokio::join!(pid(&db), async {
        eventually("it waits", async || db.pool_view().waiting == 1).await;
        db.resize(2).unwrap();
    });
    db.evict();
    assert_eq!((db.size(), db.num_idle()), (1, 0));
    let evicted = [idle, pid(&mut *held).await];
    drop(held);
    let (mut a, mut b) = (db.acquire().await.unwrap(), db.acquire().await.unwrap());
    assert!(!evicted.contains(&pid(&mut *a).await) && !evicted.contains(&pid(&mut *b).await));
    drop((a, b));
    db.resize(1).unwrap();
    assert_eq!(db.size(), 1);
}

#[tokio::test]
async fn an_in_memory_database_outlives_shrinking_eviction_and_hooks() {
    let builder = GuardedPool::<Sqlite>::builder("sqlite::memory:");
    let builder = builder.after_release(|_, _| Box::pin(async { Ok(false) }));
    let db = builder.connect().await.unwrap();
    sqlx::raw_sql("CREATE TABLE t (id, n)")
        .execute(&db)
        .await
        .unwrap();
    drop(join_all((0..3).map(|_| db.acquire())).await);
    db.resize(1).unwrap();
    db.evict();
    let held = db.acquire().await.unwrap();
    let beyond = db.deadline(ms(200)).acquire().await;
    assert_matches!(beyond, Err(sqlx::Error::PoolTimedOut), "the new size holds");
    held.close().await.unwrap();
    sqlx::raw_sql(INSERT).execute(&db).await.unwrap();
}
