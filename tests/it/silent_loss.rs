//! Cases in which sqlx itself says `Ok` for a write that is lost or doubled.

use futures_util::FutureExt;
use sqlx::{Connection, Executor, MySql, Postgres, Sqlite};
use support::rival::INSERT;

use crate::prelude::*;

on_each!([sqlite, sqlite_sqlx]: a_write_to_a_file_that_is_gone_is_not_acknowledged, a_row_from_a_write_that_cannot_commit_is_an_error);
on_each!(postgres: a_block_that_commits_and_then_fails_runs_once);

async fn a_write_to_a_file_that_is_gone_is_not_acknowledged(kind: Kind) {
    for is_replaced in [false, true] {
        let (rig, other) = (Rig::new(kind).await, Rig::new(kind).await);
        let (db, bare) = (rig.db_with(1, brisk()), rig.session());
        db.execute(INSERT).await.unwrap();
        bare.execute(INSERT).await.unwrap();
        let file = |suffix: &str| rig.dir.path().join(format!("{}{suffix}", rig.name));
        for suffix in ["", "-wal", "-shm"] {
            std::fs::remove_file(file(suffix)).unwrap();
        }
        if is_replaced {
            other
                .set_up([format!("VACUUM INTO '{}'", file("").display())])
                .await;
        }
        bare.execute(INSERT).await.unwrap();
        let acknowledged = i64::from(db.execute(INSERT).await.is_ok());
        let found = rig.session().execute("SELECT count(*) FROM t").await;
        assert_eq!(found.ok().flatten().unwrap_or(0), acknowledged);
    }
}

async fn a_row_from_a_write_that_cannot_commit_is_an_error(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.set_up([
        "CREATE TABLE parent (id INTEGER PRIMARY KEY)",
        "CREATE TABLE child (id REFERENCES parent DEFERRABLE INITIALLY DEFERRED)",
    ])
    .await;
    let orphan = Step::One("INSERT INTO child VALUES (1) RETURNING id".into());
    assert_eq!(rig.bare().statement(orphan.clone()).await.unwrap(), Some(1));
    let db = rig.db();
    for how in [How::Statement, How::Execute, How::Transaction] {
        let reply = db.run(how, [orphan.clone()]).await;
        assert_matches!(reply, Err(Error::Call(_)), "{how:?}: {reply:?}");
    }
    assert_eq!(rig.admin.number("SELECT count(*) FROM child").await, 0);
}

const COMMITS_AND_FAILS: &str =
    "$$ BEGIN INSERT INTO t VALUES (1, 1); COMMIT; RAISE invalid_sql_statement_name; END $$";

async fn a_block_that_commits_and_then_fails_runs_once(kind: Kind) {
    let rig = Rig::new(kind).await;
    let block = format!("DO {COMMITS_AND_FAILS}");
    assert!(rig.bare().statement(&block).await.is_err());
    assert_eq!(rig.rows().await, 2, "sqlx runs it twice");
    let db = rig.db();
    for how in [How::Statement, How::Execute] {
        for step in [Step::from(&block), Step::One(block.clone())] {
            rig.set_up(["DELETE FROM t"]).await;
            assert!(db.run(how, [step.clone()]).await.is_err());
            assert_eq!(rig.rows().await, 1, "{how:?} {step:?}");
        }
    }
}

#[tokio::test]
async fn a_procedure_that_commits_and_then_fails_runs_once() {
    let rig = Rig::new(kinds::postgres).await;
    rig.set_up([format!(
        "CREATE PROCEDURE p() LANGUAGE plpgsql AS {COMMITS_AND_FAILS}"
    )])
    .await;
    let db = GuardedPool::<Postgres>::connect(rig.url()).await.unwrap();
    assert!(sqlx::raw_sql("CALL p()").execute(&db).await.is_err());
    assert_eq!(rig.rows().await, 1);
}

macro_rules! a_nested_commit_is_cancelled {
    ($($name:ident: $DB:ty),*) => {
        mod a_cancelled_nested_commit_loses_nothing_silently {$(
            #[tokio::test]
            async fn $name() {
                use super::*;
                async fn work(c: &mut Conn<$DB>, polls: u8) -> sqlx::Result<()> {
                    c.execute(INSERT).await?;
                    let nested = Connection::begin(&mut **c).await?;
                    let mut commit = Box::pin(nested.commit());
                    for _ in 0..polls {
                        if commit.as_mut().now_or_never().is_some() {
                            break;
                        }
                        pause(5).await;
                    }
                    drop(commit);
                    // This one takes the error of the rollback that sqlx has queued.
                    let _ = (&mut **c).execute("SELECT 1").await;
                    Ok(())
                }
                let rig = Rig::new(kinds::$name).await;
                let db = GuardedPool::<$DB>::builder(rig.url()).max_size(1).build().unwrap();
                let mut acknowledged = 0;
                for polls in 0..4 {
                    let closure = db.transaction(async |c| work(c, polls).await).await;
                    let mut held = db.begin().await.unwrap();
                    work(&mut held, polls).await.unwrap();
                    let held = held.commit().await;
                    db.transaction(async |c| c.execute(INSERT).await).await.unwrap();
                    acknowledged += 1 + i64::from(closure.is_ok()) + i64::from(held.is_ok());
                    assert_eq!(rig.rows().await, acknowledged, "{polls}: {closure:?} {held:?}");
                }
            }
        )*}
    };
}

a_nested_commit_is_cancelled!(postgres: Postgres, mysql: MySql, sqlite: Sqlite);
