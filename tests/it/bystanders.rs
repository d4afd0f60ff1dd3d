//! One statement's or one caller's trouble fails that call, and costs nobody else anything.

use sqlx::{Executor, Postgres};

use crate::prelude::*;

on_each!(networked:
    short_deadlines_reject_nobody_else,
    dropped_and_killed_statements_cost_few_logins,
    abandoned_statements_keep_their_slots
);
on_each!(postgres: a_damaged_page_fails_only_its_readers);
on_each!([postgres, postgres_sqlx]: dropped_statements_do_not_shrink_the_pool_of_a_full_server, a_recreated_type_costs_one_error_for_each_connection);
on_each!([postgres]: abandoned_statements_keep_their_slots_behind_a_pooler, a_statement_that_crashes_the_server_is_sent_twice_at_most);
on_each!([mysql]: a_renewed_password_costs_one_error_for_each_connection);

async fn short_deadlines_reject_nobody_else(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.fill().await;
    for _ in 0..4 {
        let hasty = join_all((0..6).map(|_| db.within(10).statement(rig.sleep(0.2)))).await;
        assert_eq!(served(&hasty), 0);
        assert_all_served(&traffic(10, 20, |_| db.statement("SELECT 1")).await);
    }
    assert_eq!(db.opened(), 0);
}

async fn dropped_and_killed_statements_cost_few_logins(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.fill().await;
    let logins = || rig.proxy().accepted().len();
    let before = logins();
    // A closure that is cut off costs its connection where the session cannot be reset.
    let dropped = match kind.1 {
        Pool::Deadpool => 0,
        _ => 30,
    };
    traffic(dropped, 65, |_| {
        leave_after(50, db.statement(rig.sleep(0.3)))
    })
    .await;
    db.fill().await;
    assert!(logins() - before <= 2, "{}", logins() - before);

    let before = logins();
    for _ in 0..5 {
        let suicide = match kind.0 {
            Engine::Postgres => "SELECT pg_terminate_backend(pg_backend_pid())",
            _ => "KILL CONNECTION_ID()",
        };
        db.execute(suicide).await.unwrap_err();
        db.fill().await;
    }
    assert!(logins() - before <= 7, "{}", logins() - before);
}

async fn pile_up(rig: &Rig, db: &Db) -> i64 {
    let holder = rig.lock_table(30.0).await;
    traffic(60, 30, |_| {
        leave_after(200, db.statement("SELECT count(*) FROM t"))
    })
    .await;
    assert!(!holder.is_finished());
    rig.running("count(*) FROM t").await
}

async fn abandoned_statements_keep_their_slots(kind: Kind) {
    let rig = Rig::new(kind).await;
    assert!((8..=10).contains(&pile_up(&rig, &rig.db()).await));
}

async fn abandoned_statements_keep_their_slots_behind_a_pooler(kind: Kind) {
    let rig = Rig::new(kind).await;
    let pooler = Server::pgbouncer(rig.port, "default_pool_size = 100");
    let db = Db::open(kind, &rig.url_at(pooler.port), 10, Config::for_database());
    assert!((8..=10).contains(&pile_up(&rig, &db).await));
}

async fn dropped_statements_do_not_shrink_the_pool_of_a_full_server(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.fill().await;
    let limit = format!("ALTER DATABASE {} CONNECTION LIMIT 0", rig.name);
    rig.admin.execute(limit).await.unwrap();
    let (_, healthy) = tokio::join!(
        traffic(12, 200, |_| leave_after(200, db.statement(rig.sleep(0.4)))),
        traffic(160, 20, |_| db.statement("SELECT 1"))
    );
    assert_all_served(&healthy);
    assert_eq!((db.status().size, db.opened()), (10, 0));
}

async fn a_damaged_page_fails_only_its_readers(kind: Kind) {
    let rig = Rig::new(kind).await;
    let create = "CREATE FUNCTION damaged() RETURNS int LANGUAGE plpgsql AS \
        $$BEGIN RAISE 'invalid page' USING ERRCODE = 'XX001'; END$$";
    rig.admin.execute(create).await.unwrap();
    let db = rig.db();
    for _ in 0..4 {
        for reply in join_all((0..6).map(|_| db.run(How::Read, ["SELECT damaged()"]))).await {
            let Err(Error::Call(error)) = reply else {
                panic!("{reply:?}")
            };
            assert!(format!("{error:#}").contains("invalid page"));
        }
        assert_all_served(&traffic(20, 10, |_| db.statement("SELECT 1")).await);
    }
    assert_eq!(db.opened(), 0);
}

/// The limit is the whole process's, so this runs in one of its own.
#[tokio::test]
async fn an_sqlite_file_at_its_size_limit_still_serves_reads() {
    const TEST: &str = "bystanders::an_sqlite_file_at_its_size_limit_still_serves_reads";
    if std::env::var_os("TEST_IS_ALONE").is_none() {
        let output = std::process::Command::new("sh")
            .args(["-c", "trap '' XFSZ; ulimit -f 512; exec \"$0\" --exact $1"])
            .args([std::env::current_exe().unwrap(), TEST.into()])
            .env("TEST_IS_ALONE", "1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        return assert!(text.contains("1 passed"), "{text}");
    }
    for kind in [kinds::sqlite, kinds::sqlite_sqlx] {
        let rig = Rig::new(kind).await;
        let db = rig.db();
        for _ in 0..20 {
            let reply = db
                .execute("INSERT INTO t VALUES (1, zeroblob(2000000))")
                .await;
            assert_matches!(reply, Err(Error::Call(_)));
            assert_eq!(db.number("SELECT count(*) FROM t").await, 0);
        }
        assert!(db.breaker.health().codes.contains(&Code::Degraded) && db.opened() == 0);
    }
}

async fn a_statement_that_crashes_the_server_is_sent_twice_at_most(kind: Kind) {
    let rig = Rig::alone(kind).await;
    rig.server()
        .psql(&format!("ALTER ROLE {} SUPERUSER", support::server::USER));
    let db = rig.db().patient();
    let pid = format!("{}", rig.server().path("pid").display());
    let crash = format!(
        "DO $$ BEGIN EXECUTE format('COPY (SELECT 1) TO PROGRAM ''echo %s >> {pid}; kill -KILL %1$s''', pg_backend_pid()); END $$"
    );
    assert!(db.run(How::Idempotent, [crash]).await.is_err());
    assert_eq!(std::fs::read_to_string(pid).unwrap().lines().count(), 2);
}

async fn a_recreated_type_costs_one_error_for_each_connection(kind: Kind) {
    #[derive(sqlx::Type)]
    #[sqlx(type_name = "mood")]
    enum Mood {
        Calm,
    }
    async fn errors(db: impl Executor<'_, Database = Postgres> + Copy) -> usize {
        let mut errors = 0;
        for _ in 0..10 {
            let query = sqlx::query("SELECT $1::text")
                .bind(Mood::Calm)
                .persistent(false);
            errors += usize::from(query.execute(db).await.is_err());
        }
        errors
    }
    let rig = Rig::new(kind).await;
    let create = "DROP TYPE IF EXISTS mood; CREATE TYPE mood AS ENUM ('Calm')";
    rig.admin.execute(create).await.unwrap();
    let own = || {
        sqlx::pool::PoolOptions::new()
            .max_connections(1)
            .connect_lazy(&rig.url())
            .unwrap()
    };
    let built_in = GuardedPool::builder(rig.url()).max_size(1).build().unwrap();
    let wrapped = DatabaseCircuitBreaker::new("own", Config::for_database())
        .unwrap()
        .wrap(own());
    let control = own();
    let both = async || match kind.1 {
        Pool::BuiltIn => (errors(&built_in).await, errors(&control).await),
        _ => (errors(&wrapped).await, errors(&control).await),
    };
    assert_eq!(both().await, (0, 0));
    rig.admin.execute(create).await.unwrap();
    assert_eq!(both().await, (1, 10));
}

async fn a_renewed_password_costs_one_error_for_each_connection(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (server, name) = (&support::server::MYSQL, &rig.name);
    server.mysql_admin(&format!(
        "CREATE USER {name} IDENTIFIED BY '{PASSWORD}' PASSWORD EXPIRE; GRANT ALL ON {name}.* TO {name}"
    ));
    let url = rig.url().replace(support::server::USER, name);
    let db = Db::open(kind, &url, 1, Config::for_database());
    assert!(db.execute("SELECT count(*) FROM t").await.is_err());
    server.mysql_admin(&format!("ALTER USER {name} IDENTIFIED BY '{PASSWORD}'"));
    server.prime_mysql_login(name);
    db.recovers().await;
    assert_eq!(db.number("SELECT count(*) FROM t").await, 0);
}

#[tokio::test]
async fn failed_queries_under_a_call_s_own_deadline_do_not_open_the_circuit() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::connect(rig.url()).await.unwrap();
    let own = sqlx::PgPool::connect_lazy(&rig.url()).unwrap();
    for _ in 0..10 {
        let call = sqlx::query("SELECT 1 / 0").execute(&own);
        assert!(
            db.breaker()
                .deadline(ms(5_000))
                .execute(call)
                .await
                .is_err()
        );
    }
    assert_eq!((db.state(), db.metrics().opened), (Closed, 0));

    let successes = db.metrics().successes;
    let _: &mut sqlx::PgConnection = &mut db.acquire().await.unwrap();
    assert_eq!(db.metrics().successes, successes, "a borrow is no answer");
}

#[tokio::test]
async fn a_session_that_its_hook_made_read_only_does_not_retire_the_pool() {
    let rig = Rig::new(kinds::postgres).await;
    let hook = "SET default_transaction_read_only = on";
    let db = GuardedPool::<Postgres>::builder(rig.url())
        .max_size(1)
        .after_connect(move |c| Box::pin(async move { c.execute(hook).await.map(drop) }))
        .build()
        .unwrap();
    for _ in 0..5 {
        sqlx::raw_sql("INSERT INTO t VALUES (1, 1)")
            .execute(&db)
            .await
            .unwrap_err();
        pause(200).await;
    }
    assert!(rig.proxy().accepted().len() <= 2 && db.health().degraded.is_empty());
}

#[tokio::test]
async fn one_breaker_can_take_turns_with_two_pools() {
    let rig = Rig::new(kinds::postgres).await;
    let pools = [(); 2].map(|()| support::rig::deadpool(&rig.url(), 1));
    let breaker = DatabaseCircuitBreaker::new("both", Config::for_database()).unwrap();
    for pool in pools.iter().cycle().take(100) {
        breaker
            .execute(pool, async |c| c.batch_execute("SELECT 1").await)
            .await
            .unwrap();
    }
    assert!(
        rig.proxy().round_trips() < 140,
        "{}",
        rig.proxy().round_trips()
    );
}
