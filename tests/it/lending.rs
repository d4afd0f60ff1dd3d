//! A helper that takes `impl Acquire` gets what the handle's own `begin()` would give it.

use sqlx::{Acquire, Executor, MySql, Postgres, Sqlite, postgres::PgPoolCopyExt};
use support::rival::INSERT;

use crate::prelude::*;

macro_rules! a_read_only_handle {
    ($($name:ident: $DB:ty),*) => {
        mod a_read_only_handle_lends_a_read_only_transaction {$(
            #[tokio::test]
            async fn $name() {
                use super::*;
                async fn write(db: &GuardedPool<$DB>) -> sqlx::Result<()> {
                    let mut transaction = Acquire::begin(db).await?;
                    transaction.execute(INSERT).await?;
                    transaction.commit().await
                }
                let rig = Rig::new(kinds::$name).await;
                let db = GuardedPool::<$DB>::builder(rig.url()).max_size(1).build().unwrap();
                assert!(write(&db.read_only()).await.is_err());
                write(&db).await.unwrap();
                let mut connection = Acquire::acquire(&db.read_only()).await.unwrap();
                assert!(connection.execute(INSERT).await.is_err());
                drop(connection);
                sqlx::raw_sql(INSERT).execute(&db).await.unwrap();
                assert_eq!(rig.rows().await, 2);
            }
        )*}
    };
}

a_read_only_handle!(postgres: Postgres, mysql: MySql, sqlite: Sqlite);

async fn ask(db: impl Acquire<'_, Database = Postgres>, sql: &'static str) -> sqlx::Result<String> {
    let mut transaction = db.begin().await?;
    let answer = sqlx::query_scalar(sql).fetch_one(&mut *transaction).await?;
    transaction.commit().await.map(|()| answer)
}

#[tokio::test]
async fn the_isolation_level_is_kept() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::connect(rig.url()).await.unwrap();
    let level = "SHOW transaction_isolation";
    assert_eq!(
        ask(&db.isolation(Isolation::Serializable), level)
            .await
            .unwrap(),
        "serializable"
    );
    assert_eq!(ask(&db, level).await.unwrap(), "read committed");
}

#[tokio::test]
async fn lent_transactions_use_the_pool_s_own_sessions() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::builder(rig.url())
        .max_size(3)
        .build()
        .unwrap();
    let session = "SELECT pg_backend_pid()::text FROM pg_sleep(0.05)";
    let lent = join_all((0..9).map(|_| ask(&db, session)));
    let own = join_all((0..9).map(|_| sqlx::query_scalar(session).fetch_one(&db)));
    let (lent, own) = tokio::join!(lent, own);
    let sessions: std::collections::HashSet<String> =
        lent.into_iter().chain(own).map(Result::unwrap).collect();
    assert!(sessions.len() <= 3, "{sessions:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn lent_transactions_follow_a_failover() {
    let old = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&old)).await;
    let new = Server::standby_of(old.port);
    let builder = GuardedPool::<Postgres>::builder(rig.direct_url());
    let db = builder.failover(rig.url_at(new.port)).build().unwrap();
    let port = "SHOW port";
    assert_eq!(ask(&db, port).await.unwrap(), old.port.to_string());
    new.psql("SELECT pg_promote()");
    old.psql("ALTER SYSTEM SET default_transaction_read_only = on");
    old.psql("SELECT pg_reload_conf()");
    eventually("the pool has moved", async || {
        let write = sqlx::query_scalar::<_, i32>(
            "INSERT INTO t VALUES (1, 1) RETURNING inet_server_port()",
        );
        write
            .fetch_one(&db)
            .await
            .is_ok_and(|port| port == i32::from(new.port))
    })
    .await;
    assert_eq!(ask(&db, port).await.unwrap(), new.port.to_string());
}

#[tokio::test]
async fn lending_needs_no_login() {
    let rig = Rig::new(kinds::postgres).await;
    macro_rules! lend {
        ($options:expr) => {{
            rig.proxy().heal();
            let options = $options.max_connections(1).acquire_timeout(ms(5_000));
            let db = options.connect(&rig.url()).await.unwrap();
            let session = "SELECT pg_backend_pid()::text";
            let own: String = sqlx::query_scalar(session).fetch_one(&db).await.unwrap();
            rig.proxy().refuse();
            assert_eq!(ask(&db, session).await.unwrap(), own);
            let mut copy = db.copy_in_raw("COPY t (id) FROM STDIN").await.unwrap();
            copy.send(&b"1\n"[..]).await.unwrap();
            assert_eq!(copy.finish().await.unwrap(), 1);
            assert_eq!(ask(&db, session).await.unwrap(), own);
        }};
    }
    lend!(sqlx::postgres::PgPoolOptions::new());
    lend!(PoolOptions::<Postgres>::new());
}

#[tokio::test]
async fn a_pool_that_has_taken_in_a_probe_s_slow_login_can_lend() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::connect_lazy(&rig.url()).unwrap();
    rig.proxy().go_down();
    ask(&db, "SELECT 'down'").await.unwrap_err();
    rig.proxy().heal();
    rig.proxy().delay_handshake(ms(700));
    eventually("it has a connection", async || db.num_idle() == 1).await;
    assert_eq!(ask(&db, "SELECT 'up'").await.unwrap(), "up");
}

#[tokio::test]
async fn a_copy_that_is_dropped_as_it_starts_gives_its_slot_back() {
    let rig = Rig::new(kinds::postgres).await;
    let builder = GuardedPool::<Postgres>::builder(rig.url());
    let db = builder.max_size(1).connect().await.unwrap();
    let holder = rig.lock_table(2.0).await;
    let copy = tokio::time::timeout(ms(700), db.copy_in_raw("COPY t FROM STDIN"));
    assert!(copy.await.is_err());
    holder.await.unwrap().unwrap();
    let hasty = db.deadline(ms(10_000));
    assert_eq!(ask(&hasty, "SELECT 'next'").await.unwrap(), "next");
}
