//! The same sqlx code, compiled and run against `sqlx::Pool` and against `GuardedPool`.

macro_rules! idioms {
    ($module:ident: $Pool:ty, $Options:ty, $Transaction:ty) => {
        mod $module {
            use futures_util::{TryStreamExt, stream::BoxStream};
            use sqlx::{
                Acquire, Connection, Executor, PgConnection, Postgres,
                postgres::{PgAdvisoryLock, PgDatabaseError, PgPoolCopyExt},
            };

            use crate::prelude::{Rig, Trap, eventually, kinds, ms, pause, PASSWORD};

            type Pool = $Pool;
            type Options = $Options;

            const INSERT: &str = "INSERT INTO t VALUES (1, 1)";

            async fn open(options: Options) -> (Rig, Pool) {
                let rig = Rig::new(kinds::postgres).await;
                let pool = options.connect(&rig.url()).await.unwrap();
                (rig, pool)
            }

            fn one() -> Options {
                Options::new().max_connections(1)
            }

            async fn rows(pool: &Pool) -> i64 {
                sqlx::query_scalar("SELECT count(*) FROM t").fetch_one(pool).await.unwrap()
            }

            async fn pid(executor: impl sqlx::PgExecutor<'_>) -> i32 {
                sqlx::query_scalar("SELECT pg_backend_pid()").fetch_one(executor).await.unwrap()
            }

            async fn idle(pool: &Pool) {
                eventually("a connection is idle", async || pool.num_idle() == 1).await;
            }

            #[tokio::test]
            async fn checked_queries_migrations_and_static_streams() {
                fn ids(pool: Pool) -> BoxStream<'static, sqlx::Result<sqlx::postgres::PgRow>> {
                    sqlx::query("SELECT id FROM notes").fetch(&pool)
                }
                let (_rig, pool) = open(one()).await;
                for _ in 0..2 {
                    sqlx::migrate!("./fixtures/migrations").run(&pool).await.unwrap();
                }
                let mut transaction = pool.begin().await.unwrap();
                let insert = sqlx::query!("INSERT INTO notes VALUES ($1, $2)", 7_i64, "seven");
                insert.execute(&mut *transaction).await.unwrap();
                transaction.commit().await.unwrap();
                let select = sqlx::query!("SELECT body FROM notes WHERE id = $1", 7_i64);
                assert_eq!(select.fetch_one(&pool).await.unwrap().body, "seven");
                let all = tokio::spawn(ids(pool).try_collect::<Vec<_>>());
                assert_eq!(all.await.unwrap().unwrap().len(), 1);
            }

            #[tokio::test]
            async fn savepoints_go_where_transactions_do() {
                async fn insert(transaction: &mut $Transaction) {
                    sqlx::query(INSERT).execute(&mut **transaction).await.unwrap();
                }
                async fn generic(source: impl Acquire<'_, Database = Postgres>) {
                    let mut transaction = source.begin().await.unwrap();
                    transaction.execute(INSERT).await.unwrap();
                    transaction.commit().await.unwrap();
                }
                async fn plain(connection: &mut PgConnection) {
                    connection.execute(INSERT).await.unwrap();
                }
                let (_rig, pool) = open(one()).await;
                let mut outer = pool.begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap();
                insert(&mut outer).await;
                let mut failed = outer.begin().await.unwrap();
                insert(&mut failed).await;
                sqlx::query("SELECT 1 / 0").execute(&mut *failed).await.unwrap_err();
                failed.rollback().await.unwrap();
                let mut kept = outer.begin().await.unwrap();
                generic(&mut kept).await;
                plain(&mut kept).await;
                let mut dropped = kept.begin().await.unwrap();
                insert(&mut dropped).await;
                drop(dropped);
                kept.commit().await.unwrap();
                outer.commit().await.unwrap();
                assert_eq!(rows(&pool).await, 3);

                let mut connection = pool.acquire().await.unwrap();
                for commits in [true, false] {
                    let mut transaction = connection.begin().await.unwrap();
                    insert(&mut transaction).await;
                    if commits {
                        transaction.commit().await.unwrap();
                    }
                }
                drop(connection);
                generic(&pool).await;
                assert_eq!(rows(&pool).await, 5);
            }

            #[tokio::test]
            async fn copy() {
                let (_rig, pool) = open(one()).await;
                let session = pid(&pool).await;
                for _ in 0..2 {
                    let mut copy = pool.copy_in_raw("COPY t FROM STDIN (FORMAT csv)").await.unwrap();
                    copy.send(&b"1,2\n"[..]).await.unwrap();
                    assert_eq!(copy.finish().await.unwrap(), 1);
                }
                let out = pool.copy_out_raw("COPY t TO STDOUT (FORMAT csv)").await.unwrap();
                assert_eq!(out.try_collect::<Vec<_>>().await.unwrap().concat(), b"1,2\n1,2\n");
                assert_eq!(pid(&pool).await, session);

                let mut transaction = pool.begin().await.unwrap();
                let mut copy = transaction.copy_in_raw("COPY t FROM STDIN").await.unwrap();
                copy.send(&b"3\t4\n"[..]).await.unwrap();
                copy.finish().await.unwrap();
                transaction.commit().await.unwrap();

                let mut dropped = pool.copy_in_raw("COPY t FROM STDIN").await.unwrap();
                dropped.send(&b"5\t6\n"[..]).await.unwrap();
                drop(dropped);
                let missing = pool.copy_in_raw("COPY missing FROM STDIN").await.err().unwrap();
                assert_eq!(missing.as_database_error().unwrap().code().unwrap(), "42P01");
                assert_eq!(rows(&pool).await, 3);
            }

            #[tokio::test]
            async fn advisory_locks() {
                let (_rig, pool) = open(Options::new()).await;
                let lock = PgAdvisoryLock::new("job");
                let mut other = pool.acquire().await.unwrap();
                let mut guard = lock.acquire(pool.acquire().await.unwrap()).await.unwrap();
                guard.execute(INSERT).await.unwrap();
                assert!(lock.try_acquire(&mut other).await.unwrap().is_right());
                drop(guard);
                lock.acquire(&mut other).await.unwrap().release_now().await.unwrap();
            }

            #[tokio::test]
            async fn taking_connections_without_waiting_and_for_good() {
                let (_rig, pool) = open(Options::new().max_connections(2)).await;
                idle(&pool).await;
                pause(700).await;
                let mut held = pool.try_acquire().unwrap();
                assert_eq!((pool.size(), pool.num_idle()), (1, 0));
                assert!(pool.try_acquire().is_none() && pool.try_begin().await.unwrap().is_none());
                let first = pid(&mut *held).await;
                held.close_on_drop();
                drop(held);
                eventually("it is closed", async || pool.size() == 0).await;
                assert_ne!(pid(&pool).await, first);

                idle(&pool).await;
                let mut transaction = pool.try_begin_with("BEGIN READ ONLY").await.unwrap().unwrap();
                transaction.execute(INSERT).await.unwrap_err();
                transaction.rollback().await.unwrap();
                idle(&pool).await;
                pool.acquire().await.unwrap().close().await.unwrap();
                assert_eq!(pool.size(), 0);
                let mut detached = pool.acquire().await.unwrap().detach();
                assert_eq!(pool.size(), 0);
                detached.ping().await.unwrap();

                let mut leaked = pool.acquire().await.unwrap().leak();
                leaked.ping().await.unwrap();
                let _last = pool.acquire().await.unwrap();
                assert!(tokio::time::timeout(ms(500), pool.acquire()).await.is_err());
            }

            #[tokio::test]
            async fn no_caller_sees_the_previous_tenant() {
                let options = one().after_release(|c, _| {
                    Box::pin(async move {
                        // A tenant who cannot be removed must cost the connection.
                        c.execute("SELECT 1 / (current_setting('app.tenant', true) IS DISTINCT FROM 'stuck')::int").await?;
                        c.execute("RESET ALL").await.map(|_| true)
                    })
                });
                let (rig, pool) = open(options).await;
                let assert_clean = async || {
                    let tenant = sqlx::query_scalar::<_, String>("SELECT coalesce(current_setting('app.tenant', true), '')");
                    assert_eq!(tenant.fetch_one(&pool).await.unwrap(), "");
                };
                let session = pid(&pool).await;
                pool.acquire().await.unwrap().execute("SET app.tenant = a").await.unwrap();
                assert_clean().await;
                sqlx::query("SELECT set_config('app.tenant', 'b', false)").execute(&pool).await.unwrap();
                assert_clean().await;
                tokio::select! {
                    _ = sqlx::query("SELECT set_config('app.tenant', 'c', false), pg_sleep(2)").execute(&pool) => panic!("it ended"),
                    _ = eventually("it runs", async || rig.running("pg_sleep").await == 1) => {}
                }
                assert_clean().await;
                let mut generic = Acquire::begin(&pool).await.unwrap();
                generic.execute("SET app.tenant = d").await.unwrap();
                generic.commit().await.unwrap();
                assert_clean().await;
                assert_eq!(pid(&pool).await, session);
                Executor::execute(&pool, "SET app.tenant = stuck").await.unwrap();
                assert_clean().await;
                assert_ne!(pid(&pool).await, session);
            }

            #[tokio::test]
            async fn before_acquire_runs_in_the_callers_task_and_may_refuse() {
                tokio::task_local!(static VERDICT: Option<bool>);
                let options = one()
                    .after_connect(|c, _| Box::pin(async move { c.execute("SET app.ready = 1").await.map(drop) }))
                    .before_acquire(|_, about| Box::pin(async move {
                        assert!(about.age + ms(5) >= about.idle_for);
                        VERDICT.try_with(|verdict| *verdict).unwrap_or(Some(true)).ok_or(sqlx::Error::RowNotFound)
                    }));
                let (_rig, pool) = open(options).await;
                let first = pid(&pool).await;
                assert_eq!(VERDICT.scope(Some(true), pid(&pool)).await, first);
                assert_ne!(VERDICT.scope(Some(false), pid(&pool)).await, first);
                Executor::execute(&pool, "SHOW app.ready").await.unwrap();
            }

            #[tokio::test]
            async fn a_busy_or_closed_pool_says_so() {
                let (_rig, pool) = open(one().acquire_timeout(ms(1_500))).await;
                assert_eq!(pool.options().get_acquire_timeout(), ms(1_500));
                Executor::execute(&pool, "SELECT pg_sleep(2)").await.expect("only the wait is limited");
                let held = pool.acquire().await.unwrap();
                assert!(matches!(pool.begin().await, Err(sqlx::Error::PoolTimedOut)));
                drop(held);
                let mut event = pool.close_event();
                let waiter = tokio::spawn(async move { event.do_until(pause(20_000)).await });
                let closing = pool.close();
                assert!(pool.is_closed());
                closing.await;
                assert!(matches!(waiter.await.unwrap(), Err(sqlx::Error::PoolClosed)));
                assert!(matches!(pool.acquire().await, Err(sqlx::Error::PoolClosed)));
            }

            #[tokio::test]
            async fn an_outage_is_a_pool_timeout() {
                let rig = Rig::new(kinds::postgres).await;
                rig.proxy().go_down();
                let pool = one().acquire_timeout(ms(1_000)).connect_lazy(&rig.url()).unwrap();
                for _ in 0..4 {
                    let error = Executor::execute(&pool, INSERT).await.unwrap_err();
                    assert!(matches!(error, sqlx::Error::PoolTimedOut), "{error:?}");
                }
            }

            #[tokio::test]
            async fn a_refused_login_keeps_its_code() {
                let rig = Rig::new(kinds::postgres).await;
                for (url, code) in [
                    (rig.url().replace(PASSWORD, "wrong"), "28P01"),
                    (rig.url().replace(&rig.name, "missing"), "3D000"),
                ] {
                    let mut errors = vec![Pool::connect(&url).await.unwrap_err()];
                    let pool = Pool::connect_lazy_with(url.parse().unwrap());
                    for _ in 0..4 {
                        errors.push(pool.acquire().await.unwrap_err());
                        pause(100).await;
                    }
                    for error in errors {
                        let server = error.as_database_error().unwrap_or_else(|| panic!("{error:?}"));
                        assert_eq!(server.code().unwrap(), code);
                        assert_eq!(server.downcast_ref::<PgDatabaseError>().code(), code);
                    }
                }
            }

            #[tokio::test]
            async fn the_error_that_ended_a_session_can_be_taken_by_value() {
                let (_rig, pool) = open(one()).await;
                let kill = "SELECT pg_terminate_backend(pg_backend_pid())";
                let alone = Executor::execute(&pool, kill).await.unwrap_err();
                let mut transaction = pool.begin().await.unwrap();
                let inside = Executor::execute(&mut *transaction, kill).await.unwrap_err();
                for error in [alone, inside] {
                    let server = error.into_database_error().unwrap();
                    assert_eq!(server.downcast::<PgDatabaseError>().code(), "57P01");
                }
            }

            #[tokio::test]
            async fn only_a_failed_socket_is_an_io_error() {
                let (rig, pool) = open(one()).await;
                let killed = Executor::execute(&pool, "SELECT pg_terminate_backend(pg_backend_pid())").await.unwrap_err();
                assert_eq!(killed.as_database_error().unwrap().code().unwrap(), "57P01");
                rig.proxy().trap("INSERT", Trap::LoseReply);
                let lost = Executor::execute(&pool, INSERT).await.unwrap_err();
                assert!(matches!(lost, sqlx::Error::Io(_)), "{lost:?}");
            }
        }
    };
}

idioms!(bare: sqlx::PgPool, sqlx::postgres::PgPoolOptions, sqlx::Transaction<'_, Postgres>);
idioms!(
    guarded: db_circuit_breaker::GuardedPool<Postgres>,
    db_circuit_breaker::PoolOptions<Postgres>,
    db_circuit_breaker::Transaction<Postgres>
);
