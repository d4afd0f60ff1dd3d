//! What counts as a failure.

use sqlx::{Executor, Postgres};

use crate::prelude::*;

on_each!(all: query_errors_reach_the_caller_and_never_trip);
on_each!(networked: scattered_resets_never_trip, one_event_is_one_failure, slow_queries_among_quick_ones_never_trip);
on_each!(postgres: a_migration_costs_few_errors_and_no_trip);

async fn query_errors_reach_the_caller_and_never_trip(kind: Kind) {
    let rig = Rig::new(kind).await;
    let schema = [
        "CREATE TABLE parent (id BIGINT PRIMARY KEY)",
        "CREATE TABLE child (id BIGINT, FOREIGN KEY (id) REFERENCES parent (id))",
        "INSERT INTO parent VALUES (1)",
    ];
    rig.admin.run(How::Execute, schema).await.unwrap();
    let db = rig.db();
    let mistakes = [
        Step::from("INSERT INTO parent VALUES (1)"),
        Step::Raw("INSERT INTO parent VALUES (1)".into()),
        Step::from("INSERT INTO child VALUES (2)"),
        Step::from("SELEC"),
        Step::One("SELECT id FROM t".into()),
        Step::One("SELECT 'text'".into()),
    ];
    for mistake in &mistakes {
        for _ in 0..100 {
            let Err(Error::Call(error)) = db.run(How::Idempotent, [mistake.clone()]).await else {
                panic!("{mistake:?}")
            };
            assert!(
                error.is::<sqlx::Error>() || error.is::<deadpool_postgres::tokio_postgres::Error>()
            );
        }
    }
    let metrics = db.breaker.metrics();
    assert_eq!(
        (db.runs(), metrics.successes, metrics.failures),
        (600, 600, 0)
    );
}

async fn scattered_resets_never_trip(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    for call in 0..300 {
        if call % 50 == 49 {
            rig.proxy().trap("doomed", Trap::LoseRequest);
            assert!(
                db.execute("SELECT 1 AS doomed")
                    .await
                    .unwrap_err()
                    .is_outcome_unknown()
            );
        } else {
            assert_matches!(
                db.execute(Step::One("SELECT id FROM t".into())).await,
                Err(Error::Call(_))
            );
        }
    }
    assert_eq!((db.opened(), db.breaker.metrics().failures), (0, 6));
}

async fn one_event_is_one_failure(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.fill().await;
    let sleep = rig.sleep(5.0);
    let steps = [Step::from(&sleep), Step::Raw(sleep)];
    let calls: Vec<_> = (0..6)
        .map(|call| tokio::spawn(db.execute(steps[call % 2].clone())))
        .collect();
    eventually("the queries run", async || rig.running("(5)").await == 6).await;
    rig.proxy().reset();
    for call in calls {
        assert_eq!(cause_kind(call.await.unwrap()), CauseKind::ConnectionLost);
    }
    assert!(
        join_all((0..10).map(|_| db.execute("SELECT 1")))
            .await
            .iter()
            .all(Result::is_ok)
    );
    assert_eq!((db.opened(), db.breaker.metrics().failures), (0, 1));
}

async fn slow_queries_among_quick_ones_never_trip(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.fill().await;
    let slow = join_all((0..5).map(|_| db.within(4_000).execute(rig.sleep(8.0))));
    let (slow, quick) = tokio::join!(slow, traffic(210, 20, |_| db.execute("SELECT 1")));
    assert!(
        slow.into_iter()
            .all(|reply| breaker_error(reply).is_timeout())
    );
    assert!(quick.iter().all(Result::is_ok));
    assert_eq!(db.opened(), 0);
}

async fn a_migration_costs_few_errors_and_no_trip(kind: Kind) {
    let rig = Rig::new(kind).await;
    rig.admin
        .execute("INSERT INTO t VALUES (1, 1)")
        .await
        .unwrap();
    let db = rig.db();
    for (how, column) in [(How::Execute, "a"), (How::Transaction, "b")] {
        let round = async || {
            let call = |_| db.run(how, [Step::One("SELECT * FROM t".into()), Step::Pause(100)]);
            join_all((0..10).map(call))
                .await
                .iter()
                .filter(|reply| reply.is_err())
                .count()
        };
        assert_eq!(round().await, 0);
        rig.admin
            .execute(format!("ALTER TABLE t ADD {column} int"))
            .await
            .unwrap();
        assert!(round().await + round().await + round().await <= 10);
        assert_eq!(round().await, 0);
    }
    assert_eq!(db.opened(), 0);
}

#[derive(Debug, thiserror::Error)]
enum AppError {
    #[error(transparent)]
    Database(#[from] sqlx::Error),
}

/// Keeps nothing of the driver's error.
#[derive(Debug)]
struct Opaque;

impl CallError for Opaque {}

#[tokio::test]
async fn any_error_type_is_classified() {
    async fn query(connection: &mut sqlx::PgConnection, sql: &'static str) -> sqlx::Result<()> {
        connection.execute(sql).await.map(drop)
    }
    let rig = Rig::new(kinds::postgres).await;
    let pool = sqlx::PgPool::connect_lazy(&rig.url()).unwrap();
    let breaker = DatabaseCircuitBreaker::new("orders", Config::for_database()).unwrap();
    for sql in [
        "SELECT 1 / 0",
        "SELECT pg_terminate_backend(pg_backend_pid())",
    ] {
        let own = breaker
            .execute(&pool, async |c| query(c, sql).await.map_err(AppError::from))
            .await;
        breaker
            .execute(&pool, async |c| query(c, "SELECT 1").await)
            .await
            .unwrap();
        let opaque = breaker
            .execute(&pool, async |c| query(c, sql).await.map_err(|_| Opaque))
            .await;
        let is_lost = sql.contains("terminate");
        assert_eq!(
            (
                own.unwrap_err().is_outcome_unknown(),
                opaque.unwrap_err().is_outcome_unknown()
            ),
            (is_lost, is_lost)
        );
    }
    assert_eq!(breaker.metrics().failures, 2);
}

#[tokio::test]
async fn a_custom_classifier_overrides_the_codes() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<Postgres>::builder(rig.url())
        .config(Config {
            probing: false,
            ..brisk()
        })
        .build()
        .unwrap();
    db.breaker().classify_with(|error| {
        let code = error
            .downcast_ref::<sqlx::Error>()?
            .as_database_error()?
            .code()?;
        (code == "22012").then_some(Outcome::Failure)
    });
    for _ in 0..3 {
        assert!(
            db.execute(async |c| c.execute("SELECT 1 / 0").await)
                .await
                .unwrap_err()
                .call_error()
                .is_some()
        );
    }
    assert_eq!(db.state(), Open);
    let cause = db.breaker().health().last_cause.unwrap().to_string();
    assert!(!cause.contains("division by zero"), "{cause}");
}

#[tokio::test]
async fn a_call_that_keeps_killing_its_session_is_sent_twice_at_most() {
    let rig = Rig::new(kinds::postgres).await;
    let db = rig.db();
    assert!(
        db.run(
            How::Transaction,
            ["SELECT pg_terminate_backend(pg_backend_pid())"]
        )
        .await
        .is_err()
    );
    assert_eq!((db.runs(), db.opened()), (2, 0));
}

#[tokio::test]
async fn what_deadpool_postgres_cannot_encode_is_the_caller_s_error() {
    let rig = Rig::new(kinds::postgres_deadpool).await;
    let db = rig.db();
    for _ in 0..5 {
        assert_matches!(
            db.run(How::Transaction, ["SELECT '\0'"]).await,
            Err(Error::Call(_))
        );
    }
    assert_eq!((db.runs(), db.breaker.metrics().failures), (5, 0));
}
