//! Among several URLs, writes and plain reads go only to the primary.

use sqlx::{MySql, Postgres};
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
async fn a_mariadb_replica_gets_no_writes_while_the_primary_is_away() {
    let (mut primary, replica) = std::thread::scope(|scope| {
        let replica = scope.spawn(Server::mysql);
        (Server::mysql(), replica.join().unwrap())
    });
    primary.restart_with("--log-bin=binlog --server-id=2");
    primary.mysql_admin(&format!(
        "SET sql_log_bin = 0; GRANT REPLICATION SLAVE ON *.* TO {USER}@'%'"
    ));
    let port = primary.port;
    replica.mysql_admin(&match support::server::is_mariadb() {
        true => format!(
            "GRANT READ_ONLY ADMIN ON *.* TO {USER}@'%'; CHANGE MASTER TO master_host = '127.0.0.1', master_port = {port}, \
             master_user = '{USER}', master_password = '{PASSWORD}'; START SLAVE"
        ),
        false => format!(
            "GRANT CONNECTION_ADMIN ON *.* TO {USER}@'%'; CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_port = {port}, \
             source_user = '{USER}', source_password = '{PASSWORD}', get_source_public_key = 1; START REPLICA"
        ),
    });
    let rig = Rig::on(kinds::mysql, Some(&primary)).await;
    eventually("the replica follows", async || {
        replica.mysql_admin("SELECT count(*) FROM information_schema.tables WHERE table_name = 't'")
            == "1"
    })
    .await;
    for read_only in [0, 1] {
        replica.mysql_admin(&format!("SET GLOBAL read_only = {read_only}"));
        let open = || {
            let builder = GuardedPool::<MySql>::builder(rig.url());
            builder.failover(rig.url_at(replica.port)).build().unwrap()
        };
        let write = |db: GuardedPool<MySql>| async move {
            sqlx::raw_sql(INSERT)
                .execute(&db.deadline(ms(1_000)))
                .await
                .is_ok()
        };
        let db = open();
        eventually("it writes", async || write(db.clone()).await).await;
        rig.proxy().go_down();
        let pools = [db.clone(), open()];
        let written = traffic(20, 50, |index| write(pools[index % 2].clone())).await;
        assert!(!written.contains(&true), "read_only = {read_only}");
        rig.proxy().heal();
        eventually("it writes again", async || write(db.clone()).await).await;
    }
    assert_eq!(rig.rows().await, 4);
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
