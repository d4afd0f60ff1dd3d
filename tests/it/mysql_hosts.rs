//! MySQL has no timelines, so a host that takes writes may be a replica or a former primary.

use sqlx::{MySql, mysql::MySqlConnectOptions};
use support::{
    proxy::Proxy,
    rival::INSERT,
    server::{USER, is_mariadb},
};

use crate::prelude::*;

/// Two servers, of which the second replicates from the first and takes writes.
struct Pair {
    first: Server,
    second: Server,
    /// It is on the first.
    rig: Rig,
    to_second: Proxy,
}

fn follow(replica: &Server, source: &Server) {
    let port = source.port;
    replica.mysql_admin(&match is_mariadb() {
        true => format!(
            "CHANGE MASTER TO master_host = '127.0.0.1', master_port = {port}, \
             master_user = '{USER}', master_password = '{PASSWORD}'; START REPLICA"
        ),
        false => format!(
            "CHANGE REPLICATION SOURCE TO source_host = '127.0.0.1', source_port = {port}, \
             source_user = '{USER}', source_password = '{PASSWORD}', get_source_public_key = 1; START REPLICA"
        ),
    });
}

impl Pair {
    async fn new() -> Self {
        let start = |id| {
            let mut server = Server::mysql();
            server.restart_with(&format!("--log-bin=binlog --server-id={id}"));
            // With the last of these, `read_only` does not stop a write that has gone astray.
            let grants = match is_mariadb() {
                true => "GRANT READ_ONLY ADMIN ON *.*",
                false => "GRANT CONNECTION_ADMIN ON *.*",
            };
            server.mysql_admin(&format!(
                "SET sql_log_bin = 0; GRANT REPLICATION SLAVE ON *.* TO {USER}@'%'; \
                 GRANT SELECT ON performance_schema.* TO {USER}@'%'; {grants} TO {USER}@'%'"
            ));
            server
        };
        let (first, second) = std::thread::scope(|scope| {
            let second = scope.spawn(|| start(12));
            (start(11), second.join().unwrap())
        });
        follow(&second, &first);
        let rig = Rig::on(kinds::mysql, Some(&first)).await;
        let tables = "SELECT count(*) FROM information_schema.tables WHERE table_name = 't'";
        eventually("it follows", async || second.mysql_admin(tables) == "1").await;
        Self {
            to_second: second.proxy(),
            first,
            second,
            rig,
        }
    }

    fn open(&self) -> GuardedPool<MySql> {
        let builder = GuardedPool::<MySql>::builder(self.rig.url());
        let builder = builder.failover(self.rig.url_at(self.to_second.port));
        builder.build().unwrap()
    }
}

/// Returns the id of the server that took the write.
async fn write(db: GuardedPool<MySql>) -> Option<i64> {
    let mut connection = db.deadline(ms(1_000)).acquire().await.ok()?;
    sqlx::raw_sql(INSERT).execute(&mut *connection).await.ok()?;
    let id = sqlx::query_scalar("SELECT CAST(@@server_id AS SIGNED)");
    id.fetch_one(&mut *connection).await.ok()
}

async fn writes_to(db: &GuardedPool<MySql>, id: i64) {
    eventually("it writes there", async || {
        write(db.clone()).await == Some(id)
    })
    .await;
}

async fn assert_none_writes(pools: &[GuardedPool<MySql>], when: &str) {
    let written = traffic(20, 50, |index| write(pools[index % pools.len()].clone())).await;
    assert!(written.iter().all(Option::is_none), "{when}: {written:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_gets_no_writes_while_the_primary_is_away() {
    let pair = Pair::new().await;
    for change in ["SET GLOBAL read_only = 1", "SET GLOBAL read_only = 0"] {
        pair.second.mysql_admin(change);
        let db = pair.open();
        writes_to(&db, 11).await;
        pair.rig.proxy().go_down();
        assert_none_writes(&[db.clone(), pair.open()], change).await;
        pair.rig.proxy().heal();
        writes_to(&db, 11).await;
    }
    assert_eq!(pair.rig.rows().await, 4);
    let db = pair.open();
    writes_to(&db, 11).await;
    pair.second.mysql_admin("STOP REPLICA");
    pair.rig.proxy().go_down();
    assert_none_writes(&[db], "stopped").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn writes_follow_a_promotion_and_do_not_return_to_the_old_primary() {
    let pair = Pair::new().await;
    pair.second.mysql_admin("SET GLOBAL read_only = 1");
    let db = pair.open();
    writes_to(&db, 11).await;
    pair.rig.proxy().go_down();
    (pair.second).mysql_admin("STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = 0");
    writes_to(&db, 12).await;

    pair.rig.proxy().heal();
    let options = |port| {
        pair.rig
            .url_at(port)
            .parse::<MySqlConnectOptions>()
            .unwrap()
    };
    let (old, new) = (pair.rig.proxy().port, pair.to_second.port);
    db.set_failover_options(options(new), [options(old)]);
    db.evict();
    writes_to(&db, 12).await;
    db.set_failover_options(options(old), [options(new)]);
    pair.to_second.go_down();
    assert_none_writes(std::slice::from_ref(&db), "after the promotion").await;
    pair.to_second.heal();
    writes_to(&db, 12).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_pair_that_follow_each_other_is_written_on_its_writable_side() {
    let pair = Pair::new().await;
    pair.second.mysql_admin("SET GLOBAL read_only = 1");
    let running = pair.open();
    writes_to(&running, 11).await;
    follow(&pair.first, &pair.second);
    running.evict();
    writes_to(&running, 11).await;
    writes_to(&pair.open(), 11).await;

    pair.to_second.go_down();
    running.evict();
    writes_to(&running, 11).await;
    writes_to(&pair.open(), 11).await;
    pair.to_second.heal();

    pair.first.mysql_admin("SET GLOBAL read_only = 1");
    pair.second.mysql_admin("SET GLOBAL read_only = 0");
    running.evict();
    writes_to(&running, 12).await;
    writes_to(&pair.open(), 12).await;

    pair.to_second.go_down();
    pair.first.mysql_admin("SET GLOBAL read_only = 0");
    assert_none_writes(std::slice::from_ref(&running), "while it replicates").await;
    pair.first.mysql_admin("STOP REPLICA");
    writes_to(&running, 11).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_second_route_to_the_same_server_is_used() {
    let rig = Rig::new(kinds::mysql).await;
    let builder = GuardedPool::<MySql>::builder(rig.url());
    let db = builder.failover(rig.direct_url()).connect().await.unwrap();
    let id = write(db.clone()).await.unwrap();
    rig.proxy().go_down();
    writes_to(&db, id).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_pool_that_only_reads_follows_a_switchover() {
    let pair = Pair::new().await;
    pair.second.mysql_admin("SET GLOBAL read_only = 1");
    let db = pair.open();
    writes_to(&db, 11).await;
    pair.first.mysql_admin("SET GLOBAL read_only = 1");
    (pair.second).mysql_admin("STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = 0");
    let read = || sqlx::query_scalar::<_, i64>("SELECT CAST(@@server_id AS SIGNED)").fetch_one(&db);
    // One round of questions shows the promotion, and the next the demotion.
    for _ in 0..120 {
        read().await.unwrap();
        pause(100).await;
    }
    eventually("it has moved", async || read().await.unwrap() == 12).await;
}
