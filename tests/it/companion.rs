//! The real `sqlx::Pool` that is given to libraries.

use sqlx::{Executor, PgPool, Postgres, Sqlite, postgres::PgListener};
use tower_sessions_core::Session;
use tower_sessions_sqlx_store::PostgresStore;

use crate::{
    credentials::{Vault, end_sessions},
    libpq::url_of,
    prelude::*,
};

async fn port(pool: &PgPool) -> Option<u16> {
    let port = sqlx::query_scalar::<_, i32>("SELECT inet_server_port()").fetch_one(pool);
    let port = tokio::time::timeout(ms(3_000), port).await;
    Some(port.ok()?.ok()? as u16)
}

/// The guarded pool itself gets no call, so nothing of its own tells it of the trouble.
#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_session_store_follows_a_failover_and_a_rotation() {
    let (old, vault) = (Server::postgres(), Vault::new());
    let rig = Rig::on(kinds::postgres, Some(&old)).await;
    let new = Server::standby_of(old.port);
    let url = url_of(&rig, &[new.port, old.port], "");
    let db = vault.builder(&url).build().unwrap();
    let store = Arc::new(PostgresStore::new(db.sqlx_pool().await));
    store.migrate().await.unwrap();
    let saved = Session::new(None, store.clone(), None);
    saved.insert("visits", 0).await.unwrap();
    saved.save().await.unwrap();
    let visit = async || {
        let session = Session::new(saved.id(), store.clone(), None);
        let visits = session.get::<u32>("visits").await.ok()?? + 1;
        session.insert("visits", visits).await.ok()?;
        session.save().await.ok().map(|()| visits)
    };
    let visits = async || tokio::time::timeout(ms(3_000), visit()).await.ok()?;
    assert_eq!(visits().await, Some(1));

    old.stop();
    new.psql("SELECT pg_promote()");
    eventually("it has moved", async || visits().await >= Some(2)).await;
    assert_eq!(db.connect_options().get_port(), new.port);

    vault.rotate(&new, "second");
    end_sessions(&new);
    eventually("it logs in again", async || visits().await >= Some(3)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn its_connections_leave_a_superseded_primary_that_still_answers() {
    let old = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&old)).await;
    let new = Server::standby_of(old.port);
    let url = url_of(&rig, &[old.port, new.port], "");
    let db = GuardedPool::<Postgres>::builder(&url).build().unwrap();
    let pool = db.sqlx_pool().await;
    let ports = async |pool| join_all((0..5).map(|_| port(pool))).await;
    assert_eq!(ports(&pool).await, [Some(old.port); 5]);
    new.psql("SELECT pg_promote()");
    eventually("it has moved", async || {
        db.connect_options().get_port() == new.port
    })
    .await;
    assert!(!ports(&pool).await.contains(&Some(old.port)));

    let restarted = GuardedPool::<Postgres>::builder(&url).build().unwrap();
    assert_eq!(port(&restarted.sqlx_pool().await).await, Some(new.port));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_unused_pool_keeps_up_with_the_password() {
    let (server, vault) = (Server::postgres(), Vault::new());
    let rig = Rig::on(kinds::postgres, Some(&server)).await;
    let by_callback = vault.builder(&rig.url()).build().unwrap();
    let by_hand = GuardedPool::<Postgres>::builder(rig.url()).build().unwrap();
    let pools = [by_callback.sqlx_pool().await, by_hand.sqlx_pool().await];
    pause(200).await;
    vault.rotate(&server, "second");
    assert_eq!(port(&pools[1]).await, None);
    by_hand.set_connect_options((*by_hand.connect_options()).clone().password("second"));
    assert_eq!(port(&pools[1]).await, Some(server.port));
    eventually("it is renewed", async || port(&pools[0]).await.is_some()).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn it_runs_the_hook_listens_and_closes_with_the_guarded_pool() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::builder(rig.url())
        .after_connect(|c| {
            Box::pin(async move { c.execute("SET my.mark = 'set'").await.map(drop) })
        })
        .build()
        .unwrap();
    let pool = db.sqlx_pool().await;
    let mark = || sqlx::query_scalar::<_, String>("SHOW my.mark");
    assert_eq!(mark().fetch_one(&pool).await.unwrap(), "set");
    assert_eq!(mark().fetch_one(&db).await.unwrap(), "set");
    assert!(db.sqlx_pool().await.size() > 0, "it is the same pool");

    let mut listener = PgListener::connect_with(&pool).await.unwrap();
    listener.listen("jobs").await.unwrap();
    db.execute(async |c| sqlx::raw_sql("NOTIFY jobs, 'one'").execute(c).await)
        .await
        .unwrap();
    assert_eq!(listener.recv().await.unwrap().payload(), "one");
    let listen = async move { tokio::time::timeout(ms(10_000), listener.recv()).await };
    let (ended, ()) = tokio::join!(listen, db.close());
    assert_matches!(ended, Ok(Err(sqlx::Error::PoolClosed)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn it_outlives_the_guarded_pool_and_leaves_no_connection_behind() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::connect(rig.url()).await.unwrap();
    let pool = db.sqlx_pool().await;
    drop(db);
    eventually("ours are closed", async || rig.proxy().open_flows() == 0).await;
    assert_eq!(port(&pool).await, Some(rig.port));
    drop(pool);
    eventually("and its own", async || rig.proxy().open_flows() == 0).await;
}

#[tokio::test]
async fn an_in_memory_database_outlasts_its_connections() {
    let builder = GuardedPool::<Sqlite>::builder("sqlite::memory:");
    let db = builder.build().unwrap();
    let mut connection = db.sqlx_pool().await.acquire().await.unwrap();
    connection.execute("CREATE TABLE t (n)").await.unwrap();
    connection.close().await.unwrap();
    sqlx::raw_sql("SELECT * FROM t").execute(&db).await.unwrap();
}
