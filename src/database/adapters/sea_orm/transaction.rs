//! SeaORM's transactions, on a guarded pool's own.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard},
};

use async_stream::try_stream;
use async_trait::async_trait;
use futures_util::{future::BoxFuture, stream::BoxStream};
use sea_orm::{
    ConnectionTrait, DbBackend, DbErr, ExecResult, QueryResult, RuntimeErr, Statement, StreamTrait,
    TransactionOptions, TransactionSession,
};
use sqlx::{AssertSqlSafe, Executor};
use tokio::sync::{self, MappedMutexGuard};

use super::{
    engine::{SeaOrmEngine, set_statement},
    error::of_statement,
    savepoints::{Level, Savepoints},
};
use crate::{
    breaker::lock,
    database::{
        Conn, Transaction,
        backend::{self, Connection},
    },
};

/// An open transaction of a [`SeaOrmConnection`](super::SeaOrmConnection), or one that is nested in
/// it. It takes the place of `sea_orm::DatabaseTransaction`, and is rolled back if dropped.
///
/// ```
/// # #[cfg(feature = "sqlite")]
/// # #[tokio::main]
/// # async fn main() -> anyhow::Result<()> {
/// use db_circuit_breaker::{GuardedPool, SeaOrmConnection};
/// use sea_orm::{ConnectionTrait, TransactionTrait};
///
/// let pool = GuardedPool::<sqlx::Sqlite>::builder("sqlite::memory:").build()?;
/// let db = SeaOrmConnection::new(pool);
/// db.execute_unprepared("CREATE TABLE item (id INTEGER)").await?;
///
/// let outer = db.begin().await?;
/// outer.execute_unprepared("INSERT INTO item VALUES (1)").await?;
/// let nested = outer.begin().await?;
/// nested.execute_unprepared("INSERT INTO item VALUES (2)").await?;
/// nested.rollback().await?;
/// outer.commit().await?;
///
/// assert_eq!(db.execute_unprepared("DELETE FROM item").await?.rows_affected(), 1);
/// # Ok(()) }
/// # #[cfg(not(feature = "sqlite"))]
/// # fn main() {}
/// ```
pub struct SeaOrmTransaction<DB: SeaOrmEngine> {
    shared: Arc<Shared<DB>>,
    level: Level,
}

struct Shared<DB: SeaOrmEngine> {
    /// It is `None` once the outermost level has ended.
    transaction: sync::Mutex<Option<Transaction<DB>>>,
    savepoints: Mutex<Savepoints>,
}

fn misuse(text: &str) -> DbErr {
    DbErr::Query(RuntimeErr::Internal(text.to_owned()))
}

fn has_ended() -> DbErr {
    misuse("the transaction around this one has ended")
}

/// Sets, releases or rolls back to a savepoint.
async fn control<DB: SeaOrmEngine>(connection: &mut Conn<DB>, sql: String) -> Result<(), DbErr> {
    let result = match DB::BACKEND {
        // It cannot end the transaction. On the other engines it could remove the pool's own savepoint.
        DbBackend::Postgres => {
            let statement = backend::Statement::inert();
            let sent = connection.watch(statement, |c| Box::pin(async move { c.ask(&sql).await }));
            sent.await.map(drop)
        }
        _ => connection.execute(AssertSqlSafe(sql)).await.map(drop),
    };
    result.map_err(of_statement(DbErr::Query))
}

impl<DB: SeaOrmEngine> SeaOrmTransaction<DB> {
    pub(super) fn new(transaction: Transaction<DB>) -> Self {
        let shared = Shared {
            transaction: Some(transaction).into(),
            savepoints: Savepoints::new().into(),
        };
        Self {
            shared: shared.into(),
            level: Level::OUTERMOST,
        }
    }

    /// Commits. For the outermost transaction, `Ok` means committed.
    ///
    /// # Errors
    /// As [`Transaction::commit`]. It also fails, and rolls back, if a transaction that is nested in
    /// it is still open.
    pub async fn commit(self) -> Result<(), DbErr> {
        let mut connection = self.connection().await?;
        if self.savepoints().has_open_child(self.level) {
            return Err(misuse(
                "a nested transaction is still open, so this one is rolled back",
            ));
        }
        if self.level != Level::OUTERMOST {
            let oldest = self.savepoints().to_release(self.level);
            if let Some(oldest) = oldest {
                control(&mut connection, format!("RELEASE {}", oldest.savepoint())).await?;
            }
            self.savepoints().note_committed(self.level);
            return Ok(());
        }
        drop(connection);
        self.take()
            .await?
            .commit()
            .await
            .map_err(of_statement(DbErr::Query))
    }

    /// Rolls back, along with any transaction that is nested in it.
    pub async fn rollback(self) -> Result<(), DbErr> {
        self.savepoints().give_up(self.level);
        if self.level == Level::OUTERMOST {
            return self
                .take()
                .await?
                .rollback()
                .await
                .map_err(of_statement(DbErr::Query));
        }
        self.caught_up().await.map(drop)
    }

    fn savepoints(&self) -> MutexGuard<'_, Savepoints> {
        lock(&self.shared.savepoints)
    }

    async fn take(&self) -> Result<Transaction<DB>, DbErr> {
        self.shared
            .transaction
            .lock()
            .await
            .take()
            .ok_or_else(has_ended)
    }

    /// The connection, with the levels that were given up rolled back. While that fails, nothing else
    /// runs and nothing commits.
    async fn caught_up(&self) -> Result<MappedMutexGuard<'_, Conn<DB>>, DbErr> {
        let mut slot = self.shared.transaction.lock().await;
        while let Some(transaction) = slot.as_mut() {
            let Some(level) = self.savepoints().to_undo() else {
                break;
            };
            if level == Level::OUTERMOST {
                *slot = None;
            } else {
                control(transaction, format!("ROLLBACK TO {}", level.savepoint())).await?;
                self.savepoints().note_undone(level);
            }
        }
        sync::MutexGuard::try_map(slot, |slot| slot.as_deref_mut()).map_err(|_| has_ended())
    }

    /// The connection, for a statement at this level.
    async fn connection(&self) -> Result<MappedMutexGuard<'_, Conn<DB>>, DbErr> {
        let connection = self.caught_up().await?;
        let is_open = self.savepoints().use_level(self.level);
        is_open.then_some(connection).ok_or_else(has_ended)
    }

    pub(super) fn open(&self, options: TransactionOptions) -> BoxFuture<'_, Result<Self, DbErr>> {
        Box::pin(async move {
            let mut connection = self.connection().await?;
            let level = self.savepoints().new_level();
            control(&mut connection, level.savepoint()).await?;
            self.savepoints().enter(level, self.level);
            let nested = Self {
                shared: self.shared.clone(),
                level,
            };
            // The server decides which of these a nested transaction may change.
            if let Some(sql) = set_statement::<DB>(options) {
                let set = connection.execute(AssertSqlSafe(sql));
                set.await.map_err(of_statement(DbErr::Exec))?;
            }
            Ok(nested)
        })
    }
}

impl<DB: SeaOrmEngine> Drop for SeaOrmTransaction<DB> {
    fn drop(&mut self) {
        self.savepoints().give_up(self.level);
        // A nested handle that lives on must not keep the locks. If it is busy, it lets go afterwards.
        if self.level == Level::OUTERMOST
            && let Ok(mut slot) = self.shared.transaction.try_lock()
        {
            *slot = None;
        }
    }
}

#[async_trait]
impl<DB: SeaOrmEngine> ConnectionTrait for SeaOrmTransaction<DB> {
    fn get_database_backend(&self) -> DbBackend {
        DB::BACKEND
    }

    async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
        let result = self.connection().await?.execute(DB::query(statement)).await;
        result.map(DB::result).map_err(of_statement(DbErr::Exec))
    }

    async fn execute_unprepared(&self, sql: &str) -> Result<ExecResult, DbErr> {
        let result = self
            .connection()
            .await?
            .execute(AssertSqlSafe(sql.to_owned()))
            .await;
        result.map(DB::result).map_err(of_statement(DbErr::Exec))
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        let row = self
            .connection()
            .await?
            .fetch_optional(DB::query(statement))
            .await;
        Ok(row.map_err(of_statement(DbErr::Query))?.map(DB::row))
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        let rows = self
            .connection()
            .await?
            .fetch_all(DB::query(statement))
            .await;
        Ok(rows
            .map_err(of_statement(DbErr::Query))?
            .into_iter()
            .map(DB::row)
            .collect())
    }
}

/// Other statements of the transaction wait until the stream has ended or is dropped.
impl<DB: SeaOrmEngine> StreamTrait for SeaOrmTransaction<DB> {
    type Stream<'a> = BoxStream<'a, Result<QueryResult, DbErr>>;

    fn get_database_backend(&self) -> DbBackend {
        DB::BACKEND
    }

    fn stream_raw<'a>(
        &'a self,
        statement: Statement,
    ) -> BoxFuture<'a, Result<Self::Stream<'a>, DbErr>> {
        Box::pin(async move {
            let mut connection = self.connection().await?;
            let rows: Self::Stream<'a> = Box::pin(try_stream! {
                for await row in connection.fetch(DB::query(statement)) {
                    yield DB::row(row.map_err(of_statement(DbErr::Query))?);
                }
            });
            Ok(rows)
        })
    }
}

#[async_trait]
impl<DB: SeaOrmEngine> TransactionSession for SeaOrmTransaction<DB> {
    async fn commit(self) -> Result<(), DbErr> {
        self.commit().await
    }

    async fn rollback(self) -> Result<(), DbErr> {
        self.rollback().await
    }
}

impl<DB: SeaOrmEngine> fmt::Debug for SeaOrmTransaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SeaOrmTransaction").finish_non_exhaustive()
    }
}
