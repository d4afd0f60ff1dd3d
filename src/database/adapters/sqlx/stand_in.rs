//! What a [`GuardedPool`] has because `sqlx::Pool` has it, and changing it while it runs.

use std::panic::Location;

use futures_util::{
    FutureExt,
    future::{BoxFuture, join, join_all},
};
use sqlx::{Acquire, AssertSqlSafe, SqlSafeStr};

use super::{
    builder::MAX_SIZE,
    built_in::GuardedPool,
    close_event::CloseEvent,
    driver::Engine,
    executor::Conn,
    held::{PoolConnection, RawConnection, Transaction},
    lent,
};
use crate::{
    database::{acquire::try_acquire, label::Site, vetting::Vetted, watch::Held},
    error::ConfigError,
};

impl<DB: Engine> GuardedPool<DB> {
    /// Refuses new calls, closes the idle connections, and waits for those in use, as sqlx does.
    /// That includes those of [`sqlx_pool`](Self::sqlx_pool). It waits at most 5 s for one that is
    /// shown to be lost, or that has no caller and either cannot commit or is on a database that is down.
    pub fn close(&self) -> impl Future<Output = ()> {
        let own = join_all(self.all_connections().map(|pool| pool.close()));
        join(own, self.close_companion()).map(drop)
    }

    /// A future that ends when the pool is closed, or when its last handle is dropped.
    pub fn close_event(&self) -> CloseEvent {
        CloseEvent::new(self.connections().close_event())
    }

    /// The number of connections that are open or being opened.
    pub fn size(&self) -> u32 {
        self.status().size as u32
    }

    /// The number of connections that nobody is using.
    pub fn num_idle(&self) -> usize {
        self.status().idle
    }

    /// Changes the maximum number of connections. No call is cut off: a connection beyond the new size
    /// is closed once it is free. The minimum size is capped at the new size for as long as that holds.
    ///
    /// ```
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// db.resize(20)?;
    /// assert_eq!(db.status().max_size, 20);
    /// # Ok(()) }
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// ```
    ///
    /// # Errors
    /// If `max_size` is not from 1 to 10,000.
    pub fn resize(&self, max_size: usize) -> Result<(), ConfigError> {
        ConfigError::unless_within("max_size", max_size, 1..=MAX_SIZE)?;
        self.pool().set_max_size(max_size);
        self.all_connections().for_each(|pool| pool.conform());
        Ok(())
    }

    /// Replaces every connection: the idle ones now, and the others when their calls end. No later call
    /// gets one whose login began before this. In-memory SQLite connections are kept, since they hold
    /// the database.
    ///
    /// ```
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// sqlx::raw_sql("CREATE TABLE kept (n)").execute(&db).await?;
    /// db.evict();
    /// sqlx::raw_sql("SELECT * FROM kept").execute(&db).await?;
    /// # Ok(()) }
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// ```
    pub fn evict(&self) {
        self.pool().note_eviction();
        self.all_connections().for_each(|pool| pool.conform());
    }

    fn try_lease(&self, site: Site, method: &'static str) -> Option<Conn<DB>> {
        let origin = self.origin_at(site, method);
        let mut connection = try_acquire(self.connections(), origin)?;
        if let Some(history) = &mut connection.grant_mut().parts().0.history {
            history.has_been_lent = true;
        }
        connection.held = Some(Held {
            span: origin.label.span(self.breaker()),
            limit: self.options.limit(self.breaker()),
            first_deadline: None,
        });
        Some(connection)
    }

    /// Takes a connection if one is idle and the circuit is closed. As in sqlx, it is not checked and
    /// `before_acquire` does not run. A `read_only()` handle gets none, since it must first ask the
    /// server to refuse writes.
    #[track_caller]
    pub fn try_acquire(&self) -> Option<PoolConnection<DB>> {
        let site = Location::caller();
        if self.transaction.read_only {
            return None;
        }
        Some(self.hand_over(self.try_lease(site, "acquire")?, site))
    }

    /// Starts a transaction if a connection is idle, the circuit is closed and `before_acquire` approves.
    #[track_caller]
    pub fn try_begin(&self) -> impl Future<Output = sqlx::Result<Option<Transaction<DB>>>> {
        self.try_begin_with(AssertSqlSafe(self.begin_statement()))
    }

    /// The same with `statement` in place of `BEGIN`.
    #[track_caller]
    pub fn try_begin_with(
        &self,
        statement: impl SqlSafeStr,
    ) -> impl Future<Output = sqlx::Result<Option<Transaction<DB>>>> {
        let (statement, site) = (statement.into_sql_str(), Location::caller());
        async move {
            let Some(mut connection) = self.try_lease(site, "begin") else {
                return Ok(None);
            };
            if self.connections().has_before_acquire {
                let timer = connection.next_timer();
                if !matches!(connection.vet(timer).await?, Vetted::Approved) {
                    return Ok(None);
                }
            }
            self.begin_on(connection, statement, site).await.map(Some)
        }
    }

    /// Whether [`close`](Self::close) has been called.
    pub fn is_closed(&self) -> bool {
        self.connections().is_closed()
    }
}

impl<'c, DB: Engine> Acquire<'c> for &'_ GuardedPool<DB> {
    type Database = DB;
    type Connection = RawConnection<DB>;

    #[track_caller]
    fn acquire(self) -> BoxFuture<'c, sqlx::Result<RawConnection<DB>>> {
        let (pool, site) = (self.clone(), Location::caller());
        Box::pin(async move {
            Ok(RawConnection(
                pool.hold(pool.origin_at(site, "acquire")).await?,
            ))
        })
    }

    /// It begins as the handle's own `begin()` does, on one of the pool's connections. The
    /// transaction is then sqlx's own, so its statements and its commit have no deadline.
    #[track_caller]
    fn begin(self) -> BoxFuture<'c, sqlx::Result<sqlx::Transaction<'c, DB>>> {
        let (pool, site) = (self.clone(), Location::caller());
        Box::pin(async move { lent::begin(&pool, pool.origin_at(site, "begin")).await })
    }
}
