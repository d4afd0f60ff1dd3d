//! The server, and not a guess at the SQL, keeps a read from writing.

use support::rival::{INSERT, raw};

use crate::prelude::*;

on_each!(networked: a_read_that_writes_never_does_so_twice);
on_each!(all: a_read_only_handle_changes_nothing, a_write_that_steps_out_of_read_only_is_never_denied);
on_each!([mysql, mysql_sqlx, sqlite, sqlite_sqlx]: a_session_that_was_read_only_stays_so);

async fn a_read_that_writes_never_does_so_twice(kind: Kind) {
    let rig = Rig::new(kind).await;
    let insert = "INSERT INTO t VALUES (77, 1)";
    let (set_up, hidden) = match kind.0 {
        Engine::Postgres => (
            "SELECT 1",
            format!("WITH x AS ({insert} RETURNING n) SELECT n FROM x"),
        ),
        _ => (
            "CREATE FUNCTION put(a INT, b INT) RETURNS INT BEGIN INSERT INTO t VALUES (a, b); RETURN 1; END",
            "SELECT put(77, 1)".to_owned(),
        ),
    };
    rig.set_up([set_up]).await;
    let (db, script) = (rig.db(), format!("BEGIN; {insert}; COMMIT"));
    for step in [
        hidden.into(),
        insert.into(),
        raw(insert),
        Step::from(&script),
        raw(&script),
    ] {
        rig.proxy().trap("SELECT 78", Trap::LoseReply);
        let reply = db.run(How::Read, [step.clone(), "SELECT 78".into()]).await;
        let rows = rig.rows().await;
        let is_true = |error: &Error<_>| rows == i64::from(error.is_outcome_unknown());
        assert!(
            reply.as_ref().is_err_and(is_true),
            "{step:?}: {rows} rows, {reply:?}"
        );
        rig.set_up(["DELETE FROM t"]).await;
    }
}

async fn a_read_only_handle_changes_nothing(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    db.execute(INSERT).await.unwrap();
    let script = format!("BEGIN; {INSERT}; COMMIT");
    for sql in [
        "DROP TABLE t",
        "DELETE FROM t",
        "ALTER TABLE t RENAME TO u",
        &script,
    ] {
        for step in [sql.into(), raw(sql)] {
            assert!(
                db.run(How::ReadOnlyTransaction, [step]).await.is_err(),
                "{sql}"
            );
            assert_eq!(rig.rows().await, 1, "{sql}");
        }
    }
    db.run(
        How::ReadOnlyTransaction,
        ["SELECT 1; SELECT 2".into(), raw("SELECT 3")],
    )
    .await
    .unwrap();
    db.execute(INSERT).await.unwrap();
}

async fn a_write_that_steps_out_of_read_only_is_never_denied(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (db, sql) = (rig.db(), format!("COMMIT; {INSERT}"));
    for step in [Step::from(&sql), raw(&sql)] {
        let reply = db
            .run(How::ReadOnlyTransaction, [step, "SELEC".into()])
            .await;
        let (error, rows) = (reply.unwrap_err(), rig.rows().await);
        assert!(
            rows == 0 || error.is_outcome_unknown(),
            "{rows} rows, {error}"
        );
    }
}

async fn a_session_that_was_read_only_stays_so(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, unhurried(Config::for_database()));
    let forbid = match kind.0 {
        Engine::MySql => "SET SESSION TRANSACTION READ ONLY",
        _ => "PRAGMA query_only = ON",
    };
    db.execute(forbid).await.unwrap();
    db.run(How::ReadOnlyTransaction, ["SELECT 1"])
        .await
        .unwrap();
    assert_matches!(db.execute(INSERT).await, Err(Error::Call(_)));
}

on_each!(postgres: a_batch_that_steps_out_of_a_read_only_transaction_is_not_rerun);

async fn a_batch_that_steps_out_of_a_read_only_transaction_is_not_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.proxy().trap("INSERT", Trap::LoseReply);
    let batch = "COMMIT; INSERT INTO t VALUES (1, 1)";
    let db = rig.db();
    let reply = db.run(How::ReadOnlyTransaction, [batch]).await;
    assert!(reply.unwrap_err().is_outcome_unknown());
    assert_eq!(db.runs(), 1);
}

#[tokio::test]
async fn a_begin_of_the_caller_s_own_is_read_only_on_a_read_only_handle() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<sqlx::Postgres>::connect(rig.url())
        .await
        .unwrap()
        .read_only();
    let mut transaction = db.begin_with("BEGIN -- mine").await.unwrap();
    let error = sqlx::query(INSERT)
        .execute(&mut *transaction)
        .await
        .unwrap_err();
    assert_eq!(error.as_database_error().unwrap().code().unwrap(), "25006");
}

on_each!(postgres: a_transaction_that_makes_itself_read_write_is_not_repeated);

async fn a_transaction_that_makes_itself_read_write_is_not_repeated(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    rig.proxy().trap("COMMIT", Trap::LoseReply);
    let steps = ["SET TRANSACTION READ WRITE", INSERT];
    db.run(How::ReadOnlyTransaction, steps).await.unwrap();
    assert_eq!((rig.rows().await, db.runs()), (1, 1));
}
