//! diesel-async's deadpool pool of PostgreSQL connections.

mod ask;
mod connection;
mod error;
mod rows;
mod statement;

use std::error::Error as StdError;

use async_trait::async_trait;
use diesel::{
    QueryResult,
    connection::{TransactionDepthChange, TransactionManagerStatus},
    result::Error,
};
use diesel_async::{
    AnsiTransactionManager, AsyncConnection, AsyncPgConnection, SimpleAsyncConnection,
    TransactionManager,
    pooled_connection::{AsyncDieselConnectionManager, deadpool::Pool},
};
use futures_util::{FutureExt, future::BoxFuture};

pub use self::connection::DieselConnection;
use super::deadpool::{self, Managed};
use crate::{
    cause::Cause,
    database::backend::{Backend, Connection, Dialect, FaultKind, PoolStatus, Purpose, Rows},
};

/// Fails in a transaction block. Outside one, the two times are the same by definition. They differ
/// in any prepared statement, and diesel shows no rows of an unprepared one, so the answer is an error.
const FAILS_IN_TRANSACTION: &str = "SELECT 1 / (now() = statement_timestamp())::int";

type Manager = AsyncDieselConnectionManager<AsyncPgConnection>;

pub struct Diesel {
    managed: Managed<Manager>,
    /// The server has acknowledged a COMMIT or a ROLLBACK, and nothing since can have begun another.
    is_shown_outside_transaction: bool,
}

impl From<Managed<Manager>> for Diesel {
    fn from(managed: Managed<Manager>) -> Self {
        Self {
            managed,
            is_shown_outside_transaction: false,
        }
    }
}

impl Diesel {
    fn driver(&mut self) -> &mut AsyncPgConnection {
        self.managed.get_mut()
    }

    fn status(&mut self) -> &mut TransactionManagerStatus {
        AnsiTransactionManager::transaction_manager_status_mut(self.driver())
    }

    /// How many nested transactions diesel counts as open. It counts none once it has lost track.
    fn depth(&mut self) -> u32 {
        self.status()
            .transaction_depth()
            .ok()
            .flatten()
            .map_or(0, u32::from)
    }

    /// Has diesel count one open transaction, whatever a dropped future has left in its manager.
    fn forget_nested(&mut self) -> QueryResult<()> {
        *self.driver().transaction_state() = AnsiTransactionManager::default();
        self.status()
            .transaction_state()?
            .change_transaction_depth(TransactionDepthChange::IncreaseDepth)
    }
}

#[async_trait]
impl Backend for Pool<AsyncPgConnection> {
    type Connection = Diesel;

    fn id(&self) -> usize {
        deadpool::id(self)
    }

    async fn connect(&self, _: usize, _: Purpose) -> Result<Diesel, Cause> {
        Managed::connect(self, error::refusal).await.map(Into::into)
    }

    fn status(&self) -> Option<PoolStatus> {
        Some(deadpool::status(self))
    }

    async fn get(&self) -> Result<Diesel, Cause> {
        Managed::get(self, error::refusal).await.map(Into::into)
    }

    fn discard_idle(&self) {
        self.retain(|_, _| false);
    }
}

#[async_trait]
impl Connection for Diesel {
    // diesel-async makes a connection of whatever dereferences to one. With its own type here, a lease
    // would get that implementation, which cannot be watched.
    type Raw = Self;
    type Error = Error;
    const DIALECT: Option<&'static Dialect> = Some(Dialect::POSTGRES);
    const SENDS_SHARED: bool = false;
    const PIPELINES: bool = true;

    fn raw(&self) -> &Self {
        self
    }

    fn raw_mut(&mut self) -> &mut Self {
        self.is_shown_outside_transaction = false;
        self
    }

    fn diagnose(error: &(dyn StdError + 'static)) -> Option<FaultKind> {
        error.downcast_ref().map(error::fault)
    }

    async fn ping(&mut self) -> QueryResult<()> {
        self.driver().batch_execute("").await
    }

    async fn ask(&mut self, sql: &str) -> QueryResult<Rows> {
        // In a transaction, the questions are few and are asked again by the next one.
        let is_cached = self.depth() > 0;
        ask::ask(self.driver(), sql, is_cached).await
    }

    fn send(&self, sql: &'static str) -> bool {
        // The first poll hands it to the connection's task, which keeps the order.
        let _ = self.managed.get_ref().batch_execute(sql).now_or_never();
        true
    }

    async fn begin(&mut self, sql: String) -> QueryResult<()> {
        self.is_shown_outside_transaction = false;
        AnsiTransactionManager::begin_transaction_sql(self.driver(), &sql).await
    }

    async fn commit(&mut self) -> QueryResult<()> {
        // At a higher count, a nested transaction was dropped half-way, and its part would commit.
        if self.depth() != 1 {
            return Err(Error::BrokenTransactionManager);
        }
        self.forget_nested()?;
        let result = AnsiTransactionManager::commit_transaction(self.driver()).await;
        if result
            .as_ref()
            .is_err_and(|error| error::fault(error) != FaultKind::Lost)
        {
            // diesel hides an error's severity, and only one that the session survives means a rollback.
            self.ping().await?;
        }
        result
    }

    async fn rollback(&mut self) -> QueryResult<()> {
        let was_test = self.status().transaction_state().is_ok_and(|state| {
            state
                .in_transaction
                .as_ref()
                .is_some_and(|open| open.test_transaction)
        });
        self.forget_nested()?;
        AnsiTransactionManager::rollback_transaction(self.driver()).await?;
        // Its later writes would be kept. The pool replaces it, and its hook begins another test.
        if was_test {
            self.status().set_in_error();
        }
        Ok(())
    }

    async fn is_in_transaction(&mut self) -> QueryResult<bool> {
        // The rollback that follows also mends diesel's count, for which the pool would close it.
        if AnsiTransactionManager::is_broken_transaction_manager(self.driver()) {
            return Ok(true);
        } else if self.is_shown_outside_transaction {
            return Ok(false);
        }
        match self.driver().batch_execute(FAILS_IN_TRANSACTION).await {
            Ok(()) => Ok(false),
            Err(error) if error::shows_transaction(&error) => Ok(true),
            Err(error) => Err(error),
        }
    }

    fn canceller(&self) -> Option<BoxFuture<'static, ()>> {
        // The pool's TLS connector cannot be had, so with TLS required this does nothing.
        let token = self.managed.get_ref().cancel_token();
        Some(async move { drop(token.cancel_query(tokio_postgres::NoTls).await) }.boxed())
    }

    fn key(&self) -> Option<u64> {
        self.managed.key()
    }

    fn give_back(self) -> Option<BoxFuture<'static, ()>> {
        self.managed.give_back();
        None
    }
}
