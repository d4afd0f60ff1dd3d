//! Every caller gets a session that `before_acquire` has seen, and a hook's trouble stays its own.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use futures_util::{TryStreamExt, future::BoxFuture};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, Statement, StreamTrait};
use sqlx::{
    Acquire, Executor, PgConnection, Postgres, Sqlite,
    postgres::{PgPoolCopyExt, PgPoolOptions},
    sqlite::SqlitePoolOptions,
};
use support::server::POSTGRES;

use crate::prelude::*;

const WHO: &str = "SELECT coalesce(current_setting('app.tenant', true), '')";

tokio::task_local!(static TENANT: &'static str);

fn set_tenant(connection: &mut PgConnection) -> BoxFuture<'_, sqlx::Result<bool>> {
    let set = sqlx::query("SELECT set_config('app.tenant', $1, false)");
    let set = set.bind(TENANT.try_with(|tenant| *tenant).unwrap_or("nobody"));
    Box::pin(async move { set.execute(connection).await.map(|_| true) })
}

async fn who(executor: impl sqlx::PgExecutor<'_>) -> String {
    sqlx::query_scalar(WHO).fetch_one(executor).await.unwrap()
}

/// Runs `$body` with sqlx's options, and then with ours.
macro_rules! bare_and_guarded {
    (|$options:ident| $body:expr) => {
        (
            {
                let $options = PgPoolOptions::new();
                $body
            },
            {
                let $options = PoolOptions::<Postgres>::new();
                $body
            },
        )
    };
}

macro_rules! on_a_full_server {
    (|$rig:ident, $db:ident| $body:expr) => {
        bare_and_guarded!(|options| {
            let $rig = Rig::new(kinds::postgres).await;
            let default =
                "ALTER TABLE t ALTER n SET DEFAULT length(current_setting('app.tenant', true))";
            $rig.admin.execute(default).await.unwrap();
            let options = options
                .max_connections(1)
                .before_acquire(|c, _| set_tenant(c));
            let $db = options.connect(&$rig.url()).await.unwrap();
            who(&$db).await;
            POSTGRES.psql(&format!(
                "ALTER DATABASE {} CONNECTION LIMIT {}",
                $rig.name,
                $rig.admin
                    .number(
                        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
                    )
                    .await
            ));
            TENANT.scope("alice", async { $body }).await
        })
    };
}

#[tokio::test]
async fn it_sees_a_transaction_that_is_lent_on_a_full_server() {
    let (bare, ours) =
        on_a_full_server!(|rig, db| who(&mut *Acquire::begin(&db).await.unwrap()).await);
    assert_eq!([bare, ours], ["alice"; 2]);
}

#[tokio::test]
async fn it_sees_a_copy_on_a_full_server() {
    let lengths = on_a_full_server!(|rig, db| {
        let mut copy = db.copy_in_raw("COPY t (id) FROM STDIN").await.unwrap();
        copy.send(&b"1\n"[..]).await.unwrap();
        copy.finish().await.unwrap();
        rig.admin.number("SELECT coalesce(max(n), 0) FROM t").await
    });
    assert_eq!(lengths, (5, 5));
}

#[tokio::test]
async fn it_sees_try_begin_and_a_new_connection_of_the_plain_pool() {
    let rig = Rig::new(kinds::postgres).await;
    let options = PoolOptions::<Postgres>::new().before_acquire(|c, _| set_tenant(c));
    let db = options.connect(&rig.url()).await.unwrap();
    TENANT.scope("alice", who(&db)).await;
    eventually("it is idle", async || db.num_idle() > 0).await;
    let seen = TENANT.scope("bob", async {
        let mut transaction = db.try_begin().await.unwrap().unwrap();
        [
            who(&mut *transaction).await,
            who(&db.sqlx_pool().await).await,
        ]
    });
    assert_eq!(seen.await, ["bob"; 2]);
}

#[tokio::test]
async fn a_sea_orm_stream_belongs_to_the_task_that_opened_it() {
    async fn streams_as(db: impl ConnectionTrait + StreamTrait) -> String {
        let who = || Statement::from_string(DbBackend::Postgres, WHO);
        let first = TENANT.scope("alice", db.query_one_raw(who()));
        first.await.unwrap();
        let rows = TENANT.scope("bob", async { db.stream_raw(who()).await });
        let row = Box::pin(rows.await.unwrap()).try_next().await.unwrap();
        row.unwrap().try_get_by_index(0).unwrap()
    }
    let rig = Rig::new(kinds::postgres).await;
    let (bare, ours) = bare_and_guarded!(|options| {
        let options = options.max_connections(1);
        let options = options.before_acquire(|c, _| set_tenant(c));
        options.connect(&rig.url()).await.unwrap()
    });
    assert_eq!(streams_as(DatabaseConnection::from(bare)).await, "bob");
    assert_eq!(streams_as(SeaOrmConnection::new(ours)).await, "bob");
}

#[tokio::test]
async fn one_that_fails_now_and_then_fails_no_call() {
    let rig = Rig::new(kinds::postgres).await;
    let served = bare_and_guarded!(|options| {
        let runs = AtomicUsize::new(0);
        let options = options.before_acquire(move |c, _| {
            let sql = match runs.fetch_add(1, SeqCst) % 10 {
                1..=3 => "SELECT 1 / 0",
                _ => "SELECT 1",
            };
            Box::pin(async move { c.execute(sql).await.map(|_| true) })
        });
        let db = options.connect_lazy(&rig.url()).unwrap();
        let mut served = 0;
        for _ in 0..20 {
            served += usize::from(db.acquire().await.is_ok());
        }
        served
    });
    assert_eq!(served, (20, 20));
}

#[tokio::test]
async fn one_that_always_fails_is_named_and_makes_no_storm_of_logins() {
    const CALLERS: usize = 10;
    let rig = Rig::new(kinds::postgres).await;
    // sqlx has to fail in `after_connect` to keep a new connection from its caller.
    let [bare, ours] = [(); 2].map(|()| Arc::new(AtomicUsize::new(0)));
    let count = |logins: &Arc<AtomicUsize>, answer: fn() -> sqlx::Result<()>| {
        let logins = logins.clone();
        move || {
            logins.fetch_add(1, SeqCst);
            Box::pin(std::future::ready(answer()))
        }
    };
    let (fail, pass) = (
        count(&bare, || Err(sqlx::Error::RowNotFound)),
        count(&ours, || Ok(())),
    );
    let control = PgPoolOptions::new()
        .max_connections(1)
        .acquire_timeout(ms(4_000))
        .after_connect(move |_, _| fail())
        .connect_lazy(&rig.url())
        .unwrap();
    let db = PoolOptions::<Postgres>::new()
        .max_connections(1)
        .acquire_timeout(ms(4_000))
        .after_connect(move |_, _| pass())
        .before_acquire(|c, _| Box::pin(async { c.execute("SELECT marker").await.map(|_| true) }))
        .connect_lazy(&rig.url())
        .unwrap();
    let (_, errors) = tokio::join!(
        join_all((0..CALLERS).map(|_| control.acquire())),
        join_all((0..CALLERS).map(|_| db.acquire()))
    );
    let errors: Vec<_> = errors.into_iter().map(Result::unwrap_err).collect();
    let is_named = |error: &sqlx::Error| error.to_string().contains("marker");
    assert!(errors.iter().any(is_named), "{errors:?}");
    // Each caller's first two tries are not paced. The rest is room for a busy machine.
    let (bare, ours) = (bare.load(SeqCst), ours.load(SeqCst));
    assert!(ours <= 2 * CALLERS + 3 * bare, "{ours} against {bare}");
    assert_eq!(db.metrics().opened, 0);
}

#[tokio::test]
async fn one_that_hangs_gives_up_its_slot_with_its_caller() {
    tokio::task_local!(static SQL: &'static str);
    let rig = Rig::new(kinds::postgres).await;
    let served = bare_and_guarded!(|options| {
        let options = options.max_connections(1).acquire_timeout(ms(3_000));
        let options = options.before_acquire(|c, _| {
            let sql = SQL.try_with(|sql| *sql).unwrap_or("SELECT 1");
            Box::pin(async move { c.execute(sql).await.map(|_| true) })
        });
        let db = options.connect(&rig.url()).await.unwrap();
        let hang = || SQL.scope("SELECT pg_sleep(20)", db.acquire());
        assert_matches!(hang().await, Err(sqlx::Error::PoolTimedOut));
        let after_timeout = db.acquire().await.is_ok();
        assert!(tokio::time::timeout(ms(500), hang()).await.is_err());
        [after_timeout, db.acquire().await.is_ok()]
    });
    assert_eq!(served, ([true; 2], [true; 2]));
    // The control's two are still running, and the guarded pool's are not.
    assert!(rig.running("pg_sleep").await <= 2);
}

/// Whether a call sees the session of the one before it, if the hook answers it with `$answer`.
macro_rules! sees_the_last_session {
    ($options:expr, $url:expr, $answer:expr) => {{
        let objects = Arc::new(AtomicBool::new(false));
        let flag = objects.clone();
        let options = $options.max_connections(1).before_acquire(move |_, _| {
            Box::pin(std::future::ready(match flag.load(SeqCst) {
                true => $answer,
                false => Ok(true),
            }))
        });
        let db = options.connect($url).await.unwrap();
        let tables = "CREATE TABLE kept (n); CREATE TEMP TABLE alice (n)";
        sqlx::raw_sql(tables).execute(&db).await.unwrap();
        objects.store(true, SeqCst);
        let seen = sqlx::raw_sql("SELECT * FROM alice").execute(&db).await;
        objects.store(false, SeqCst);
        let kept = sqlx::raw_sql("SELECT * FROM kept").execute(&db).await;
        (seen.map(drop).map_err(|error| error.to_string()), kept)
    }};
}

#[tokio::test]
async fn it_is_obeyed_in_memory_and_the_database_is_kept() {
    const SHARED: &str = "sqlite::memory:";
    const PRIVATE: &str = "sqlite::memory:?cache=private";
    type Answer = fn() -> sqlx::Result<bool>;
    let cases: [(&str, Answer, &str); 4] = [
        (SHARED, || Err(sqlx::Error::RowNotFound), "acquire failed"),
        (
            SHARED,
            || Err(std::io::Error::other("marker").into()),
            "marker",
        ),
        (SHARED, || Ok(false), "no such table: alice"),
        (PRIVATE, || Ok(false), "before_acquire refused"),
    ];
    for (url, answer, expected) in cases {
        let (bare, _) = sees_the_last_session!(SqlitePoolOptions::new(), url, answer());
        bare.unwrap_err();
        let (ours, kept) = sees_the_last_session!(PoolOptions::<Sqlite>::new(), url, answer());
        let error = ours.unwrap_err();
        assert!(error.contains(expected), "{error}");
        kept.unwrap();
    }
}

#[tokio::test]
async fn after_release_ends_an_in_memory_session_and_not_the_database() {
    let builder = GuardedPool::<Sqlite>::builder("sqlite::memory:").max_size(1);
    let builder = builder.after_release(|_, _| Box::pin(async { Ok(false) }));
    let db = builder.connect().await.unwrap();
    let run = async |sql: &'static str| sqlx::raw_sql(sql).execute(&db).await;
    let tables = "CREATE TABLE kept (n); CREATE TEMP TABLE alice (n)";
    run(tables).await.unwrap();
    run("SELECT * FROM alice").await.unwrap_err();
    run("SELECT * FROM kept").await.unwrap();
}

#[tokio::test]
async fn one_that_waits_for_something_else_is_not_taken_for_lost() {
    let rig = Rig::new(kinds::postgres).await;
    let served = bare_and_guarded!(|options| {
        let options = options.acquire_timeout(ms(9_000)).before_acquire(|_, _| {
            Box::pin(async {
                pause(4_000).await;
                Ok(true)
            })
        });
        options
            .connect(&rig.url())
            .await
            .unwrap()
            .acquire()
            .await
            .is_ok()
    });
    assert_eq!(served, (true, true));
}
