//! SeaORM on a guarded pool, with SeaORM's own connection as the control.

use futures_util::TryStreamExt;
use sea_orm::{
    AccessMode, ActiveModelTrait, ConnectionTrait, Database, DatabaseConnection, DbErr,
    EntityTrait, IsolationLevel, QueryOrder, Schema, Set, SqlErr, SqliteTransactionMode, Statement,
    StreamTrait, TransactionOptions, TransactionSession, TransactionTrait,
};

use crate::prelude::*;

mod item {
    use sea_orm::entity::prelude::*;

    #[derive(Clone, Debug, PartialEq, DeriveEntityModel)]
    #[sea_orm(table_name = "item")]
    pub struct Model {
        #[sea_orm(primary_key)]
        pub id: i32,
        #[sea_orm(unique)]
        pub name: String,
        pub weight: Option<f64>,
    }

    #[derive(Clone, Copy, Debug, EnumIter, DeriveRelation)]
    pub enum Relation {}

    impl ActiveModelBehavior for ActiveModel {}
}

trait Orm: ConnectionTrait + StreamTrait + TransactionTrait<Transaction: StreamTrait> {}

impl<C: ConnectionTrait + StreamTrait + TransactionTrait<Transaction: StreamTrait>> Orm for C {}

/// Runs `$body` with `$db` as a guarded connection of the rig's kind.
macro_rules! guarded {
    ($rig:expr, $config:expr, |$db:ident| $body:expr) => {
        match $rig.kind {
            Kind(Engine::Postgres, Pool::Sqlx) => {
                let pool = sqlx::PgPool::connect_lazy(&$rig.url()).unwrap();
                let breaker = DatabaseCircuitBreaker::new("orm", $config).unwrap();
                let $db = SeaOrmConnection::new(breaker.wrap(pool));
                $body
            }
            Kind(Engine::Postgres, _) => guarded!(@on sqlx::Postgres, $rig, $config, $db, $body),
            Kind(Engine::MySql, _) => guarded!(@on sqlx::MySql, $rig, $config, $db, $body),
            Kind(Engine::Sqlite, _) => guarded!(@on sqlx::Sqlite, $rig, $config, $db, $body),
        }
    };
    (@on $DB:ty, $rig:expr, $config:expr, $db:ident, $body:expr) => {{
        let pool = GuardedPool::<$DB>::builder($rig.url()).config($config);
        let $db = SeaOrmConnection::new(pool.build().unwrap());
        $body
    }};
}

fn calm() -> Config {
    unhurried(Config::for_database())
}

async fn control(rig: &Rig) -> DatabaseConnection {
    Database::connect(rig.url()).await.unwrap()
}

fn named(name: &str) -> item::ActiveModel {
    item::ActiveModel {
        name: Set(name.to_owned()),
        weight: Set(Some(1.5)),
        ..Default::default()
    }
}

fn raw(db: &impl ConnectionTrait, sql: &str) -> Statement {
    Statement::from_string(db.get_database_backend(), sql)
}

async fn insert(db: &impl ConnectionTrait, id: i64) -> Result<(), DbErr> {
    let sql = format!("INSERT INTO t VALUES ({id}, {id})");
    db.execute_raw(raw(db, &sql)).await.map(drop)
}

async fn sum(rig: &Rig) -> i64 {
    rig.admin.number("SELECT coalesce(sum(n), 0) FROM t").await
}

/// What an application would see of each step.
async fn transcript(db: &impl Orm) -> Vec<String> {
    let mut seen = Vec::new();
    macro_rules! note {
        ($result:expr) => {
            seen.push(match $result {
                Ok(value) => format!("{value:?}"),
                Err(error) => format!("{error}"),
            })
        };
    }
    let all = || item::Entity::find().order_by_asc(item::Column::Id);
    let backend = ConnectionTrait::get_database_backend(db);
    db.execute_unprepared("DROP TABLE IF EXISTS item")
        .await
        .unwrap();
    let table = Schema::new(backend).create_table_from_entity(item::Entity);
    db.execute(&table).await.unwrap();

    note!(named("a").insert(db).await);
    let inserted = item::Entity::insert(named("b")).exec(db).await.unwrap();
    assert_eq!(inserted.last_insert_id, 2);
    let duplicate = named("a").insert(db).await;
    let violation = duplicate.as_ref().unwrap_err().sql_err();
    assert_matches!(violation, Some(SqlErr::UniqueConstraintViolation(_)));
    note!(duplicate);
    note!(item::Entity::find_by_id(99).one(db).await);
    note!(
        db.query_all_raw(raw(db, "SELECT nothing FROM item"))
            .await
            .map(drop)
    );
    note!(
        db.execute_unprepared("UPDATE item SET weight = NULL")
            .await
            .map(|r| r.rows_affected())
    );
    note!(
        all()
            .stream(db)
            .await
            .unwrap()
            .try_collect::<Vec<_>>()
            .await
    );

    let outer = db.begin().await.unwrap();
    note!(named("outer").insert(&outer).await);
    let failed = outer.transaction::<_, (), DbErr>(|nested| {
        Box::pin(async move {
            named("undone").insert(nested).await?;
            named("a").insert(nested).await.map(drop)
        })
    });
    note!(failed.await);
    let kept = outer.begin().await.unwrap();
    note!(named("kept").insert(&kept).await);
    let dropped = kept.begin().await.unwrap();
    note!(named("dropped").insert(&dropped).await);
    drop(dropped);
    note!(kept.commit().await);
    note!(
        all()
            .stream(&outer)
            .await
            .unwrap()
            .try_collect::<Vec<_>>()
            .await
    );
    note!(outer.commit().await);

    let undone = db.begin().await.unwrap();
    note!(item::Entity::delete_many().exec(&undone).await);
    note!(undone.rollback().await);

    for level in [
        IsolationLevel::ReadUncommitted,
        IsolationLevel::Serializable,
    ] {
        let options = TransactionOptions {
            isolation_level: Some(level),
            access_mode: Some(AccessMode::ReadOnly),
            sqlite_transaction_mode: Some(SqliteTransactionMode::Immediate),
        };
        let reading = db.begin_with_options(options).await.unwrap();
        if backend == sea_orm::DbBackend::Postgres {
            let row = reading
                .query_one_raw(raw(db, "SHOW transaction_isolation"))
                .await;
            note!(row.unwrap().unwrap().try_get_by_index::<String>(0));
        }
        note!(named("refused").insert(&reading).await);
        note!(reading.rollback().await);
    }
    let names: Vec<_> = all()
        .all(db)
        .await
        .unwrap()
        .into_iter()
        .map(|item| item.name)
        .collect();
    assert_eq!(names, ["a", "b", "outer", "kept"]);
    seen
}

async fn results_and_errors_are_those_of_sea_orm(kind: Kind) {
    let (rig, other) = (Rig::new(kind).await, Rig::new(kind).await);
    let expected = transcript(&control(&other).await).await;
    assert_eq!(guarded!(rig, calm(), |db| transcript(&db).await), expected);
}

async fn levels_that_end_out_of_order_commit_nothing(kind: Kind) {
    let rig = Rig::new(kind).await;
    guarded!(rig, calm(), |db| {
        let outer = db.begin().await.unwrap();
        insert(&outer, 1).await.unwrap();
        let nested = outer.begin().await.unwrap();
        insert(&nested, 10).await.unwrap();
        outer.commit().await.unwrap_err();
        insert(&nested, 100).await.unwrap_err();
        // The handle that lives on holds no lock and no connection.
        eventually("the connection is free", async || {
            db.pool().status().idle == db.pool().status().size
        })
        .await;
        nested.commit().await.unwrap_err();
    });
    assert_eq!(sum(&rig).await, 0);
}

async fn levels_side_by_side_commit_all_or_nothing(kind: Kind) {
    async fn overlap(db: &impl Orm, second_commits: bool) -> Result<(), DbErr> {
        let outer = db.begin().await?;
        let (first, second) = (outer.begin().await?, outer.begin().await?);
        insert(&first, 1).await?;
        insert(&second, 10).await?;
        first.commit().await?;
        match second_commits {
            true => second.commit().await?,
            false => second.rollback().await?,
        }
        outer.commit().await
    }
    let rig = Rig::new(kind).await;
    overlap(&control(&rig).await, true).await.unwrap();
    guarded!(rig, calm(), |db| {
        overlap(&db, true).await.unwrap();
        overlap(&db, false).await.unwrap_err();
    });
    assert_eq!(sum(&rig).await, 22);
}

on_each!([postgres, postgres_sqlx, mysql, sqlite]:
    levels_side_by_side_commit_all_or_nothing, results_and_errors_are_those_of_sea_orm, levels_that_end_out_of_order_commit_nothing);

#[tokio::test]
async fn a_swallowed_error_fails_the_commit_that_sea_orm_calls_a_success() {
    async fn swallow(db: &impl Orm) -> Result<(), DbErr> {
        let transaction = db.begin().await?;
        transaction.begin().await?.commit().await?;
        insert(&transaction, 1).await?;
        transaction
            .execute_unprepared("SELECT 1 / 0")
            .await
            .unwrap_err();
        transaction.commit().await
    }
    let rig = Rig::new(kinds::postgres).await;
    swallow(&control(&rig).await).await.unwrap();
    let error = guarded!(rig, calm(), |db| swallow(&db).await).unwrap_err();
    let found = BreakerError::find(&error);
    assert_matches!(found, Some(BreakerError::RolledBack(_)), "{error}");
    assert_eq!(sum(&rig).await, 0);
}

#[tokio::test]
async fn a_read_only_handle_stays_read_only_whatever_a_transaction_asks_for() {
    let rig = Rig::new(kinds::postgres).await;
    let pool = GuardedPool::<sqlx::Postgres>::builder(rig.url())
        .build()
        .unwrap();
    let db = SeaOrmConnection::new(pool.read_only());
    let writing = db.begin_with_config(None, Some(AccessMode::ReadWrite));
    let error = insert(&writing.await.unwrap(), 1).await.unwrap_err();
    assert!(error.to_string().contains("read-only"), "{error}");
}

async fn an_outage_is_rejected_while_sea_orm_waits(kind: Kind) {
    let rig = Rig::alone(kind).await;
    let bare = control(&rig).await;
    guarded!(rig, brisk(), |db| {
        insert(&db, 1).await.unwrap();
        rig.server().crash();
        rig.proxy().go_down();
        eventually("calls are rejected", async || {
            let error = insert(&db, 10).await.unwrap_err();
            let found = BreakerError::find(&error).unwrap();
            found.rejection().is_some()
                && matches!(error, DbErr::Conn(_) | DbErr::ConnectionAcquire(_))
        })
        .await;
        let rejected = db.transaction::<_, (), DbErr>(|_| unreachable!()).await;
        let error = anyhow::Error::from(rejected.unwrap_err());
        assert!(
            BreakerError::find(error.as_ref())
                .unwrap()
                .rejection()
                .is_some()
        );
        assert!(
            tokio::time::timeout(ms(1_500), insert(&bare, 10))
                .await
                .is_err()
        );

        rig.server().start();
        rig.proxy().heal();
        eventually("it serves again", async || {
            db.execute_unprepared("SELECT 1").await.is_ok()
        })
        .await;
        insert(&db, 100).await.unwrap();
    });
    assert_eq!(sum(&rig).await, 101);
}

async fn transfer(
    db: &impl Orm,
    pause_sql: String,
) -> Result<(), sea_orm::TransactionError<DbErr>> {
    db.transaction(|transaction| {
        Box::pin(async move {
            insert(transaction, 1).await?;
            transaction.execute_unprepared(&pause_sql).await?;
            insert(transaction, 10).await
        })
    })
    .await
}

async fn a_lost_commit_reply_is_unknown_and_applied_once(kind: Kind) {
    let rig = Rig::new(kind).await;
    let bare = control(&rig).await;
    rig.proxy().trap("COMMIT", Trap::LoseReply);
    transfer(&bare, rig.sleep(0.0)).await.unwrap_err();
    assert_eq!(sum(&rig).await, 11);
    guarded!(rig, calm(), |db| {
        insert(&db, 0).await.unwrap();
        rig.proxy().trap("COMMIT", Trap::LoseReply);
        let error = transfer(&db, rig.sleep(0.0)).await.unwrap_err();
        assert!(BreakerError::find(&error).unwrap().is_outcome_unknown());
        assert_matches!(
            error,
            sea_orm::TransactionError::Connection(DbErr::Query(_))
        );
    });
    assert_eq!(sum(&rig).await, 22);
}

async fn a_dropped_write_is_applied_whole_or_not_at_all(kind: Kind) {
    let rig = Rig::new(kind).await;
    guarded!(rig, calm(), |db| {
        let is_running = async || rig.running("dropped").await == 1;
        let slow = rig.sleep(1.0).replacen("SELECT", "SELECT /* dropped */", 1);
        let is_idle = async || db.pool().status().idle == db.pool().status().size;
        tokio::select! {
            ended = transfer(&db, slow.clone()) => panic!("{ended:?}"),
            _ = eventually("it runs", is_running) => {}
        }
        eventually("it has ended", is_idle).await;
        assert_eq!(sum(&rig).await, 0);

        let write = raw(&db, &format!("INSERT INTO t VALUES (1, ({slow}))"));
        tokio::select! {
            ended = db.execute_raw(write) => panic!("{ended:?}"),
            _ = eventually("it runs", is_running) => {}
        }
        eventually("it has ended", is_idle).await;
        transfer(&db, rig.sleep(0.0)).await.unwrap();
    });
    assert_eq!(sum(&rig).await, 12);
}

async fn it_spends_fewer_round_trips_than_sea_orm(kind: Kind) {
    /// The least of several tries, for a query and for a transaction.
    async fn count(rig: &Rig, db: &impl Orm) -> [usize; 2] {
        let mut least = [usize::MAX; 2];
        for index in [0, 1].repeat(5) {
            let before = rig.proxy().round_trips();
            if index == 0 {
                insert(db, 1).await.unwrap();
            } else {
                let transaction = db.begin().await.unwrap();
                insert(&transaction, 1).await.unwrap();
                transaction.commit().await.unwrap();
            }
            // A pool's ping on release comes after the call.
            pause(100).await;
            least[index] = least[index].min(rig.proxy().round_trips() - before);
        }
        least
    }
    let rig = Rig::new(kind).await;
    assert_eq!(count(&rig, &control(&rig).await).await, [3, 5]);
    assert_eq!(guarded!(rig, calm(), |db| count(&rig, &db).await), [1, 3]);
}

on_each!([postgres, mysql]:
    an_outage_is_rejected_while_sea_orm_waits, a_lost_commit_reply_is_unknown_and_applied_once,
    a_dropped_write_is_applied_whole_or_not_at_all, it_spends_fewer_round_trips_than_sea_orm);
