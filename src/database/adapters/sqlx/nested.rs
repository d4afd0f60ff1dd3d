//! A transaction on a connection that its caller already holds.

use std::ops::{Deref, DerefMut};

use sqlx_core::transaction::TransactionManager;

use super::{
    connection::Sqlx,
    driver::Engine,
    held::{Transaction, in_time},
};
use crate::database::{
    engine::AfterError,
    rules::session::{Tx, Wire},
    watch::{doomed, interrupted},
};

/// A savepoint inside a [`Transaction`], or a transaction on a [`PoolConnection`](crate::PoolConnection).
/// It is rolled back if dropped.
///
/// It dereferences to a `Transaction`, so it can be passed to a function that takes
/// `&mut Transaction<DB>`. Its statements have the deadline, and so do its start and its end.
///
/// ```
/// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
/// use db_circuit_breaker::Transaction;
///
/// async fn add(transaction: &mut Transaction<sqlx::Sqlite>) -> sqlx::Result<()> {
///     sqlx::query("INSERT INTO t VALUES (1)").execute(&mut **transaction).await.map(drop)
/// }
///
/// let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
/// sqlx::query("CREATE TABLE t (n)").execute(&db).await?;
/// let mut transaction = db.begin().await?;
/// add(&mut transaction).await?;
/// let mut savepoint = transaction.begin().await?;
/// add(&mut savepoint).await?;
/// savepoint.rollback().await?;
/// transaction.commit().await?;
/// assert_eq!(sqlx::query("SELECT * FROM t").fetch_all(&db).await?.len(), 1);
/// # Ok(()) }
/// # #[cfg(not(feature = "sqlite"))] fn main() {}
/// ```
#[derive(Debug)]
pub struct NestedTransaction<'t, DB: Engine> {
    outer: &'t mut Transaction<DB>,
    is_open: bool,
}

#[derive(Clone, Copy)]
enum Request {
    Begin,
    Commit,
    Rollback,
}

impl<'t, DB: Engine> NestedTransaction<'t, DB> {
    pub(super) async fn open(outer: &'t mut Transaction<DB>) -> sqlx::Result<Self> {
        let mut nested = Self {
            outer,
            is_open: false,
        };
        nested.send(Request::Begin).await?;
        nested.is_open = true;
        Ok(nested)
    }

    /// It goes through sqlx, so that transactions on the driver's own connection nest with this one.
    async fn send(&mut self, request: Request) -> sqlx::Result<()> {
        let connection = &mut **self.outer;
        connection.mind_nesting();
        let tracker = connection.tracker().clone();
        if let Some(error) = tracker.session(|session| {
            let is_rollback = matches!(request, Request::Rollback);
            match session.tx {
                // Once the transaction around it has ended, sqlx would really commit this one.
                Tx::Doomed if !is_rollback => Some(doomed(session)),
                _ => (!session.is_usable()).then(|| interrupted(session, session.trouble())),
            }
        }) {
            return Err(tracker.tell(error).into());
        }
        in_time!(connection, {
            let driver: &mut DB::Connection = connection;
            tracker.request::<Sqlx<DB>, _>(async move {
                match request {
                    Request::Begin => sqlx::Connection::begin(driver).await.map(std::mem::forget),
                    Request::Commit => {
                        if let Some(sql) = guard_against_abort::<DB>(driver) {
                            DB::ask(driver, sql).await?;
                        }
                        DB::TransactionManager::commit(driver).await
                    }
                    Request::Rollback => DB::TransactionManager::rollback(driver).await,
                }
            })
        })?
    }

    /// Starts a savepoint inside this one.
    pub async fn begin(&mut self) -> sqlx::Result<NestedTransaction<'_, DB>> {
        self.outer.begin().await
    }

    /// Releases the savepoint, or commits the connection's transaction.
    pub async fn commit(self) -> sqlx::Result<()> {
        self.end(Request::Commit).await
    }

    /// Undoes what was done since it began.
    pub async fn rollback(self) -> sqlx::Result<()> {
        self.end(Request::Rollback).await
    }

    async fn end(mut self, request: Request) -> sqlx::Result<()> {
        self.send(request).await?;
        self.is_open = false;
        Ok(())
    }
}

/// What fails in an aborted transaction, if its `COMMIT` would not. Releasing a savepoint does so itself.
fn guard_against_abort<DB: Engine>(driver: &DB::Connection) -> Option<&'static str> {
    let is_outermost = DB::TransactionManager::get_transaction_depth(driver) == 1;
    match DB::DIALECT.after_error {
        AfterError::Aborts(sql) if is_outermost => Some(sql),
        _ => None,
    }
}

impl<DB: Engine> Drop for NestedTransaction<'_, DB> {
    fn drop(&mut self) {
        if self.is_open {
            DB::TransactionManager::start_rollback(self.outer);
        }
    }
}

impl<DB: Engine> Deref for NestedTransaction<'_, DB> {
    type Target = Transaction<DB>;

    fn deref(&self) -> &Transaction<DB> {
        self.outer
    }
}

impl<DB: Engine> DerefMut for NestedTransaction<'_, DB> {
    fn deref_mut(&mut self) -> &mut Transaction<DB> {
        self.outer
    }
}
