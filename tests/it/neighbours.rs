//! The monitor's own logins do not cost anyone else a place on the server, or an account.

use support::server::USER;

use crate::prelude::*;

on_each!([postgres, mysql]: the_control_connection_gives_way_to_another_pool);

async fn the_control_connection_gives_way_to_another_pool(kind: Kind) {
    let rig = Rig::alone(kind).await;
    let (server, name) = (rig.server(), &rig.name);
    match kind.0 {
        Engine::Postgres => server.psql(&format!(
            "CREATE ROLE limited LOGIN PASSWORD '{PASSWORD}' CONNECTION LIMIT 2"
        )),
        _ => server.mysql_admin(&format!(
            "CREATE USER limited IDENTIFIED BY '{PASSWORD}' WITH MAX_USER_CONNECTIONS 2; \
             GRANT ALL ON {name}.* TO limited"
        )),
    };
    if kind.0 == Engine::MySql {
        server.prime_mysql_login("limited");
    }
    let url = rig.direct_url().replace(USER, "limited");
    let open = || Db::open(kind, &url, 1, unhurried(Config::for_database()));
    let (busy, neighbour) = (open(), open());
    tokio::spawn(busy.statement(rig.sleep(25.0)));
    eventually("it probes", async || busy.breaker.metrics().probes > 0).await;
    let call = neighbour.patient().within(15_000).statement("SELECT 1");
    call.await.unwrap();
}

#[tokio::test]
async fn the_control_connection_gives_way_behind_a_pooler_in_session_mode() {
    let rig = Rig::new(kinds::postgres).await;
    let pooler = Server::pgbouncer(rig.port, "pool_mode = session\ndefault_pool_size = 2");
    let config = unhurried(Config::for_database());
    let db = Db::open(rig.kind, &rig.url_at(pooler.port), 2, config);
    db.statement("SELECT 1").await.unwrap();
    let probes = db.breaker.metrics().probes;
    tokio::spawn(db.statement(rig.sleep(20.0)));
    eventually("it probes", async || db.breaker.metrics().probes > probes).await;
    db.within(10_000).statement("SELECT 1").await.unwrap();
}

#[tokio::test]
async fn a_refused_login_is_tried_again_for_callers_and_seldom_otherwise() {
    let rig = Rig::new(kinds::postgres).await;
    let create = |name: &str| support::server::POSTGRES.psql(&format!("CREATE DATABASE {name}"));
    let open = async |name: &str| {
        let url = rig.url().replace(&rig.name, name);
        let db = Db::open(rig.kind, &url, 1, Config::for_database());
        db.statement("SELECT 1").await.unwrap_err();
        eventually("it opens", async || db.breaker.state() == Open).await;
        db
    };
    let db = open("created_late").await;
    pause(2_500).await;
    rig.proxy().forget_accepted();
    pause(4_000).await;
    assert!(rig.proxy().accepted().is_empty());
    create("created_late");
    db.statement("SELECT 1").await.unwrap();

    let db = open("created_at_once").await;
    create("created_at_once");
    db.statement("SELECT 1").await.unwrap();
}

#[tokio::test]
async fn a_password_that_has_changed_is_not_tried_again_and_again() {
    let rig = Rig::alone(kinds::postgres).await;
    let db = rig.db();
    db.statement("SELECT 1").await.unwrap();
    rig.server()
        .psql(&format!("ALTER ROLE {USER} PASSWORD 'new'"));
    rig.proxy().forget_accepted();
    let calls = [rig.sleep(5.0), "SELECT 1".to_owned()].map(|sql| db.statement(sql));
    assert_all_served(&join_all(calls).await);
    let logins = rig.proxy().accepted().len();
    assert!(logins <= 3 && db.opened() == 0, "{logins}");
}

#[tokio::test]
async fn a_wrapped_pool_that_other_code_fills_is_not_taken_for_empty() {
    let rig = Rig::alone(kinds::postgres).await;
    let options = sqlx::postgres::PgPoolOptions::new().max_connections(2);
    let pool = options.connect(&rig.url()).await.unwrap();
    let held = join_all((0..2).map(|_| pool.acquire())).await;
    rig.server()
        .psql(&format!("ALTER ROLE {USER} CONNECTION LIMIT 2"));
    let breaker = DatabaseCircuitBreaker::new("shared", unhurried(Config::for_database())).unwrap();
    let db = breaker.wrap(pool);
    let calls = join_all((0..4).map(|_| sqlx::query("SELECT 1").execute(&db)));
    let (replies, ()) = tokio::join!(calls, async {
        pause(4_000).await;
        assert_eq!(db.breaker().metrics().opened, 0);
        drop(held);
    });
    assert!(replies.iter().all(Result::is_ok), "{replies:?}");
}
