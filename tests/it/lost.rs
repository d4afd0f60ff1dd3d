//! A statement is given up on when the server shows that it is lost, and never when it is only slow.

use crate::prelude::*;

on_each!(networked: a_statement_on_a_mute_connection_ends_and_a_slow_one_beside_it_does_not);

on_each!([mysql, mysql_sqlx]: a_statement_inside_another_user_s_trigger_is_not_taken_for_lost);

async fn a_statement_inside_another_user_s_trigger_is_not_taken_for_lost(kind: Kind) {
    let rig = Rig::apart(kind).await;
    let server = if kind.1 == Pool::Sqlx {
        rig.server()
    } else {
        &support::server::MYSQL
    };
    let name = &rig.name;
    server.mysql_admin(&format!(
        "CREATE TRIGGER {name}.slow BEFORE INSERT ON {name}.t FOR EACH ROW DO SLEEP(4)"
    ));
    let (db, insert) = (rig.db(), "INSERT INTO t VALUES (1, 1)");
    db.statement(insert).await.unwrap();
    let after_clean_up = ["DO RELEASE_ALL_LOCKS()", insert];
    db.run(How::Execute, after_clean_up).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_statement_of_the_pool_s_former_user_is_not_taken_for_lost() {
    let rig = Rig::new(kinds::postgres).await;
    support::server::POSTGRES.psql(&format!(
        "CREATE ROLE successor LOGIN PASSWORD '{PASSWORD}'"
    ));
    let options: sqlx::postgres::PgConnectOptions = rig.url().parse().unwrap();
    let built_in = GuardedPool::<sqlx::Postgres>::connect(rig.url())
        .await
        .unwrap();
    let own = sqlx::PgPool::connect(&rig.url()).await.unwrap();
    let wrapped = DatabaseCircuitBreaker::new("own", Config::for_database())
        .unwrap()
        .wrap(own.clone());
    built_in.set_connect_options(options.clone().username("successor"));
    own.set_connect_options(options.username("successor"));
    let slow = || sqlx::raw_sql("SELECT pg_sleep(4)");
    tokio::try_join!(slow().execute(&built_in), slow().execute(&wrapped)).unwrap();
}

async fn a_statement_on_a_mute_connection_ends_and_a_slow_one_beside_it_does_not(kind: Kind) {
    let rig = Rig::apart(kind).await;
    let (db, control) = (rig.db(), rig.bare());
    tokio::join!(db.fill(), control.fill());
    rig.proxy().trap("muted", Trap::FreezeEach);
    let waiting = tokio::spawn(control.statement("SELECT 1 AS muted"));
    let error = db.statement("SELECT 1 AS muted").await.unwrap_err();
    assert!(error.is_outcome_unknown());
    assert_eq!(
        error.breaker_error().unwrap().cause().unwrap().kind(),
        CauseKind::ConnectionLost
    );
    assert!(!waiting.is_finished(), "sqlx goes on waiting");
    db.statement(rig.sleep(4.0)).await.unwrap();
    assert_eq!(db.opened(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_slow_upload_and_a_slow_reader_are_not_taken_for_lost() {
    use futures_util::TryStreamExt;
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<sqlx::Postgres>::connect(rig.url())
        .await
        .unwrap();
    let reader = async {
        let mut rows = sqlx::raw_sql("SELECT generate_series(1, 3)").fetch(&db);
        rows.try_next().await.unwrap();
        pause(4_000).await;
        assert_eq!(rows.try_collect::<Vec<_>>().await.unwrap().len(), 2);
    };
    // The proxy holds up each 64 kB for half of this.
    rig.proxy().delay(ms(200));
    let upload = sqlx::query_scalar::<_, i32>("SELECT length($1)").bind(vec![0_u8; 2_500_000]);
    let (length, ()) = tokio::join!(upload.fetch_one(&db), reader);
    assert_eq!(length.unwrap(), 2_500_000);
}

on_each!(networked: a_reply_to_a_blocked_runtime_is_not_lost);

async fn a_reply_to_a_blocked_runtime_is_not_lost(kind: Kind) {
    let rig = Rig::apart(kind).await;
    let (db, sleep) = (rig.db(), rig.sleep(0.3));
    // The monitor starts on this runtime, and the second connection belongs to the worker's.
    let _holder = tokio::spawn(db.run(How::Execute, ["SELECT 1".into(), Step::Pause(20_000)]));
    eventually("it is held", async || db.runs() == 1).await;
    let worker = move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .unwrap();
        runtime.block_on(async {
            let call = tokio::spawn(db.execute(sleep));
            eventually("it has begun", async || db.runs() == 2).await;
            pause(100).await;
            std::thread::sleep(ms(5_000));
            call.await.unwrap()
        })
    };
    tokio::task::spawn_blocking(worker).await.unwrap().unwrap();
}

on_each!([postgres, mysql]: a_cancelled_statement_on_a_mute_connection_frees_its_slot);

async fn a_cancelled_statement_on_a_mute_connection_frees_its_slot(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, Config::for_database());
    rig.proxy().trap("SELECT 77", Trap::Freeze);
    let read = db
        .within(1_000)
        .run(How::ReadOnlyTransaction, ["SELECT 77"]);
    assert!(read.await.is_err());
    db.within(15_000).execute("SELECT 1").await.unwrap();
}

on_each!([postgres_sqlx, mysql_sqlx]: a_statement_on_another_server_behind_a_balancer_is_not_lost);

async fn a_statement_on_another_server_behind_a_balancer_is_not_lost(kind: Kind) {
    let (rig, twin) = (Rig::alone(kind).await, Rig::alone(kind).await);
    let _same_name = Rig::named(kind, Some(twin.server()), rig.name.clone()).await;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = rig.url_at(listener.local_addr().unwrap().port());
    let ports = [rig.port, twin.port];
    tokio::spawn(async move {
        for port in ports.into_iter().cycle().take(100) {
            let (mut client, _) = listener.accept().await.unwrap();
            let mut server = tokio::net::TcpStream::connect(("127.0.0.1", port))
                .await
                .unwrap();
            tokio::spawn(
                async move { tokio::io::copy_bidirectional(&mut client, &mut server).await },
            );
        }
    });
    let db = Db::open(kind, &url, 1, unhurried(Config::for_database()));
    db.statement(rig.sleep(4.0)).await.unwrap();
}

on_each!([postgres_sqlx, postgres_deadpool, mysql_sqlx]: a_statement_on_the_server_that_the_address_has_left_is_not_lost);

async fn a_statement_on_the_server_that_the_address_has_left_is_not_lost(kind: Kind) {
    let (rig, twin) = (Rig::alone(kind).await, Rig::alone(kind).await);
    let _same_name = Rig::named(kind, Some(twin.server()), rig.name.clone()).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    db.fill().await;
    rig.proxy().switch(twin.port);
    db.statement(rig.sleep(4.0)).await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_statement_that_waits_for_a_thread_pool_is_not_taken_for_lost() {
    let mut server = Server::mysql();
    // MySQL's free edition has none, so there an idle session does show that the statement is lost.
    let has_thread_pool = support::server::is_mariadb();
    if has_thread_pool {
        server.restart_with("--thread-handling=pool-of-threads");
    }
    let rig = Rig::on(kinds::mysql, Some(&server)).await;
    let db = rig.db();
    db.statement("SELECT 1").await.unwrap();
    // The server lists it as idle, just as it does one that is queued.
    rig.proxy().trap("held", Trap::Freeze);
    let cause = cause_kind(db.within(6_000).statement("SELECT 1 AS held").await);
    assert_eq!(cause == CauseKind::TimedOut, has_thread_pool, "{cause:?}");
}

/// The server shows a frozen statement just as it does one that a proxy has sent elsewhere or queued.
async fn fate_of_frozen(db: &Db, proxy: &support::proxy::Proxy, sql: &str) -> CauseKind {
    db.statement("SELECT 1").await.unwrap();
    proxy.trap("unseen", Trap::Freeze);
    cause_kind(
        db.within(6_000)
            .statement(format!("{sql} /* unseen */"))
            .await,
    )
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_read_that_may_be_on_a_replica_is_not_taken_for_lost_and_a_write_still_is() {
    let (primary, mut logging) = (Server::postgres(), Server::mysql());
    let _standby = Server::standby_of(primary.port);
    logging.restart_with("--log-bin=binlog");
    let check = async |kind, server| {
        let rig = Rig::on(kind, Some(server)).await;
        let read = fate_of_frozen(&rig.db(), rig.proxy(), "SELECT 1").await;
        let write = fate_of_frozen(&rig.db(), rig.proxy(), "DELETE FROM t").await;
        assert_eq!(
            (read, write),
            (CauseKind::TimedOut, CauseKind::ConnectionLost)
        );
    };
    tokio::join!(
        check(kinds::postgres, &primary),
        check(kinds::mysql, &logging)
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_statement_that_a_pooler_may_have_queued_is_not_taken_for_lost() {
    let rig = Rig::new(kinds::postgres).await;
    let pooler = Server::pgbouncer(rig.port, "");
    let proxy = pooler.proxy();
    let db = Db::open(rig.kind, &rig.url_at(proxy.port), 2, Config::for_database());
    let write = fate_of_frozen(&db, &proxy, "DELETE FROM t").await;
    assert_eq!(write, CauseKind::TimedOut);
}
