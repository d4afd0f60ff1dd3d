//! diesel-async's pool under a breaker, with the same pool unprotected as the control.

use diesel::{
    ExpressionMethods, QueryDsl, QueryResult,
    pg::Pg,
    result::{DatabaseErrorKind, Error as DieselError},
};
use diesel_async::{
    AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    pooled_connection::{AsyncDieselConnectionManager, deadpool},
};
use tokio::time::timeout;

use crate::prelude::*;

diesel::table! {
    t (id) {
        id -> BigInt,
        n -> BigInt,
    }
}

type Bare = deadpool::Pool<AsyncPgConnection>;

async fn insert(c: &mut impl AsyncConnection<Backend = Pg>, n: i64) -> QueryResult<i64> {
    let row = (t::id.eq(n), t::n.eq(n));
    diesel::insert_into(t::table)
        .values(row)
        .returning(t::n)
        .get_result(c)
        .await
}

async fn all(c: &mut impl AsyncConnection<Backend = Pg>) -> QueryResult<Vec<i64>> {
    t::table.select(t::n).order(t::n).load(c).await
}

async fn run(c: &mut impl AsyncConnection<Backend = Pg>, sql: &str) -> QueryResult<usize> {
    diesel::sql_query(sql).execute(c).await
}

async fn both(c: &mut impl AsyncConnection<Backend = Pg>) -> QueryResult<i64> {
    insert(c, 1).await?;
    insert(c, 10).await
}

fn bare(url: &str) -> Bare {
    Bare::builder(AsyncDieselConnectionManager::new(url))
        .max_size(1)
        .build()
        .unwrap()
}

fn guard(pool: Bare, config: Config) -> Guarded<Bare> {
    DatabaseCircuitBreaker::new("diesel", config)
        .unwrap()
        .wrap(pool)
}

/// The pool has one connection, so each call meets what the last one left.
async fn setting() -> (Rig, Guarded<Bare>) {
    let rig = Rig::new(kinds::postgres).await;
    let db = guard(bare(&rig.url()), unhurried(Config::for_database()));
    db.read(async |c| all(c).await).await.unwrap();
    (rig, db)
}

async fn sum(rig: &Rig) -> i64 {
    rig.admin.number("SELECT coalesce(sum(n), 0) FROM t").await
}

#[tokio::test]
async fn diesels_own_transactions_nest_in_each_kind_of_call() {
    async fn nest(c: &mut impl AsyncConnection<Backend = Pg>) -> QueryResult<()> {
        c.transaction(async |c| {
            insert(c, 1).await?;
            let undone = c.transaction(async |c| {
                insert(c, 1_000).await?;
                run(c, "SELECT 1 / 0").await
            });
            undone.await.unwrap_err();
            c.transaction(async |c| insert(c, 10).await.map(drop)).await
        })
        .await
    }
    let (rig, db) = setting().await;
    let logins = rig.proxy().accepted().len();
    db.execute(async |c| nest(c).await).await.unwrap();
    db.execute(async |c| nest(c.unwatched()).await)
        .await
        .unwrap();
    db.transaction(async |c| nest(c).await).await.unwrap();
    db.transaction(async |c| nest(c.unwatched()).await)
        .await
        .unwrap();
    // The future is `Send`.
    let other = db.clone();
    let spawned = tokio::spawn(async move {
        other
            .transaction(async |c| c.transaction(async |c| all(c).await).await)
            .await
    });
    spawned.await.unwrap().unwrap();
    let failed = db.transaction(async |c| nest(c).await.and(Err::<(), _>(DieselError::NotFound)));
    assert_matches!(failed.await, Err(Error::Call(DieselError::NotFound)));
    let rows = db.read(async |c| c.transaction(async |c| all(c).await).await);
    assert_eq!(rows.await.unwrap(), [1, 1, 1, 1, 10, 10, 10, 10]);
    assert_eq!(rig.proxy().accepted().len(), logins);
}

#[tokio::test]
async fn a_swallowed_error_fails_the_commit_that_diesel_calls_a_success() {
    async fn swallow(c: &mut impl AsyncConnection<Backend = Pg>) -> QueryResult<()> {
        insert(c, 1).await?;
        run(c, "SELECT 1 / 0").await.unwrap_err();
        Ok(())
    }
    let (rig, db) = setting().await;
    let mut control = bare(&rig.url()).get().await.unwrap();
    control
        .transaction(async |c| swallow(c).await)
        .await
        .unwrap();

    let managed = db.transaction(async |c| swallow(c).await).await;
    assert_matches!(breaker_error(managed), BreakerError::RolledBack(_));
    let unwatched = db.transaction(async |c| swallow(c.unwatched()).await).await;
    assert_matches!(breaker_error(unwatched), BreakerError::RolledBack(_));
    let own = db.execute(async |c| {
        let error = c.transaction(async |c| swallow(c).await).await.unwrap_err();
        assert!(error.to_string().contains("aborted"), "{error}");
        insert(c, 10).await
    });
    own.await.unwrap();
    assert_eq!(sum(&rig).await, 10);
}

#[tokio::test]
async fn a_nested_transaction_that_is_dropped_half_way_commits_nothing() {
    async fn give_up(c: &mut DieselConnection) -> QueryResult<()> {
        let (inserted, seen) = tokio::sync::oneshot::channel();
        let half = c.transaction::<(), DieselError, _>(async |c| {
            inserted.send(insert(c, 1).await?).unwrap();
            std::future::pending().await
        });
        tokio::select! {
            ended = half => ended,
            _ = seen => Ok(()),
        }
    }
    let (rig, db) = setting().await;
    db.transaction(async |c| give_up(c).await)
        .await
        .unwrap_err();
    let left_open = db.execute(async |c| give_up(c).await).await;
    assert_eq!(cause_kind(left_open), CauseKind::Misconfigured);
    let begun = db.execute(async |c| {
        c.transaction(async |c| all(c).await).await?;
        c.batch_execute("BEGIN; INSERT INTO t VALUES (1, 1)").await
    });
    assert_eq!(cause_kind(begun.await), CauseKind::Misconfigured);
    db.transaction(async |c| insert(c, 10).await).await.unwrap();
    assert_eq!(sum(&rig).await, 10);
}

#[tokio::test]
async fn errors_are_told_apart_by_their_code() {
    let (rig, db) = setting().await;
    let unique = "ALTER TABLE t ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED";
    rig.admin.execute(unique).await.unwrap();
    db.execute(async |c| insert(c, 1).await).await.unwrap();
    // The row comes ahead of the error, and diesel alone reads no further.
    insert(&mut bare(&rig.url()).get().await.unwrap(), 1)
        .await
        .unwrap();
    for result in [
        db.execute(async |c| insert(c, 1).await).await,
        db.transaction(async |c| insert(c, 1).await).await,
    ] {
        let Err(Error::Call(DieselError::DatabaseError(kind, _))) = result else {
            panic!("{result:?}")
        };
        assert_eq!(kind, DatabaseErrorKind::UniqueViolation);
    }
    let unsent = db.execute(async |c| run(c, "SELECT $1::int").await).await;
    assert_matches!(unsent, Err(Error::Call(_)));

    let runs = AtomicUsize::new(0);
    let deadlocked = db.transaction(async |c| {
        insert(c, 10).await?;
        if runs.fetch_add(1, SeqCst) == 0 {
            run(c, "DO $$ BEGIN RAISE deadlock_detected; END $$").await?;
        }
        QueryResult::Ok(())
    });
    deadlocked.await.unwrap();
    assert_eq!(runs.into_inner(), 2);

    let killed =
        db.execute(async |c| run(c, "SELECT pg_terminate_backend(pg_backend_pid())").await);
    assert_eq!(cause_kind(killed.await), CauseKind::ConnectionLost);
    let write = db.read(async |c| insert(c, 100).await).await;
    assert_eq!(cause_kind(write), CauseKind::Misconfigured);
    db.read_only()
        .execute(async |c| insert(c, 100).await)
        .await
        .unwrap_err();
    assert_eq!(sum(&rig).await, 11);

    let stranger = guard(bare(&rig.url().replace(PASSWORD, "wrong")), brisk());
    let refused = stranger.read(async |c| all(c).await).await;
    assert_eq!(cause_kind(refused), CauseKind::LoginRejected);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_crash_and_a_silence_open_the_circuit_until_the_server_is_back() {
    let rig = Rig::alone(kinds::postgres).await;
    let (control, db) = (bare(&rig.url()), guard(bare(&rig.url()), brisk()));
    let read = async || db.read(async |c| all(c).await).await;
    let is_rejected = async || read().await.is_err_and(|error| error.rejection().is_some());
    db.execute(async |c| insert(c, 1).await).await.unwrap();

    rig.server().crash();
    eventually("calls are rejected", is_rejected).await;
    assert!(control.get().await.is_err());
    rig.server().start();
    eventually("it serves again", async || read().await.is_ok()).await;

    drop(control.get().await.unwrap());
    rig.proxy().go_silent();
    eventually("calls are rejected", is_rejected).await;
    assert!(timeout(ms(1_500), control.get()).await.is_err());
    rig.proxy().heal();
    eventually("it serves again", async || read().await.is_ok()).await;
    assert_eq!(read().await.unwrap(), [1]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_lost_commit_is_applied_once() {
    let (rig, db) = setting().await;
    let mut control = bare(&rig.url()).get().await.unwrap();
    rig.proxy().trap("COMMIT", Trap::LoseReply);
    control
        .transaction(async |c| both(c).await)
        .await
        .unwrap_err();
    assert_eq!(sum(&rig).await, 11);

    // The server is asked what became of it.
    for (trap, total) in [
        (Trap::LoseReply, 22),
        (Trap::LoseRequest, 33),
        (Trap::ReportLoss, 44),
    ] {
        rig.proxy().trap("COMMIT", trap);
        db.transaction(async |c| both(c).await).await.unwrap();
        assert_eq!(sum(&rig).await, total, "{trap:?}");
    }
    rig.proxy().trap("COMMIT", Trap::LoseReply);
    let own = db.execute(async |c| c.transaction(async |c| both(c).await).await);
    assert!(own.await.unwrap_err().is_outcome_unknown());
    assert_eq!(sum(&rig).await, 55);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_statement_that_never_arrives_is_found_lost_after_its_deadline_and_frees_its_slot() {
    let rig = Rig::alone(kinds::postgres).await;
    let db = guard(bare(&rig.url()), unhurried(Config::for_database()));
    rig.proxy().trap("swallowed", Trap::Freeze);
    let hasty = db.deadline(ms(3_000));
    let lost = hasty.execute(async |c| run(c, "SELECT 'swallowed'").await);
    assert_eq!(cause_kind(lost.await), CauseKind::TimedOut);
    db.execute(async |c| run(c, "SELECT 1").await)
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_dropped_write_is_applied_whole_or_not_at_all() {
    const SLOW: &str = "INSERT INTO t SELECT 100, 100 /* dropped */ FROM pg_sleep(1)";
    async fn slowly(c: &mut DieselConnection) -> QueryResult<i64> {
        insert(c, 1).await?;
        run(c, SLOW).await?;
        insert(c, 10).await
    }
    async fn leave<T: std::fmt::Debug>(rig: &Rig, call: impl Future<Output = T>) {
        eventually("the last has ended", async || {
            rig.running("dropped").await == 0
        })
        .await;
        tokio::select! {
            ended = call => panic!("{ended:?}"),
            _ = eventually("it runs", async || rig.running("dropped").await == 1) => {}
        }
    }
    let (rig, db) = setting().await;
    leave(&rig, db.transaction(async |c| slowly(c).await)).await;
    leave(
        &rig,
        db.execute(async |c| c.transaction(async |c| slowly(c).await).await),
    )
    .await;
    leave(&rig, db.execute(async |c| run(c, SLOW).await)).await;
    assert_eq!(db.read(async |c| all(c).await).await.unwrap(), [100]);
}

#[tokio::test]
async fn a_pool_of_test_transactions_never_keeps_a_write() {
    let rig = Rig::new(kinds::postgres).await;
    let hook = deadpool::Hook::async_fn(|c: &mut AsyncPgConnection, _| {
        Box::pin(async {
            c.begin_test_transaction().await.unwrap();
            Ok(())
        })
    });
    let pool = Bare::builder(AsyncDieselConnectionManager::new(rig.url()));
    let db = guard(
        pool.max_size(1).post_create(hook).build().unwrap(),
        unhurried(Config::for_database()),
    );
    let refused = db.transaction(async |c| insert(c, 1).await).await;
    assert_matches!(refused, Err(Error::Call(DieselError::AlreadyInTransaction)));
    db.execute(async |c| insert(c, 10).await).await.unwrap();
    assert_eq!(sum(&rig).await, 0);
}

#[tokio::test]
async fn a_query_and_diesels_own_transaction_cost_no_extra_round_trip() {
    /// The least of several tries, since the first prepares its statement.
    async fn count<T, E: std::fmt::Debug>(
        rig: &Rig,
        call: impl AsyncFn() -> Result<T, E>,
    ) -> usize {
        let mut least = usize::MAX;
        for _ in 0..5 {
            let before = rig.proxy().round_trips();
            call().await.unwrap();
            pause(50).await;
            least = least.min(rig.proxy().round_trips() - before);
        }
        least
    }
    let (rig, db) = setting().await;
    let control = bare(&rig.url());
    let unprotected = [
        count(&rig, async || {
            insert(&mut control.get().await.unwrap(), 1).await
        })
        .await,
        count(&rig, async || {
            control
                .get()
                .await
                .unwrap()
                .transaction(async |c| insert(c, 1).await)
                .await
        })
        .await,
    ];
    let guarded = [
        count(&rig, async || {
            db.execute(async |c| insert(c, 1).await).await
        })
        .await,
        count(&rig, async || {
            db.execute(async |c| c.transaction(async |c| insert(c, 1).await).await)
                .await
        })
        .await,
    ];
    // One of each is the pool's own check.
    assert_eq!((unprotected, guarded), ([2, 4], [2, 4]));
    let with_receipt = count(&rig, async || {
        db.transaction(async |c| insert(c, 1).await).await
    });
    assert_eq!(with_receipt.await, 5);
    let unwatched = count(&rig, async || {
        db.execute(async |c| insert(c.unwatched(), 1).await).await
    });
    assert_eq!(unwatched.await, 3);
}

#[tokio::test]
async fn rows_that_were_left_unread_do_not_make_a_rollback_unknown() {
    let (rig, db) = setting().await;
    let fill = "INSERT INTO t SELECT g, 0 FROM generate_series(10, 5000) g";
    rig.admin.execute(fill).await.unwrap();
    let failed = db.transaction(async |c| {
        t::table.select(t::n).get_result::<i64>(c).await?;
        c.transaction(async |c| insert(c, 1).await).await?;
        QueryResult::<()>::Err(DieselError::NotFound)
    });
    let failed = failed.await;
    assert_matches!(failed, Err(Error::Call(_)));
    assert_eq!(sum(&rig).await, 0);
}
