//! `testing::FaultProxy`, used as an application's tests would use it.

use db_circuit_breaker::testing::{FaultProxy, Target};
use sqlx::{
    Connection, Executor, PgConnection, PgPool, Postgres,
    mysql::{MySqlConnectOptions, MySqlDatabaseError},
    postgres::{PgConnectOptions, PgListener, PgPoolOptions},
};
use support::{rival::INSERT, server::POSTGRES};

use crate::prelude::*;

on_each!(networked: an_outage_begins_and_ends, writes_are_refused_for_this_pool_alone);
on_each!([postgres, mysql]: a_slow_database_still_answers, the_lost_reply_is_that_of_the_write);

fn through_proxy(rig: &Rig, pool: Pool, size: usize) -> (FaultProxy, Db) {
    let (proxy, url) = FaultProxy::start(rig.direct_url()).unwrap();
    let config = unhurried(Config::for_database());
    (proxy, Db::open(Kind(rig.kind.0, pool), &url, size, config))
}

async fn an_outage_begins_and_ends(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (proxy, url) = FaultProxy::start(rig.direct_url()).unwrap();
    let db = Db::open(kind, &url, 2, brisk());
    for fault in [FaultProxy::refuse, FaultProxy::go_silent] {
        db.recovers().await;
        fault(&proxy);
        eventually("calls are rejected", async || {
            let error = db.execute("SELECT 1").await.unwrap_err();
            error.rejection().is_some()
        })
        .await;
        assert_eq!(rig.rows().await, 0, "the server itself is well");
        proxy.restore();
    }
    db.recovers().await;
}

#[tokio::test]
async fn silence_closes_nothing_until_it_ends() {
    let rig = Rig::new(kinds::postgres).await;
    let (proxy, url) = FaultProxy::start(rig.direct_url()).unwrap();
    let mut connection = PgConnection::connect(&url).await.unwrap();
    proxy.go_silent();
    let mut write = connection.execute(INSERT);
    assert!(tokio::time::timeout(ms(300), &mut write).await.is_err());
    proxy.restore();
    let ended = tokio::time::timeout(ms(10_000), write).await;
    assert_matches!(ended, Ok(Err(sqlx::Error::Io(_))));
    assert_eq!(rig.rows().await, 0);
}

async fn a_slow_database_still_answers(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (proxy, db) = through_proxy(&rig, kind.1, 1);
    let time = async || {
        let started = Instant::now();
        db.execute("SELECT 1").await.unwrap();
        started.elapsed()
    };
    time().await;
    proxy.slow_down(ms(400));
    assert!(time().await >= ms(400));
    proxy.restore();
    eventually("it is quick again", async || time().await < ms(400)).await;
}

fn is_read_only_error(reply: &Reply) -> bool {
    let Err(Error::Call(error)) = reply else {
        return false;
    };
    if let Some(error) = error.downcast_ref::<deadpool_postgres::tokio_postgres::Error>() {
        return error.code().unwrap().code() == "25006";
    }
    let error = error.downcast_ref::<sqlx::Error>().unwrap();
    let error = error.as_database_error().unwrap();
    match error.try_downcast_ref::<MySqlDatabaseError>() {
        Some(error) => error.number() == 1792,
        None => error.code().unwrap() == "25006",
    }
}

async fn writes_are_refused_for_this_pool_alone(kind: Kind) {
    let rig = Rig::new(kind).await;
    for pool in [kind.1, Pool::Bare] {
        let (proxy, db) = through_proxy(&rig, pool, 1);
        let (_other_proxy, other) = through_proxy(&rig, pool, 1);
        db.execute(INSERT).await.unwrap();

        proxy.make_read_only();
        for how in [How::Execute, How::Transaction, How::Execute] {
            let reply = db.run(how, [INSERT]).await;
            assert!(is_read_only_error(&reply), "{pool:?} {how:?}: {reply:?}");
        }
        let count = Step::One("SELECT count(*) FROM t".into());
        assert_eq!(db.execute(count).await.unwrap(), Some(1));
        other.execute(INSERT).await.unwrap();

        proxy.restore();
        db.run(How::Transaction, [INSERT]).await.unwrap();
        db.execute(INSERT).await.unwrap();
        assert_eq!(rig.rows().await, 4);
        rig.set_up(["DELETE FROM t"]).await;
    }
}

#[tokio::test]
async fn read_only_leaves_the_rest_of_a_session_as_it_was() {
    let rig = Rig::new(kinds::postgres).await;
    let (proxy, url) = FaultProxy::start(rig.direct_url()).unwrap();
    let mut connection = PgConnection::connect(&url).await.unwrap();
    let mut copy = connection.copy_in_raw("COPY t FROM STDIN").await.unwrap();
    copy.send(&b"1\t1\n"[..]).await.unwrap();
    copy.finish().await.unwrap();

    connection.execute("BEGIN").await.unwrap();
    proxy.make_read_only();
    connection.execute(INSERT).await.unwrap();
    connection.execute("COMMIT; RESET ALL").await.unwrap();
    assert!(connection.execute(INSERT).await.is_err());

    // An unnamed statement, with messages that are longer than any one read.
    let text = "x".repeat(1 << 20);
    let echo = sqlx::query_scalar::<_, String>("SELECT $1").bind(&text);
    let echoed = echo.persistent(false).fetch_one(&mut connection).await;
    assert!(echoed.unwrap() == text);

    let mut listener = PgListener::connect(&url).await.unwrap();
    listener.listen("news").await.unwrap();
    rig.set_up(["NOTIFY news, 'heard'"]).await;
    assert_eq!(listener.recv().await.unwrap().payload(), "heard");

    connection.execute("BEGIN").await.unwrap();
    proxy.restore();
    connection.execute("ROLLBACK").await.unwrap();
    connection.execute(INSERT).await.unwrap();
    assert_eq!(rig.rows().await, 3);
}

#[tokio::test]
async fn read_only_follows_a_driver_that_copies_and_pipelines() {
    let rig = Rig::new(kinds::postgres).await;
    let (proxy, url) = FaultProxy::start(rig.direct_url()).unwrap();
    let client = support::rig::deadpool(&url, 1).get().await.unwrap();
    let copy = client.copy_in::<_, &[u8]>("COPY t FROM STDIN").await;
    std::pin::pin!(copy.unwrap()).finish().await.unwrap();
    let insert = client.prepare(INSERT).await.unwrap();
    let write = async || join_all((0..20).map(|_| client.execute(&insert, &[]))).await;

    proxy.make_read_only();
    for refused in write().await {
        assert_eq!(refused.unwrap_err().code().unwrap().code(), "25006");
    }
    proxy.restore();
    assert!(write().await.iter().all(Result::is_ok));
    assert_eq!(rig.rows().await, 20);
}

async fn the_lost_reply_is_that_of_the_write(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (proxy, db) = through_proxy(&rig, kind.1, 1);
    let prepared = match kind.0 {
        Engine::Postgres => Step::One(format!("{INSERT} RETURNING n")),
        _ => {
            let put =
                format!("CREATE FUNCTION t_INSERT() RETURNS BIGINT BEGIN {INSERT}; RETURN 1; END");
            rig.set_up([put]).await;
            Step::One("SELECT t_INSERT()".into())
        }
    };
    // The first has yet to be prepared, and the second is in the driver's cache.
    for (step, rows) in [
        (prepared.clone(), 1),
        (prepared.clone(), 3),
        (INSERT.into(), 5),
    ] {
        proxy.lose_next_reply("INSERT");
        db.execute("SELECT 1").await.unwrap();
        let reply = db.execute(step).await;
        assert!(reply.unwrap_err().is_outcome_unknown());
        eventually("it is applied", async || rig.rows().await == rows).await;
        db.patient().execute(prepared.clone()).await.unwrap();
    }
    proxy.lose_next_reply("INSERT");
    proxy.restore();
    db.execute(INSERT).await.unwrap();
}

/// `#[sqlx::test]` reads `DATABASE_URL`, so its tests run in a process of their own.
#[test]
fn it_works_under_sqlx_test() {
    let url = format!("postgres://postgres@{}/postgres", POSTGRES.address());
    let output = std::process::Command::new(std::env::current_exe().unwrap())
        .args(["--ignored", "fault_proxy::under_sqlx_test"])
        .env("DATABASE_URL", url)
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(text.contains("ok. 2 passed"), "{text}");
    let left = "SELECT count(*) FROM pg_database WHERE datname LIKE '_sqlx_test%'";
    assert_eq!(POSTGRES.psql(left), "0", "sqlx could drop its databases");
}

#[sqlx::test(migrations = false)]
#[ignore = "it_works_under_sqlx_test runs it"]
async fn under_sqlx_test_with_options(_: PgPoolOptions, options: PgConnectOptions) {
    let (proxy, options) = FaultProxy::start(options).unwrap();
    let db = GuardedPool::<Postgres>::builder_with(options);
    let db = db.connect().await.unwrap();
    db.execute(async |c| c.execute("CREATE TABLE t ()").await)
        .await
        .unwrap();
    proxy.refuse();
    let error = sqlx::query("TABLE t").execute(&db).await.unwrap_err();
    assert!(BreakerError::find(&error).is_some(), "{error}");
    proxy.restore();
    let patient = db.wait_for_recovery();
    sqlx::query("TABLE t").execute(&patient).await.unwrap();
}

#[sqlx::test(migrations = false)]
#[ignore = "it_works_under_sqlx_test runs it"]
async fn under_sqlx_test_with_a_pool(direct: PgPool) {
    let (proxy, options) = FaultProxy::start(&*direct.connect_options()).unwrap();
    let db = GuardedPool::<Postgres>::builder_with(options)
        .build()
        .unwrap();
    proxy.make_read_only();
    let create = || sqlx::query("CREATE TABLE t ()");
    let error = create().execute(&db).await.unwrap_err();
    assert_eq!(error.as_database_error().unwrap().code().unwrap(), "25006");
    create().execute(&direct).await.unwrap();
}

#[tokio::test]
async fn it_takes_mysql_options_and_every_way_to_name_a_host() {
    let rig = Rig::new(kinds::mysql).await;
    let options: MySqlConnectOptions = rig.direct_url().parse().unwrap();
    let (proxy, options) = FaultProxy::start(options).unwrap();
    let connect = async || sqlx::MySqlConnection::connect_with(&options).await;
    connect().await.unwrap().ping().await.unwrap();
    proxy.refuse();
    assert!(connect().await.is_err());

    let port = POSTGRES.port;
    for url in [
        format!("postgresql://postgres@localhost:{port}?application_name=a%20b"),
        format!("postgres:///?user=postgres&host=127.0.0.1&port={port}&application_name=a%20b"),
        format!(
            "postgres://postgres@localhost?hostaddr=127.0.0.1&port={port}&sslmode=prefer&application_name=a%20b"
        ),
    ] {
        let (proxy, url) = FaultProxy::start(&url).unwrap();
        let mut connection = PgConnection::connect(&url).await.unwrap();
        let name = sqlx::query_scalar::<_, String>("SHOW application_name");
        assert_eq!(name.fetch_one(&mut connection).await.unwrap(), "a b");
        drop(proxy);
        assert!(connection.ping().await.is_err(), "it went past the proxy");
    }
}

#[test]
fn it_says_what_it_cannot_do() {
    // This only parses, so no URL here is connected to.
    fn assert_refused(target: impl Target, expected: &str) {
        let error = target.server().unwrap_err().to_string();
        assert!(
            error.contains(expected) && !error.contains("secret"),
            "{error}"
        );
    }
    for (url, expected) in [
        ("postgres://u:secret@localhost/d?sslmode=require", "TLS"),
        ("mysql://u:secret@localhost/d?ssl-mode=VERIFY_CA", "TLS"),
        ("postgres://u:secret@%2Frun%2Fpostgresql/d", "Unix"),
        ("postgres://u:secret@localhost/d?host=/run", "Unix"),
        ("mysql://u:secret@localhost/d?socket=/run/s", "Unix"),
    ] {
        assert_refused(url, expected);
        match url.starts_with("mysql") {
            true => assert_refused(url.parse::<MySqlConnectOptions>().unwrap(), expected),
            false => assert_refused(url.parse::<PgConnectOptions>().unwrap(), expected),
        }
    }
    assert_refused("postgres:///d", "Unix");
    assert_refused("sqlite::memory:", "SQLite");
    assert_refused(sqlx::sqlite::SqliteConnectOptions::new(), "SQLite");
    assert_refused("postgres://u:secret@localhost:1,localhost:2/d", "one host");
    assert_refused("postgres://u:12/secret@localhost/d", "percent-encode");
    assert_refused("redis://localhost", "must start with");

    let nobody = format!("postgres://u:secret@127.0.0.1:{}/d", free_port());
    let error = FaultProxy::start(nobody).unwrap_err().to_string();
    assert!(error.contains("nothing listens"), "{error}");
}

#[cfg(target_os = "linux")]
#[test]
fn it_listens_on_one_loopback_address_alone() {
    let url = format!("postgres://postgres@{}", POSTGRES.address());
    let (_proxy, url) = FaultProxy::start(url).unwrap();
    let port = url.parse::<PgConnectOptions>().unwrap().get_port();
    let is_open = |host| std::net::TcpStream::connect((host, port)).is_ok();
    assert_eq!(["127.0.0.1", "127.0.0.2"].map(is_open), [true, false]);
}

#[tokio::test]
async fn a_fallback_answers_until_the_database_is_restored() {
    let rig = Rig::new(kinds::postgres).await;
    let (proxy, url) = FaultProxy::start(rig.direct_url()).unwrap();
    let db = GuardedPool::<Postgres>::connect(url).await.unwrap();
    let counts = LastGood::new(1, ms(60_000));
    let source = async || {
        let query = || sqlx::query_scalar::<_, i64>("SELECT count(*) FROM t");
        let read = db.fallback().last_good(&counts, ());
        read.read(async |c| query().fetch_one(c).await)
            .await
            .unwrap()
            .source
    };
    assert_eq!(source().await, Source::Primary);
    proxy.refuse();
    assert_eq!(source().await, Source::LastGood);
    proxy.restore();
    sqlx::query("SELECT 1")
        .execute(&db.wait_for_recovery())
        .await
        .unwrap();
    assert_eq!(source().await, Source::Primary);
}
