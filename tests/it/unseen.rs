//! Statements on the driver's own connection cannot be watched, and still never apply twice.

use crate::prelude::*;

on_each!([mysql, mysql_sqlx]: ddl_is_not_rerun_after_a_lost_connection, earlier_ddl_does_not_stop_a_rerun);
on_each!(networked: what_was_committed_is_not_rerun_after_a_conflict);
on_each!([sqlite]: nothing_autocommits_after_a_swallowed_rollback);

const INSERT: &str = "INSERT INTO t VALUES (1, 1)";

fn raw(sql: &str) -> Step {
    Step::Raw(sql.into())
}

/// Fails as a deadlock does, on the closure's first run.
fn conflict(kind: Kind) -> Step {
    Step::First(Box::new(raw(match kind.0 {
        Engine::Postgres => "DO $$ BEGIN RAISE deadlock_detected; END $$",
        _ => "SIGNAL SQLSTATE '40001' SET MYSQL_ERRNO = 1213",
    })))
}

async fn what_was_committed_is_not_rerun_after_a_conflict(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin.execute("CREATE TABLE scratch (n INT)").await.unwrap();
    let db = rig.db_with(1, Config::for_database());
    let commits: &[&str] = match kind.0 {
        Engine::Postgres => &["COMMIT"],
        _ => &[
            "TRUNCATE scratch",
            "PREPARE s FROM 'TRUNCATE scratch'; EXECUTE s",
            "CREATE TABLE IF NOT EXISTS a (n INT)",
            "LOCK TABLES t WRITE",
        ],
    };
    for (count, commit) in (1..).zip(commits) {
        let reply = db.run(How::Transaction, [raw(INSERT), raw(commit), conflict(kind)]).await;
        assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, count, "{commit}");
        assert!(reply.unwrap_err().is_outcome_unknown());
    }
}

async fn ddl_is_not_rerun_after_a_lost_connection(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.proxy().trap("wanted", Trap::LoseReply);
    let steps = [INSERT, "CREATE TABLE IF NOT EXISTS a (n INT)", "SELECT 1 AS wanted"].map(raw);
    let reply = rig.db().run(How::Transaction, steps).await;
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 1);
    assert!(reply.unwrap_err().is_outcome_unknown());
}

async fn earlier_ddl_does_not_stop_a_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, Config::for_database());
    db.execute(raw("CREATE TABLE migrated (n INT)")).await.unwrap();
    for _ in 0..20 {
        db.run(How::Transaction, [raw(INSERT), conflict(kind)]).await.unwrap();
    }
    assert_eq!((rig.admin.number("SELECT count(*) FROM t").await, db.runs()), (20, 41));
}

async fn nothing_autocommits_after_a_swallowed_rollback(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin.execute("CREATE UNIQUE INDEX one ON t (id)").await.unwrap();
    let db = rig.db_with(1, Config::for_database());
    let rolls_back = Step::Try(Box::new(raw("INSERT OR ROLLBACK INTO t VALUES (1, 1)")));
    for last in [raw("INSERT INTO t VALUES (2, 2)"), "INSERT INTO t VALUES (2, 2)".into()] {
        assert!(db.run(How::Transaction, [raw(INSERT), rolls_back.clone(), last]).await.is_err());
        assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 0);
    }
    assert!(tokio::spawn(db.run(How::Transaction, [raw(INSERT), Step::Panic])).await.is_err());
    db.execute(raw(INSERT)).await.unwrap();
    db.run(How::Transaction, [raw("INSERT INTO t VALUES (2, 2)")]).await.unwrap();
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 2);
}
