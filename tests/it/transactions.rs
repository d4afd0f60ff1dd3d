//! `Ok` from `transaction` means committed, and nothing is ever half-committed.

use crate::prelude::*;

on_each!(all: an_error_rolls_back, a_read_only_transaction_refuses_writes_and_raises_no_alarm);
on_each!(networked: deadlocks_rerun_the_whole_closure, a_connection_lost_before_the_commit_reruns_it);
on_each!(postgres:
    a_swallowed_error_is_not_a_commit,
    serialization_failures_rerun,
    a_commit_that_never_arrived_is_settled_and_rerun,
    a_deferred_constraint_reaches_the_caller
);
on_each!([mysql, mysql_sqlx]: nothing_autocommits_after_a_swallowed_deadlock, ddl_commits_and_is_never_rerun);

const INSERT: &str = "INSERT INTO t VALUES (1, 1)";

async fn count(rig: &Rig) -> i64 {
    rig.admin.number("SELECT count(*) FROM t").await
}

async fn with_accounts(kind: Kind) -> Rig {
    let rig = Rig::new(kind).await;
    let schema = [
        "CREATE TABLE account (id INT PRIMARY KEY, n BIGINT)",
        "INSERT INTO account VALUES (0, 0), (1, 0)",
    ];
    rig.admin.run(How::Execute, schema).await.unwrap();
    rig
}

fn add(account: usize, amount: i32) -> String {
    format!("UPDATE account SET n = n + {amount} WHERE id = {account}")
}

async fn an_error_rolls_back(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, Config::for_database());
    assert_matches!(
        db.run(How::Transaction, [INSERT, "SELEC"]).await,
        Err(Error::Call(_))
    );
    assert!(
        tokio::spawn(db.run(How::Transaction, [INSERT.into(), Step::Panic]))
            .await
            .is_err()
    );
    let late = db
        .within(2_500)
        .run(How::Transaction, [INSERT.into(), Step::Pause(60_000)])
        .await;
    assert_matches!(breaker_error(late), BreakerError::Unavailable(_));
    assert!(
        db.run(How::Transaction, [INSERT, "ROLLBACK"])
            .await
            .is_err()
    );
    db.run(How::Transaction, [INSERT]).await.unwrap();
    assert_eq!((count(&rig).await, db.breaker.metrics().failures), (1, 0));
}

async fn a_read_only_transaction_refuses_writes_and_raises_no_alarm(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        1,
        unhurried(Config {
            slow_call_threshold: ms(60_000),
            probing: false,
            ..Config::for_database()
        }),
    );
    assert_matches!(
        db.run(How::ReadOnlyTransaction, [INSERT]).await,
        Err(Error::Call(_))
    );
    let own = match kind.0 {
        Engine::Sqlite => "SELEC",
        _ => "START TRANSACTION READ ONLY",
    };
    assert_matches!(
        db.run(How::Execute, [own, INSERT]).await,
        Err(Error::Call(_))
    );
    db.run(How::Transaction, [INSERT]).await.unwrap();
    assert_eq!(
        (count(&rig).await, db.breaker.health().status),
        (1, HealthStatus::Pass)
    );
    if kind.0 != Engine::Sqlite {
        assert_eq!(rig.proxy().accepted().len(), 1, "the pool was not flushed");
    }
}

async fn deadlocks_rerun_the_whole_closure(kind: Kind) {
    let rig = with_accounts(kind).await;
    let db = rig.db();
    let worker = async |from: usize| {
        for transfer in 0..20 {
            let credit = if transfer % 2 == 0 {
                Step::Raw(add(1 - from, 1))
            } else {
                add(1 - from, 1).into()
            };
            db.run(
                How::Transaction,
                [INSERT.into(), add(from, -1).into(), Step::Pause(10), credit],
            )
            .await
            .unwrap();
        }
    };
    join_all([0, 1].map(worker)).await;
    assert!(db.runs() > 40, "no deadlock happened");
    assert_eq!(
        (
            count(&rig).await,
            rig.admin.number("SELECT sum(abs(n)) FROM account").await,
            db.opened()
        ),
        (40, 0, 0)
    );
}

async fn serialization_failures_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    let next_number = || {
        db.run(
            How::Serializable,
            [
                "INSERT INTO t SELECT count(*), 0 FROM t".into(),
                Step::Pause(10),
            ],
        )
    };
    for _ in 0..10 {
        assert!(
            join_all([next_number(), next_number()])
                .await
                .iter()
                .all(Result::is_ok)
        );
    }
    assert!(db.runs() > 20);
    assert_eq!(
        rig.admin.number("SELECT count(DISTINCT id) FROM t").await,
        20
    );
}

async fn a_connection_lost_before_the_commit_reruns_it(kind: Kind) {
    let rig = with_accounts(kind).await;
    let db = rig.db();
    let seconds = [Step::from(add(1, 1)), Step::Try(Box::new(add(1, 1).into()))];
    let expected = 2 * seconds.len();
    for second in seconds {
        rig.proxy().trap("id = 1", Trap::LoseReply);
        db.run(How::Transaction, [add(0, -1).into(), second])
            .await
            .unwrap();
    }
    assert_eq!(
        (
            db.runs(),
            rig.admin.number("SELECT sum(abs(n)) FROM account").await
        ),
        (expected, expected as i64)
    );
}

async fn a_swallowed_error_is_not_a_commit(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    for how in [How::Transaction, How::Serializable] {
        for mistake in [Step::from("SELECT 1 / 0"), Step::Raw("SELECT 1 / 0".into())] {
            let reply = db
                .run(how, [INSERT.into(), Step::Try(Box::new(mistake))])
                .await;
            assert_matches!(breaker_error(reply), BreakerError::RolledBack(_));
        }
        assert!(
            db.run(how, [INSERT.into(), Step::Raw("ROLLBACK".into())])
                .await
                .is_err()
        );
    }
    assert_eq!(count(&rig).await, 0);
    let recovered = [
        INSERT.into(),
        "SAVEPOINT s".into(),
        Step::Try(Box::new("SELECT 1 / 0".into())),
        "ROLLBACK TO s".into(),
    ];
    db.run(How::Transaction, recovered).await.unwrap();
    assert_eq!(count(&rig).await, 1);
}

async fn a_commit_that_never_arrived_is_settled_and_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    for how in [How::Transaction, How::Serializable] {
        for trap in [Trap::LoseRequest, Trap::LoseReply] {
            rig.proxy().trap("COMMIT\0", trap);
            db.run(how, [INSERT]).await.unwrap();
        }
    }
    assert_eq!((count(&rig).await, db.runs()), (4, 6));
    // This pool has no control connection yet, and can get none.
    let db = rig.db();
    db.execute("SELECT 1").await.unwrap();
    rig.proxy().trap("COMMIT\0", Trap::LoseReply);
    rig.proxy().refuse();
    assert!(
        db.run(How::Transaction, [INSERT])
            .await
            .unwrap_err()
            .is_outcome_unknown()
    );
}

async fn a_deferred_constraint_reaches_the_caller(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin
        .execute("ALTER TABLE t ADD UNIQUE (id) DEFERRABLE INITIALLY DEFERRED")
        .await
        .unwrap();
    let db = rig.db_with(1, Config::for_database());
    let Err(Error::Call(error)) = db.run(How::Transaction, [INSERT, INSERT]).await else {
        panic!()
    };
    assert!(format!("{error:#}").contains("duplicate key"));
    db.run(How::Transaction, [INSERT]).await.unwrap();
    assert_eq!((count(&rig).await, db.runs()), (1, 2));
}

async fn nothing_autocommits_after_a_swallowed_deadlock(kind: Kind) {
    for wrap in [Step::Sql, Step::Raw] {
        let rig = with_accounts(kind).await;
        let db = rig.db();
        let attempt = |sql: String| Step::Try(Box::new(wrap(sql)));
        let transfer = |from: usize| {
            let wait = Step::First(Box::new(Step::Pause(700)));
            db.run(
                How::Transaction,
                [
                    wrap(add(from, -1)),
                    wait,
                    attempt(add(1 - from, 1)),
                    attempt(INSERT.into()),
                ],
            )
        };
        let replies = join_all([0, 1].map(transfer)).await;
        let committed = replies.iter().flatten().count() as i64;
        assert!(
            committed == 1 || db.runs() >= 3,
            "no deadlock happened: {replies:?} after {} runs",
            db.runs()
        );
        assert_eq!(
            (
                count(&rig).await,
                rig.admin.number("SELECT sum(n) FROM account").await
            ),
            (committed, 0)
        );
    }
}

async fn ddl_commits_and_is_never_rerun(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.run(How::Transaction, [INSERT, "CREATE TABLE a (n INT)", INSERT])
        .await
        .unwrap();
    rig.proxy().trap("wanted", Trap::LoseReply);
    let reply = db
        .run(
            How::Transaction,
            [INSERT, "CREATE TABLE b (n INT)", "SELECT 1 AS wanted"],
        )
        .await;
    assert!(reply.unwrap_err().is_outcome_unknown());
    assert_eq!((count(&rig).await, db.runs()), (3, 2));
}

on_each!([mysql]: a_rollback_inside_a_procedure_is_not_a_commit, a_wrong_number_of_parameters_is_reported_at_once);

async fn a_rollback_inside_a_procedure_is_not_a_commit(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin
        .execute("CREATE PROCEDURE undo_it() ROLLBACK")
        .await
        .unwrap();
    assert!(
        rig.db()
            .run(How::Transaction, [INSERT, "CALL undo_it()"])
            .await
            .is_err()
    );
    assert_eq!(count(&rig).await, 0);
}

async fn a_wrong_number_of_parameters_is_reported_at_once(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    assert_matches!(
        db.run(
            How::Transaction,
            [INSERT.into(), Step::One("SELECT ?".into())]
        )
        .await,
        Err(Error::Call(_))
    );
    assert_eq!((count(&rig).await, db.breaker.metrics().failures), (0, 0));
}

on_each!(networked: a_failed_link_to_another_server_is_not_a_lost_connection);

async fn a_failed_link_to_another_server_is_not_a_lost_connection(kind: Kind) {
    let rig = Rig::new(kind).await;
    let fail = Step::Try(Box::new(Step::from(match kind.0 {
        Engine::Postgres => "DO $$ BEGIN RAISE connection_failure; END $$",
        _ => "SIGNAL SQLSTATE '08S01' SET MYSQL_ERRNO = 1158",
    })));
    for db in [rig.bare(), rig.db()] {
        db.run(How::Execute, [fail.clone(), INSERT.into()])
            .await
            .unwrap();
    }
    assert_eq!(count(&rig).await, 2);
}

#[tokio::test]
async fn a_swallowed_error_fails_the_commit_on_a_held_connection_too() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<sqlx::Postgres>::connect(rig.url()).await;
    let mut connection = db.unwrap().acquire().await.unwrap();
    for (sql, commits) in [("SELECT 1 / 0", false), ("SELECT 1", true)] {
        let mut transaction = connection.begin().await.unwrap();
        for sql in [INSERT, sql] {
            let _ = sqlx::raw_sql(sql).execute(&mut *transaction).await;
        }
        assert_eq!(transaction.commit().await.is_ok(), commits);
        assert_eq!(count(&rig).await, i64::from(commits));
    }
}
