//! "Not applied" and a rerun need proof that nothing committed, and `Ok` proof that all did.

use support::rival::{INSERT, once, raw, swallowed};

use support::server::is_mariadb;

use crate::prelude::*;

on_each!(all:
    a_commit_in_disguise_is_never_called_a_rollback,
    a_transaction_that_was_replaced_is_not_ok,
    a_transaction_that_was_replaced_after_an_error_is_not_ok,
    what_follows_a_commit_of_its_own_is_committed_too,
    a_commit_on_the_driver_s_connection_is_unknown_at_the_deadline,
    a_batch_that_was_rolled_back_gives_its_own_error
);
on_each!(networked:
    a_commit_in_disguise_is_not_rerun_after_a_lost_connection,
    a_commit_on_the_driver_s_connection_is_not_rerun
);
on_each!([mysql, mysql_sqlx]:
    a_table_with_no_rollback_is_not_written_twice,
    a_swallowed_lock_timeout_that_rolled_back_is_not_ok
);
on_each!([sqlite, sqlite_sqlx]: a_swallowed_rollback_is_never_denied_or_called_a_commit);
on_each!(postgres:
    a_conflict_inside_a_block_is_rerun,
    a_proxy_s_error_in_place_of_a_reply_is_settled_or_unknown,
    the_snapshot_is_taken_by_the_caller_s_first_query,
    transactions_need_no_privilege_and_readers_no_id
);

const WRONG: &str = "SELECT 1 FROM missing";

fn is_unknown(reply: &Reply) -> bool {
    reply.as_ref().is_err_and(Error::is_outcome_unknown)
}

/// Texts that commit the transaction, though their first word does not say so.
fn disguises(engine: Engine) -> &'static [&'static str] {
    match engine {
        Engine::Postgres => &[
            "SELECT $$it's$$; COMMIT",
            "SELECT E'\\''; END",
            "SELECT 1 /* /* */ ' */; COMMIT AND CHAIN",
            "SELECT 1 AS \"it's\"; COMMIT; BEGIN",
        ],
        Engine::MySql if !is_mariadb() => &[
            "SELECT '\\''; COMMIT AND CHAIN",
            "/*! COMMIT */",
            "ANALYZE TABLE s",
            "CREATE TABLE IF NOT EXISTS s (id INT)",
            "SET autocommit = 0; SET autocommit = 1",
        ],
        Engine::MySql => &[
            "SET STATEMENT lock_wait_timeout = 5 FOR TRUNCATE s",
            "SET PASSWORD = PASSWORD('marker-secret')",
            "SELECT '\\''; COMMIT AND CHAIN",
            "/*! COMMIT */",
            "EXECUTE IMMEDIATE 'COMMIT'",
            "BEGIN NOT ATOMIC COMMIT; END",
            "ANALYZE TABLE s",
            "CREATE TABLE IF NOT EXISTS s (id INT)",
            "SET autocommit = 0; SET autocommit = 1",
        ],
        Engine::Sqlite => &["SELECT '\\'; COMMIT", "SELECT 1 AS [it's]; END; BEGIN"],
    }
}

async fn a_commit_in_disguise_is_never_called_a_rollback(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.set_up(["CREATE TABLE s (id INT)"]).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    for sql in disguises(kind.0) {
        let reply = db.run(How::Transaction, [INSERT, sql, WRONG]).await;
        assert!(is_unknown(&reply), "{sql}: {reply:?}");
        assert_eq!(rig.rows().await, 1, "{sql}");
        db.execute("DELETE FROM t").await.unwrap();
    }
}

async fn a_commit_in_disguise_is_not_rerun_after_a_lost_connection(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.set_up(["CREATE TABLE s (id INT)"]).await;
    let db = rig.db();
    for sql in disguises(kind.0) {
        rig.proxy().trap("SELECT 77", Trap::LoseRequest);
        let reply = db.run(How::Transaction, [INSERT, sql, "SELECT 77"]).await;
        assert!(is_unknown(&reply), "{sql}: {reply:?}");
        assert_eq!(rig.rows().await, 1, "{sql}");
        rig.set_up(["DELETE FROM t"]).await;
    }
}

async fn a_transaction_that_was_replaced_is_not_ok(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    let sql = format!("{INSERT}; ROLLBACK; BEGIN");
    for step in [Step::from(&sql), raw(&sql)] {
        assert!(db.run(How::Transaction, [step]).await.is_err());
        assert_eq!(rig.rows().await, 0);
    }
    db.run(How::Transaction, [INSERT]).await.unwrap();
    assert_eq!(rig.rows().await, 1);
}

async fn a_transaction_that_was_replaced_after_an_error_is_not_ok(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    for replace in ["ROLLBACK; BEGIN".into(), raw("ROLLBACK; BEGIN")] {
        let steps = [INSERT.into(), swallowed(WRONG), replace];
        let reply = db.run(How::Transaction, steps.clone()).await;
        assert!(reply.is_err(), "{steps:?}");
        assert_eq!(rig.rows().await, 0);
    }
}

async fn what_follows_a_commit_of_its_own_is_committed_too(kind: Kind) {
    let rig = Rig::new(kind).await;
    let in_chunks = [INSERT, "COMMIT; BEGIN", INSERT];
    rig.bare().run(How::Transaction, in_chunks).await.unwrap();
    assert_eq!(rig.rows().await, 2);
    let reply = rig.db().run(How::Transaction, in_chunks).await;
    assert!(reply.is_ok() || is_unknown(&reply), "{reply:?}");
    assert_eq!(rig.rows().await, 4);
}

async fn a_batch_that_was_rolled_back_gives_its_own_error(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (db, sql) = (rig.db(), format!("{INSERT}; {WRONG}"));
    for step in [Step::from(&sql), raw(&sql)] {
        let reply = db.run(How::Transaction, [INSERT.into(), step]).await;
        assert_matches!(reply, Err(Error::Call(_)));
        assert_eq!(rig.rows().await, 0);
    }
}

async fn a_commit_on_the_driver_s_connection_is_not_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.add_locks().await;
    let (db, own) = (rig.db(), raw(format!("BEGIN; {INSERT}; COMMIT")));
    rig.proxy().trap("SELECT 77", Trap::LoseReply);
    let reply = db
        .run(How::Transaction, [own.clone(), raw("SELECT 77")])
        .await;
    assert!(is_unknown(&reply), "{reply:?}");
    let call = db.run(How::Transaction, [own, once(rig.deadlock())]);
    let reply = rig.against_a_rival(call).await;
    assert!(is_unknown(&reply), "{reply:?}");
    assert_eq!((rig.rows().await, db.runs()), (2, 2));
}

async fn a_commit_on_the_driver_s_connection_is_unknown_at_the_deadline(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.execute("SELECT 1").await.unwrap();
    let steps = [
        swallowed(raw(format!("{INSERT}; COMMIT"))),
        Step::Pause(60_000),
    ];
    let reply = db.within(500).run(How::Transaction, steps).await;
    assert!(is_unknown(&reply), "{reply:?}");
    // The built-in SQLite pool turns a commit that it cannot watch into a rollback.
    assert_eq!(rig.rows().await, i64::from(kind != kinds::sqlite));
}

async fn a_table_with_no_rollback_is_not_written_twice(kind: Kind) {
    for storage in ["MyISAM", "MEMORY"]
        .into_iter()
        .chain(is_mariadb().then_some("Aria"))
    {
        let rig = Rig::stored_in(kind, storage).await;
        rig.add_locks().await;
        // InnoDB spares whichever transaction alone has written to a MyISAM table.
        rig.set_up(["ALTER TABLE ballast ENGINE = MyISAM"]).await;
        let db = rig.db();
        for (rows, write) in [(1, INSERT.into()), (2, raw(INSERT))] {
            let call = db.run(How::Transaction, [write, once(rig.deadlock())]);
            let reply = rig.against_a_rival(call).await;
            assert!(is_unknown(&reply), "{storage}: {reply:?}");
            assert_eq!(rig.rows().await, rows, "{storage}");
        }
        let steps = [INSERT.into(), swallowed(WRONG), WRONG.into()];
        assert!(is_unknown(&rig.db().run(How::Transaction, steps).await));
        rig.proxy().trap("SELECT 77", Trap::LoseRequest);
        assert!(is_unknown(
            &db.run(How::Transaction, [INSERT, "SELECT 77"]).await
        ));
        assert_eq!(rig.rows().await, 4, "{storage}");
    }
}

async fn a_swallowed_lock_timeout_that_rolled_back_is_not_ok(kind: Kind) {
    let rig = Rig::stored_in(kind, "InnoDB").await;
    rig.add_locks().await;
    let holder = rig.session();
    holder
        .execute("BEGIN; UPDATE locks SET n = 1")
        .await
        .unwrap();
    let wait = match is_mariadb() {
        true => "SELECT id FROM locks FOR UPDATE NOWAIT",
        false => "SELECT id FROM locks FOR UPDATE",
    };
    let temporary = || Step::from("CREATE TEMPORARY TABLE IF NOT EXISTS scratch (id INT)");
    for how in [How::Transaction, How::Begin] {
        for middle in [
            vec![swallowed(wait)],
            vec![swallowed(wait), temporary()],
            vec![temporary(), swallowed(wait)],
            vec![temporary(), swallowed(raw(wait))],
        ] {
            // A call site's first transaction takes precautions that later ones may not.
            let db = rig.db();
            for _ in 0..2 {
                let steps = [&[INSERT.into()], &middle[..], &[INSERT.into()]].concat();
                let reply = db.run(how, steps).await;
                let rows = rig.rows().await;
                assert!(
                    reply.is_err() && (rows == 0 || is_unknown(&reply)),
                    "{how:?} {middle:?}: {rows} rows, {reply:?}"
                );
                rig.set_up(["DELETE FROM t"]).await;
                db.run(how, ["SELECT 1"]).await.unwrap();
            }
        }
    }
}

async fn a_swallowed_rollback_is_never_denied_or_called_a_commit(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.add_locks().await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    for ending in ["SELECT 1", WRONG] {
        for way in [|sql| raw(sql), |sql: &str| Step::from(sql)] {
            let steps = [
                way(INSERT),
                swallowed(way(rig.deadlock())),
                way(INSERT),
                way(ending),
            ];
            let reply = db.run(How::Transaction, steps).await;
            let rows = rig.rows().await;
            assert!(
                reply.is_err() && (rows == 0 || is_unknown(&reply)),
                "{rows} rows, {reply:?}"
            );
            db.execute("DELETE FROM t").await.unwrap();
        }
    }
}

#[tokio::test]
async fn a_nested_deadpool_transaction_that_committed_is_not_denied() {
    let rig = Rig::new(kinds::postgres_deadpool).await;
    let breaker = DatabaseCircuitBreaker::new("database", Config::for_database()).unwrap();
    let db = breaker.wrap(support::rig::deadpool(&rig.url(), 1));
    let reply = db.transaction(async |c| -> anyhow::Result<()> {
        let nested = (**c).transaction().await?;
        nested.batch_execute(INSERT).await?;
        nested.commit().await?;
        anyhow::bail!("the closure gives up")
    });
    assert!(reply.await.unwrap_err().is_outcome_unknown());
    assert_eq!(rig.rows().await, 1);
}

#[tokio::test]
async fn deadpool_s_own_transaction_is_refused_inside_another_and_nothing_is_applied() {
    async fn nest(c: &mut PgClient) -> anyhow::Result<()> {
        let nested = c.transaction().await?;
        nested.batch_execute(INSERT).await?;
        Ok(nested.commit().await?)
    }
    let rig = Rig::new(kinds::postgres_deadpool).await;
    let breaker = DatabaseCircuitBreaker::new("database", Config::for_database()).unwrap();
    let db = breaker.wrap(support::rig::deadpool(&rig.url(), 1));
    let reply = db.transaction(async |c| {
        c.batch_execute(INSERT).await?;
        nest(c).await
    });
    assert_eq!(cause_kind(reply.await), CauseKind::Misconfigured);
    assert_eq!(rig.rows().await, 0);
    db.execute(async |c| nest(c).await).await.unwrap();
    assert_eq!(rig.rows().await, 1);
}

async fn a_conflict_inside_a_block_is_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    let block = format!("DO $$ BEGIN {INSERT}; RAISE serialization_failure; END $$");
    for step in [Step::from(&block), raw(&block)] {
        db.run(How::Transaction, [INSERT.into(), once(step)])
            .await
            .unwrap();
    }
    assert_eq!((rig.rows().await, db.runs()), (2, 4));
}

async fn a_proxy_s_error_in_place_of_a_reply_is_settled_or_unknown(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    rig.proxy().trap("COMMIT", Trap::ReportLoss);
    db.run(How::Transaction, [INSERT]).await.unwrap();
    for how in [How::Execute, How::Statement] {
        rig.proxy().trap("INSERT", Trap::ReportLoss);
        let reply = db.run(how, [INSERT]).await;
        assert!(is_unknown(&reply), "{reply:?}");
        db.execute("SELECT 1").await.unwrap();
    }
    assert_eq!(rig.rows().await, 3);
    let doubt = db.execute("DO 'BEGIN RAISE statement_completion_unknown; END'");
    assert!(is_unknown(&doubt.await));
}

async fn the_snapshot_is_taken_by_the_caller_s_first_query(kind: Kind) {
    let rig = Rig::new(kind).await;
    let default = "SET default_transaction_isolation = 'repeatable read'";
    rig.set_up([format!("ALTER DATABASE {} {default}", rig.name)])
        .await;
    let (lock, next) = (
        "LOCK TABLE t",
        "INSERT INTO t SELECT 1, coalesce(max(n), 0) + 1 FROM t",
    );
    let (db, bare) = (rig.db(), rig.bare());
    for (db, steps) in [
        (&bare, [lock.into(), next.into()]),
        (&db, [lock.into(), next.into()]),
        (&db, [raw(lock), raw(next)]),
    ] {
        let replies = join_all((0..30).map(|_| db.run(How::Transaction, steps.clone()))).await;
        assert!(replies.iter().all(Result::is_ok), "{replies:?}");
    }
    assert_eq!(
        rig.admin.number("SELECT count(DISTINCT n) FROM t").await,
        90
    );
}

async fn transactions_need_no_privilege_and_readers_no_id(kind: Kind) {
    let rig = Rig::new(kind).await;
    let url = format!("postgres://postgres@127.0.0.1:{}/{}", rig.port, rig.name);
    let owner = Db::open(
        Kind(Engine::Postgres, Pool::Bare),
        &url,
        1,
        Config::default(),
    );
    // Ids are the whole server's, so this session's own locks have to show that it took none.
    let db = rig.db_with(1, unhurried(Config::for_database()));
    let session = db.number("SELECT pg_backend_pid()").await;
    rig.proxy().trap("COMMIT", Trap::Freeze);
    let ids = format!("SELECT count(backend_xid) FROM pg_stat_activity WHERE pid = {session}");
    tokio::select! {
        reply = db.run(How::Transaction, ["SELECT 1"]) => panic!("{reply:?}"),
        () = pause(300) => assert_eq!(owner.execute(ids).await.unwrap(), Some(0)),
    }
    rig.proxy().clear_trap();
    for function in [
        "pg_stat_get_bgwriter_stat_reset_time",
        "txid_current_if_assigned",
        "pg_postmaster_start_time",
    ] {
        owner
            .execute(format!("REVOKE ALL ON FUNCTION {function} FROM PUBLIC"))
            .await
            .unwrap();
        let db = rig.db();
        db.run(How::Transaction, [raw(INSERT)]).await.unwrap();
        db.run(How::Transaction, [INSERT]).await.unwrap();
        rig.db().run(How::Transaction, [INSERT]).await.unwrap();
    }
    assert_eq!(rig.rows().await, 9);
}

#[tokio::test]
async fn a_breaker_s_error_is_found_inside_the_application_s_own() {
    #[derive(Debug, thiserror::Error)]
    enum Own {
        #[error("storage")]
        Storage(#[from] sqlx::Error),
    }
    let rig = Rig::new(kinds::sqlite).await;
    let db = GuardedPool::<sqlx::Sqlite>::connect(rig.url())
        .await
        .unwrap();
    let inner = GuardedPool::<sqlx::Sqlite>::connect(rig.url())
        .await
        .unwrap();
    inner.breaker().set_mode(Mode::HoldOpen, None);
    let call = db.execute(async |_| Ok::<_, Own>(inner.acquire().await.map(drop)?));
    let error = call.await.unwrap_err();
    assert!(BreakerError::find(&error).is_some_and(|found| found.rejection().is_some()));
}

on_each!([mysql, mysql_sqlx]: a_statement_sees_the_row_count_of_the_caller_s_previous_one);

async fn a_statement_sees_the_row_count_of_the_caller_s_previous_one(kind: Kind) {
    let rig = Rig::new(kind).await;
    let steps = [
        "INSERT INTO t VALUES (1, 1), (2, 1), (3, 1)",
        "SET @n = ROW_COUNT()",
        "SELECT CAST(@n AS SIGNED)",
    ];
    let (db, bare) = (rig.db(), rig.bare());
    assert_eq!(bare.run(How::Begin, steps).await.unwrap(), Some(3));
    for how in [How::Begin, How::Transaction] {
        // A call site's first transaction takes its precautions at another time.
        for _ in 0..2 {
            assert_eq!(db.run(how, steps).await.unwrap(), Some(3), "{how:?}");
        }
    }
}

on_each!([mysql, mysql_sqlx]: begin_leaves_autocommit_alone, work_after_a_procedure_s_own_rollback_is_kept, a_commit_after_ddl_succeeds_as_with_sqlx);
on_each!([mysql]: the_check_of_an_idle_connection_leaves_found_rows_alone);

async fn begin_leaves_autocommit_alone(kind: Kind) {
    let rig = Rig::new(kind).await;
    for db in [rig.bare(), rig.db()] {
        for way in [Step::Sql, Step::Raw] {
            let steps = [INSERT, "SET autocommit = 1", INSERT, WRONG].map(|sql| way(sql.into()));
            db.run(How::Begin, steps).await.unwrap_err();
            assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 0);
        }
    }
}

async fn work_after_a_procedure_s_own_rollback_is_kept(kind: Kind) {
    let rig = Rig::alone(kind).await;
    rig.set_up([
        "CREATE PROCEDURE p() BEGIN START TRANSACTION; INSERT INTO t VALUES (9, 9); ROLLBACK; END",
    ])
    .await;
    let (steps, db) = ([INSERT, "CALL p()", INSERT], rig.db());
    rig.bare().run(How::Begin, steps).await.unwrap();
    db.run(How::Begin, steps).await.unwrap();
    // A closure's `Ok` needs proof that none of its own work was rolled back.
    assert!(
        db.run(How::Transaction, steps)
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 6);
}

#[tokio::test]
async fn a_commit_that_the_server_declines_keeps_its_code() {
    let rig = Rig::new(kinds::postgres).await;
    rig.set_up(["ALTER TABLE t ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED"])
        .await;
    for db in [rig.bare(), rig.db()] {
        let Err(Error::Call(error)) = db.run(How::Begin, [raw(INSERT), raw(INSERT)]).await else {
            panic!("it is not the server's error");
        };
        let server = error
            .downcast_ref()
            .and_then(sqlx::Error::as_database_error);
        assert!(server.unwrap().is_unique_violation());
    }
}

async fn a_commit_after_ddl_succeeds_as_with_sqlx(kind: Kind) {
    // Other tests' deadlocks would be counted too.
    let rig = Rig::alone(kind).await;
    rig.set_up(["CREATE TABLE u (id INT PRIMARY KEY)"]).await;
    let insert = |id: u8| format!("INSERT INTO u VALUES ({id})");
    let handled_errors = [
        "TRUNCATE u".into(),
        insert(1).into(),
        swallowed(insert(1)),
        insert(2).into(),
    ];
    let unseen = ["TRUNCATE u".into(), insert(1), insert(2)].map(raw);
    let unseen_error = [
        raw("TRUNCATE u"),
        raw(insert(1)),
        swallowed(raw(insert(1))),
        raw(insert(2)),
    ];
    let cases = [
        (How::Begin, &unseen_error[..]),
        (How::Begin, &handled_errors[..]),
        (How::Transaction, &handled_errors[..]),
        (How::Begin, &unseen[..]),
    ];
    for (how, steps) in cases {
        for pool in [Pool::Bare, kind.1] {
            let db = Db::open(Kind(kind.0, pool), &rig.url(), 1, Config::for_database());
            // The session's counts of statements must not start at zero.
            db.run(How::Begin, [INSERT, WRONG]).await.unwrap_err();
            for _ in 0..2 {
                db.run(how, steps.to_vec()).await.unwrap();
                assert_eq!(rig.admin.number("SELECT count(*) FROM u").await, 2);
            }
        }
    }
}

async fn the_check_of_an_idle_connection_leaves_found_rows_alone(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.set_up([INSERT, INSERT, INSERT]).await;
    let steps = [
        "SELECT SQL_CALC_FOUND_ROWS id FROM t LIMIT 1".into(),
        Step::Pause(700),
        "SELECT FOUND_ROWS()".into(),
    ];
    for pool in [Pool::Bare, kind.1] {
        let db = Db::open(Kind(kind.0, pool), &rig.url(), 1, Config::for_database());
        assert_eq!(
            db.run(How::Statement, steps.clone()).await.unwrap(),
            Some(3)
        );
    }
}

#[tokio::test]
async fn an_error_of_the_driver_s_own_does_not_spoil_the_proof() {
    let rig = Rig::new(kinds::postgres_deadpool).await;
    let breaker = DatabaseCircuitBreaker::new("own", Config::for_database()).unwrap();
    let db = breaker.wrap(support::rig::deadpool(&rig.url(), 1));
    let get_or_create = db.transaction(async |c| {
        c.query_one("SELECT id FROM t", &[]).await.unwrap_err();
        let client: &mut deadpool_postgres::Client = c;
        client.batch_execute(INSERT).await
    });
    get_or_create.await.unwrap();
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn an_early_commit_succeeds_beside_lock_waits_whatever_its_statements_are_called() {
    let rig = Rig::alone(kinds::mysql).await;
    let upsert = "CREATE PROCEDURE upsert() BEGIN DECLARE CONTINUE HANDLER FOR 1062 DO 0; \
        START TRANSACTION; INSERT INTO k VALUES (1); DO SLEEP(0.2); COMMIT; END";
    let hot = "CREATE TABLE hot AS SELECT 0 AS n";
    let keys = "CREATE TABLE k (id INT PRIMARY KEY) AS SELECT 1 AS id";
    rig.set_up([keys, hot, upsert]).await;
    let (others, bump) = (rig.bare(), ["UPDATE hot SET n = n + 1", "DO SLEEP(0.02)"]);
    let waits = join_all((0..2).map(async |_| {
        loop {
            others.run(How::Begin, bump).await.unwrap();
        }
    }));
    let commits = async {
        for steps in [
            &["CREATE TABLE IF NOT EXISTS a (error_count INT)", INSERT][..],
            &[INSERT, "SET @n = ROW_COUNT()", "TRUNCATE a"],
            &[INSERT, "CALL upsert()"],
        ] {
            for db in [rig.bare(), rig.db_with(1, Config::for_database())] {
                // From then on, the session's count of rollbacks is not zero.
                db.statement("ROLLBACK").await.unwrap();
                for _ in 0..3 {
                    let reply = db.run(How::Begin, steps).await;
                    assert!(reply.is_ok(), "{steps:?}: {reply:?}");
                }
            }
        }
    };
    tokio::select! { _ = waits => {}, () = commits => {} }
}
