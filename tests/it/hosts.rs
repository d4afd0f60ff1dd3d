//! Among several URLs, writes and plain reads go only to the primary.

use sqlx::Postgres;
use support::{rival::INSERT, server::USER};

use crate::prelude::*;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_primary_that_was_superseded_gets_no_writes_when_it_returns() {
    let old = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&old)).await;
    let new = Server::standby_of(old.port);
    let open = || {
        let builder = GuardedPool::<Postgres>::builder(rig.direct_url());
        builder.failover(rig.url_at(new.port)).build().unwrap()
    };
    let write = async |db: &GuardedPool<Postgres>| {
        let sql = "INSERT INTO t SELECT 1, 1 FROM pg_sleep(0.05) RETURNING inet_server_port()";
        let hasty = db.deadline(ms(1_500));
        sqlx::query_scalar::<_, i32>(sql)
            .fetch_one(&hasty)
            .await
            .ok()
            .map(|port| port as u16)
    };
    let db = open();
    eventually("it writes", async || write(&db).await == Some(old.port)).await;
    old.crash();
    new.psql("SELECT pg_promote()");
    eventually("it has moved", async || write(&db).await == Some(new.port)).await;
    old.start();

    new.psql(&format!("ALTER ROLE {USER} CONNECTION LIMIT 1"));
    let mut ports = join_all((0..8).map(|_| write(&db))).await;
    new.psql(&format!("ALTER ROLE {USER} CONNECTION LIMIT -1"));
    for db in [db, open()] {
        eventually("it writes to the new primary", async || {
            ports.push(write(&db).await);
            ports.last() == Some(&Some(new.port))
        })
        .await;
    }
    assert!(
        !ports.contains(&Some(old.port)),
        "{ports:?}, where {} is the old one",
        old.port
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_promotion_that_is_undone_is_forgotten() {
    let primary = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&primary)).await;
    let (drilled, rebuilt) = (
        Server::standby_of(primary.port),
        Server::standby_of(primary.port),
    );
    drilled.psql("SELECT pg_promote()");
    let address = drilled.proxy();
    let builder = GuardedPool::<Postgres>::builder(rig.direct_url());
    let db = builder.failover(rig.url_at(address.port)).build().unwrap();
    let port = async || {
        let (query, hasty) = (
            sqlx::query_scalar("SELECT inet_server_port()"),
            db.deadline(ms(1_500)),
        );
        query
            .fetch_one(&hasty)
            .await
            .ok()
            .map(|port: i32| port as u16)
    };
    eventually("it has moved", async || port().await == Some(drilled.port)).await;
    address.switch(rebuilt.port);
    address.reset();
    eventually("it is back", async || port().await == Some(primary.port)).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn only_a_fallback_reads_from_a_standby_that_lags() {
    let primary = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&primary)).await;
    rig.set_up([INSERT]).await;
    let standby = Server::standby_of(primary.port);
    standby.psql("SELECT pg_wal_replay_pause()");
    let builder = GuardedPool::<Postgres>::builder(rig.url()).config(brisk());
    let db = builder.failover(rig.url_at(standby.port)).build().unwrap();
    sqlx::raw_sql("UPDATE t SET n = 3")
        .execute(&db)
        .await
        .unwrap();
    primary.crash();
    let read = async |c: &mut Conn<Postgres>| {
        sqlx::query_scalar::<_, i64>("SELECT n FROM t")
            .fetch_one(c)
            .await
    };
    eventually("the standby answers", async || {
        let plain = db.read(read).await;
        assert!(plain.is_err(), "{plain:?}");
        let answer = db.fallback().read(read).await;
        answer.is_ok_and(|answer| (answer.value, answer.source) == (1, Source::Replica))
    })
    .await;
    assert!(db.read(read).await.is_err());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_outage_of_one_host_is_not_held_against_the_next() {
    let rig = Rig::new(kinds::postgres).await;
    let addresses = [(); 3].map(|()| support::server::POSTGRES.proxy());
    let urls = addresses.each_ref().map(|address| {
        address.delay(ms(10));
        rig.url_at(address.port)
    });
    let builder = GuardedPool::<Postgres>::builder(&urls[0]);
    let builder = builder.failover(&urls[1]).failover(&urls[2]);
    let db = builder.connect().await.unwrap();
    pause(600).await;
    addresses[0].go_down();
    let replies = traffic(60, 50, |_| {
        let db = db.clone();
        async move { sqlx::raw_sql("SELECT 1").execute(&db).await.is_ok() }
    });
    let served = replies.await.into_iter().filter(|&is_ok| is_ok).count();
    let logins: usize = addresses.iter().map(|it| it.accepted().len()).sum();
    assert!(served >= 59 && logins < 80, "{served}, {logins} logins");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_host_that_was_silent_is_found_as_soon_as_it_answers() {
    let rig = Rig::new(kinds::postgres).await;
    let second = support::server::POSTGRES.proxy();
    let builder = GuardedPool::<Postgres>::builder(rig.url());
    let db = builder.failover(rig.url_at(second.port));
    let db = db.connect().await.unwrap().wait_for_recovery();
    // What it said at the start is too old by then to move the pool.
    pause(3_500).await;
    second.go_silent();
    rig.proxy().go_down();
    db.evict();
    // By then, the question that hangs has over 10 s left.
    let healed = async {
        pause(17_000).await;
        second.heal();
        Instant::now()
    };
    let (reply, healed) = tokio::join!(sqlx::raw_sql("SELECT 1").execute(&db), healed);
    reply.unwrap();
    assert!(healed.elapsed() < ms(5_000), "{:?}", healed.elapsed());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_new_primary_whose_logins_are_slow_is_found_by_the_first() {
    let rig = Rig::new(kinds::postgres).await;
    let second = support::server::POSTGRES.proxy();
    let builder = GuardedPool::<Postgres>::builder(rig.url());
    let db = builder.failover(rig.url_at(second.port));
    let db = db.connect().await.unwrap();
    pause(3_500).await;
    second.delay_handshake(ms(4_500));
    rig.proxy().go_down();
    let _ = sqlx::raw_sql("SELECT 1").execute(&db).await;
    // A second login would take it past 6 s, and questions that are cut short past 9 s.
    let took = eventually("it closes", async || db.state() == Closed).await;
    assert!(took < ms(5_500), "{took:?}");
    sqlx::raw_sql("SELECT 1").execute(&db).await.unwrap();
}

#[tokio::test]
async fn a_refused_password_is_not_tried_again_and_again_on_the_other_hosts() {
    let rig = Rig::new(kinds::postgres).await;
    let second = support::server::POSTGRES.proxy();
    let url = |port| rig.url_at(port).replace(PASSWORD, "stale");
    let builder = GuardedPool::<Postgres>::builder(url(rig.port));
    let db = builder.failover(url(second.port)).build().unwrap();
    sqlx::raw_sql("SELECT 1").execute(&db).await.unwrap_err();
    pause(3_000).await;
    second.forget_accepted();
    pause(3_000).await;
    assert_eq!(second.accepted().len(), 0);
}
