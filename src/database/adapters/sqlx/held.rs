//! Connections and transactions that the caller holds, as with `sqlx::Pool`.

use std::{
    ops::{Deref, DerefMut},
    panic::Location,
};

use futures_util::future::BoxFuture;
use sqlx::{Acquire, Connection, SqlSafeStr, SqlStr};

use super::{connection::Sqlx, driver::Engine, executor::Conn, nested::NestedTransaction};
use crate::{
    database::{
        acquire::{Origin, acquire},
        backend::DatabasePool,
        guarded::Guarded,
        label::Site,
        rules::session::{Wear, Wire},
        transaction::{self, NotCommitted, Opening},
        watch::{Held, doomed, interrupted},
    },
    effects,
    retry::Attempts,
};

/// Runs `$work`, which borrows `$connection`, within that connection's deadline.
macro_rules! in_time {
    ($connection:expr, $work:expr) => {{
        let (tracker, timer) = ($connection.tracker().clone(), $connection.next_timer());
        let ended = timer.supervise(&tracker, std::pin::pin!($work)).await;
        $connection.report.make(&tracker);
        tracker
            .session(|session| match ended {
                Err(cut) => Err(cut.into_error(session)),
                Ok(Err(_)) if session.wire == Wire::Dead => {
                    Err(interrupted(session, session.trouble()))
                }
                Ok(result) => Ok(result),
            })
            .map_err(|error| tracker.tell(error))
    }};
}

pub(super) use in_time;

impl<DB: Engine, P: DatabasePool<Connection = Sqlx<DB>>> Guarded<P> {
    /// Gets a connection whose statements keep the deadline themselves.
    pub(super) async fn lease(&self, origin: Origin) -> sqlx::Result<Conn<DB>> {
        let mut attempts = Attempts::new(self.breaker(), self.options);
        self.lease_within(&mut attempts, origin).await
    }

    pub(super) async fn lease_within(
        &self,
        attempts: &mut Attempts<'_>,
        origin: Origin,
    ) -> sqlx::Result<Conn<DB>> {
        let span = origin.label.span(self.breaker());
        let mut connection = acquire(self.connections(), attempts, origin).await?;
        connection.held = Some(Held {
            span,
            limit: attempts.limit,
            first_deadline: attempts.deadline,
        });
        Ok(connection)
    }

    /// The same, inside a read-only transaction if the handle asks for that.
    pub(super) async fn hold(&self, origin: Origin) -> sqlx::Result<Conn<DB>> {
        let mut connection = self.lease(origin).await?;
        if self.transaction.read_only {
            Box::pin(self.open(&mut connection, self.begin_statement(), Location::caller()))
                .await?;
        }
        Ok(connection)
    }

    /// Gets the connection for a stream of `sql` now, in the caller's task. It may be read much later.
    #[cfg(feature = "sea-orm")]
    pub(in crate::database) async fn hold_for_stream(&self, sql: &str) -> sqlx::Result<Conn<DB>> {
        let kind = || crate::database::rules::kinds::Kind::of_statement(sql);
        let mut connection = self.hold(self.origin(kind)).await?;
        connection.name_after(sql);
        (connection.held.iter_mut()).for_each(|held| held.first_deadline = None);
        Ok(connection)
    }

    pub(super) fn begin_statement(&self) -> String {
        // sqlx starts a deferred transaction on SQLite, and code written for it may count on that.
        let options = self.transaction;
        (DB::DIALECT.begin)(options.isolation, options.read_only || DB::DIALECT.is_local)
    }

    async fn open(
        &self,
        connection: &mut Conn<DB>,
        statement: String,
        site: Site,
    ) -> sqlx::Result<()> {
        let (read_only, experience) = (self.transaction.read_only, &self.core().experience);
        let opening = Opening {
            statement,
            read_only,
            needs_proof: false,
            site,
            experience,
        };
        in_time!(
            connection,
            transaction::begin(connection, DB::DIALECT, opening)
        )?
    }

    /// Takes a connection, as `sqlx::Pool::acquire` does. Each statement on `&mut *connection` has
    /// the deadline, and none is rejected if the circuit opens meanwhile.
    ///
    /// # Errors
    /// A [`BreakerError`](crate::BreakerError) inside `sqlx::Error`.
    #[track_caller]
    pub fn acquire(&self) -> impl Future<Output = sqlx::Result<PoolConnection<DB>>> + use<DB, P> {
        let (pool, site) = (self.clone(), Location::caller());
        async move {
            let connection = pool.hold(pool.origin_at(site, "acquire")).await?;
            Ok(pool.hand_over(connection, site))
        }
    }

    pub(super) fn hand_over(&self, mut connection: Conn<DB>, site: Site) -> PoolConnection<DB> {
        (connection.held.iter_mut()).for_each(|held| held.first_deadline = None);
        PoolConnection(Transaction {
            connection,
            core: self.core().clone(),
            site,
        })
    }

    pub(super) async fn begin_on(
        &self,
        mut connection: Conn<DB>,
        statement: SqlStr,
        site: Site,
    ) -> sqlx::Result<Transaction<DB>> {
        self.open(&mut connection, statement.as_str().to_owned(), site)
            .await?;
        Ok(Transaction {
            connection,
            core: self.core().clone(),
            site,
        })
    }

    /// Starts a transaction, as `sqlx::Pool::begin` does. Unlike
    /// [`transaction`](Self::transaction), it is never run again.
    #[track_caller]
    pub fn begin(&self) -> impl Future<Output = sqlx::Result<Transaction<DB>>> {
        self.begin_with(sqlx::AssertSqlSafe(self.begin_statement()))
    }

    /// Starts a transaction with `statement` in place of `BEGIN`.
    #[track_caller]
    pub fn begin_with(
        &self,
        statement: impl SqlSafeStr,
    ) -> impl Future<Output = sqlx::Result<Transaction<DB>>> {
        let (statement, site) = (statement.into_sql_str(), Location::caller());
        async move {
            let connection = self.lease(self.origin_at(site, "begin")).await?;
            self.begin_on(connection, statement, site).await
        }
    }
}

/// A connection taken from a guarded pool, which it returns to when dropped. Run queries on
/// `&mut *connection`.
pub struct PoolConnection<DB: Engine>(
    // It is shown as a `Transaction` only while `begin` has one open.
    Transaction<DB>,
);

impl<DB: Engine> PoolConnection<DB> {
    /// Starts a transaction on this connection.
    pub async fn begin(&mut self) -> sqlx::Result<NestedTransaction<'_, DB>> {
        self.0.begin().await
    }

    /// Closes the connection, and lets the pool open another. An in-memory SQLite connection of the
    /// built-in pool goes back to it instead, since it holds the database.
    pub async fn close(self) -> sqlx::Result<()> {
        if self.grant().pooled().is_in_memory {
            return Ok(());
        }
        // The slot stays taken until the connection has closed.
        let mut grant = self.0.connection.into_grant();
        grant.detach().detach().close().await
    }

    /// Has the connection closed when this is dropped, once any running statement has ended. An
    /// in-memory SQLite connection is kept.
    pub fn close_on_drop(&mut self) {
        self.session(|session| session.wear = Wear::Stale);
    }

    /// Takes the driver's connection out of the pool, which may open another in its place.
    pub fn detach(self) -> DB::Connection {
        // What is sent from now on cannot be seen.
        effects::note();
        self.0.connection.into_grant().detach().detach()
    }

    /// Takes the driver's connection out of the pool, whose maximum size falls by one. The built-in
    /// pool's never falls below one.
    pub fn leak(self) -> DB::Connection {
        effects::note();
        let mut grant = self.0.connection.into_grant();
        grant.pool().connector.backend.give_up_slot();
        grant.pool().conform();
        let socket = grant.detach().take_socket().into_pooled();
        socket.map_or_else(|own| own, |pooled| pooled.leak())
    }
}

impl<DB: Engine> std::fmt::Debug for PoolConnection<DB> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("PoolConnection").finish_non_exhaustive()
    }
}

/// An open transaction, which is rolled back if dropped. Run queries on `&mut *transaction`.
pub struct Transaction<DB: Engine> {
    connection: Conn<DB>,
    core: std::sync::Arc<crate::database::breaker::Core<Sqlx<DB>>>,
    site: Site,
}

impl<DB: Engine> Transaction<DB> {
    /// Starts a savepoint inside this transaction.
    pub async fn begin(&mut self) -> sqlx::Result<NestedTransaction<'_, DB>> {
        NestedTransaction::open(self).await
    }

    /// Commits, whatever the state of the circuit. `Ok` means committed.
    ///
    /// # Errors
    /// The server's error; [`RolledBack`](crate::BreakerError::RolledBack) if an earlier error had
    /// aborted the transaction; [`OutcomeUnknown`](crate::BreakerError::OutcomeUnknown) if the reply
    /// was lost, or if part of it may have been applied. Dropping the future leaves the outcome
    /// unknown too.
    pub async fn commit(self) -> sqlx::Result<()> {
        let Self {
            mut connection,
            core,
            site,
        } = self;
        connection.mind_nesting();
        let committed = in_time!(
            connection,
            transaction::commit(&mut connection, DB::DIALECT, None)
        );
        connection.session(|session| core.experience.note(site, session));
        match committed? {
            Ok(()) => Ok(()),
            // The caller decides whether to try again, and needs the code that sqlx would have given.
            Err(NotCommitted::Declined(error) | NotCommitted::DeclinedInDoubt(error)) => Err(error),
            Err(NotCommitted::Other) => {
                let error = connection.session(|session| doomed(session));
                Err(connection.tracker().tell(error).into())
            }
        }
    }

    /// Rolls back, whatever the state of the circuit.
    pub async fn rollback(self) -> sqlx::Result<()> {
        let mut connection = self.connection;
        if connection.session(|session| !session.is_usable()) {
            let error = connection.session(|session| interrupted(session, session.trouble()));
            return Err(connection.tracker().tell(error).into());
        }
        in_time!(connection, transaction::rollback(&mut connection))?
    }
}

impl<DB: Engine> std::fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}

/// The driver's own connection, as sqlx's `Acquire` hands it to `migrate!` and to generic code.
/// Its statements have no deadline.
#[derive(Debug)]
pub struct RawConnection<DB: Engine>(pub(super) Conn<DB>);

macro_rules! dereference {
    ($($Holder:ident.$field:tt => $Target:ty),*) => {$(
        impl<DB: Engine> Deref for $Holder<DB> {
            type Target = $Target;

            fn deref(&self) -> &$Target {
                &self.$field
            }
        }

        impl<DB: Engine> DerefMut for $Holder<DB> {
            fn deref_mut(&mut self) -> &mut $Target {
                &mut self.$field
            }
        }
    )*};
}

dereference!(PoolConnection.0 => Conn<DB>, Transaction.connection => Conn<DB>, RawConnection.0 => DB::Connection);

/// Lets each holder go where sqlx wants the driver's connection, as for an advisory lock.
macro_rules! lend_the_driver {
    ($($Holder:ty),*) => {$(
        impl<DB: Engine> AsRef<DB::Connection> for $Holder {
            fn as_ref(&self) -> &DB::Connection {
                self
            }
        }

        impl<DB: Engine> AsMut<DB::Connection> for $Holder {
            fn as_mut(&mut self) -> &mut DB::Connection {
                self
            }
        }

        impl<'c, DB: Engine> Acquire<'c> for &'c mut $Holder {
            type Database = DB;
            type Connection = &'c mut DB::Connection;

            fn acquire(self) -> BoxFuture<'c, sqlx::Result<Self::Connection>> {
                let raw: &mut DB::Connection = self;
                Box::pin(std::future::ready(Ok(raw)))
            }

            fn begin(self) -> BoxFuture<'c, sqlx::Result<sqlx::Transaction<'c, DB>>> {
                let raw: &mut DB::Connection = self;
                Box::pin(Connection::begin(raw))
            }
        }
    )*};
}

lend_the_driver!(
    Conn<DB>,
    PoolConnection<DB>,
    Transaction<DB>,
    NestedTransaction<'_, DB>,
    RawConnection<DB>
);
