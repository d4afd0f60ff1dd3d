//! The two traits that a driver implements to be guarded.
//!
//! They hold mechanism only. When to check, wait, retry, cancel or close is decided by this crate,
//! in the same way for every driver. Implement [`Connection`] and [`Backend`], and pass the backend
//! to [`DatabaseCircuitBreaker::wrap`](crate::DatabaseCircuitBreaker::wrap). Closures then get a
//! [`Lease`](crate::Lease), which dereferences to the driver's own connection.

use std::{error::Error as StdError, path::PathBuf, time::Duration};

use async_trait::async_trait;
use futures_util::future::BoxFuture;

pub use super::{
    engine::{
        Dialect, Rows,
        mysql::{fault as mysql_fault, refusal as mysql_refusal},
        postgres::{fault as postgres_fault, refusal as postgres_refusal},
        sqlite::{fault as sqlite_fault, refusal as sqlite_refusal},
    },
    rules::{fault::FaultKind, statement::Statement},
};
use super::{
    engine::{postgres::IS_IN_TRANSACTION, value},
    rules::{
        fault::Fault,
        timing::{CONNECT_TIMEOUT, IDLE_TIMEOUT, MAX_LIFETIME},
    },
};
use crate::{cause::Cause, error::BreakerError};

/// Where connections come from.
///
/// A backend that only implements [`connect`](Self::connect) gets this crate's pool. One that is a
/// pool itself also implements [`status`](Self::status), [`get`](Self::get) and
/// [`discard_idle`](Self::discard_idle), and keeps its own idle connections.
#[async_trait]
pub trait Backend: Send + Sync + 'static {
    /// What it makes.
    type Connection: Connection;

    /// Tells this backend and its clones from all others. The address of what they share will do.
    fn id(&self) -> usize;

    /// Logs in to the host with this index, outside any pool. It need not limit its own time.
    async fn connect(&self, host: usize, purpose: Purpose) -> Result<Self::Connection, Cause>;

    /// Whether the logins to this host are all waiting for the application to give them credentials,
    /// so that their delay says nothing of the server.
    fn awaits_credentials(&self, _host: usize) -> bool {
        false
    }

    /// Readies a connection for calls, after its login and after its session has been reset.
    async fn set_up(&self, _connection: &mut Self::Connection) -> Result<(), Cause> {
        Ok(())
    }

    /// Whether the application has set this hook. It is asked once, when the pool is made.
    fn has_hook(&self, _hook: Hook) -> bool {
        false
    }

    /// Runs the application's hook, and says whether the connection is to be kept.
    async fn run_hook(
        &self,
        _hook: Hook,
        _connection: &mut Self::Connection,
        _idle_for: Duration,
    ) -> Result<bool, <Self::Connection as Connection>::Error> {
        Ok(true)
    }

    /// Whether the application wants this connection replaced as soon as no call is using it.
    fn is_evicted(&self, _connection: &Self::Connection) -> bool {
        false
    }

    /// Lowers the maximum size in its limits by one, for a connection that the application has leaked.
    fn give_up_slot(&self) {}

    /// The limits of the pool.
    fn limits(&self) -> Limits {
        Limits::default()
    }

    /// How its own connections are used, if it is a pool. This size then counts, not that in `limits`.
    fn status(&self) -> Option<PoolStatus> {
        None
    }

    /// Takes a connection from its own pool, waiting for as long as that takes.
    async fn get(&self) -> Result<Self::Connection, Cause> {
        self.connect(0, Purpose::Calls).await
    }

    /// Closes the idle connections of its own pool.
    fn discard_idle(&self) {}

    /// Names the host with this index for operators, with no user or password.
    fn host(&self, _index: usize) -> Option<String> {
        None
    }

    /// The database's file, if it is one. Its connections are closed if it is deleted or replaced.
    fn file(&self) -> Option<PathBuf> {
        None
    }
}

/// A pool that a [`DatabaseCircuitBreaker`](crate::DatabaseCircuitBreaker) can guard.
///
/// | Pool | What closures get |
/// |---|---|
/// | `sqlx::Pool<DB>` and the built-in pool | `Conn<DB>` |
/// | `deadpool_postgres::Pool` | `PgClient` |
/// | [`AdaptedPool`](crate::AdaptedPool), for any other deadpool pool | [`AdaptedConnection`](crate::AdaptedConnection) |
/// | any other [`Backend`] | [`Lease`](crate::Lease) |
pub trait DatabasePool: Backend + Clone {}

impl<P: Backend + Clone> DatabasePool for P {}

/// What a connection is opened for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Purpose {
    /// The application's calls.
    Calls,
    /// This crate's own questions. It must not create a database or wait for a lock.
    Probe,
}

/// A point at which the application may look at a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Hook {
    /// A caller is about to get it.
    BeforeAcquire,
    /// Its caller has left, and whatever that left running or open has ended.
    AfterRelease,
}

/// What `before_acquire`, `after_release` and `after_connect` are told about a connection.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct PoolConnectionMetadata {
    /// How long ago it was opened. It is zero for `after_connect`.
    pub age: Duration,
    /// How long it has been idle. It is zero except for `before_acquire`.
    pub idle_for: Duration,
}

/// The limits of a pool. The defaults are sqlx's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The most connections for calls.
    pub max_size: usize,
    /// The number of connections to keep open from the first call on.
    pub min_size: usize,
    /// How long a connection may be idle before it is closed.
    pub idle_timeout: Option<Duration>,
    /// How old a connection may get.
    pub max_lifetime: Option<Duration>,
    /// How long a login and its set-up may take.
    pub connect_timeout: Duration,
    /// How long a caller may wait for a connection, if that is less than its deadline.
    pub acquire_timeout: Option<Duration>,
    /// The number of hosts that may become the primary.
    pub hosts: usize,
    /// Whether an abandoned statement that cannot commit is cancelled.
    pub stops_abandoned: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_size: 10,
            min_size: 0,
            idle_timeout: Some(IDLE_TIMEOUT),
            max_lifetime: Some(MAX_LIFETIME),
            connect_timeout: CONNECT_TIMEOUT,
            acquire_timeout: None,
            hosts: 1,
            stops_abandoned: true,
        }
    }
}

/// How a pool's connections are used at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStatus {
    /// The most that it may open.
    pub max_size: usize,
    /// Connections open or being opened.
    pub size: usize,
    /// Those that nobody is using.
    pub idle: usize,
}

impl PoolStatus {
    /// A status with these counts.
    pub fn new(max_size: usize, size: usize, idle: usize) -> Self {
        Self {
            max_size,
            size,
            idle,
        }
    }
}

/// One connection. Dropping it must close it, and never return it to a pool.
#[async_trait]
pub trait Connection: Send + Sized + 'static {
    /// The driver's own connection type, which a lease dereferences to.
    type Raw;
    /// The driver's error.
    type Error: StdError + Send + Sync + 'static;

    /// The engine. Without one it has no transactions, and is closed if its call is cut off.
    const DIALECT: Option<&'static Dialect>;
    /// Whether a shared reference to `Raw` is enough to send a statement.
    const SENDS_SHARED: bool = true;
    /// Whether [`send`](Self::send) also works behind a statement that was dropped and is still running.
    const PIPELINES: bool = false;

    /// The driver's own connection.
    fn raw(&self) -> &Self::Raw;

    /// The same, mutably.
    fn raw_mut(&mut self) -> &mut Self::Raw;

    /// Says what `error` means, if it is one of this driver's.
    fn diagnose(error: &(dyn StdError + 'static)) -> Option<FaultKind>;

    /// Makes one cheap round trip.
    async fn ping(&mut self) -> Result<(), Self::Error>;

    /// Runs `sql`, which may be several statements, unprepared. It is needed only with a dialect.
    async fn ask(&mut self, sql: &str) -> Result<Rows, Self::Error>;

    /// False while the driver may be giving each statement the reply to an earlier one. It is then
    /// asked something, and is closed unless that has settled it.
    fn is_in_step(&self) -> bool {
        true
    }

    /// Sends `sql` ahead of the next statement, without waiting for its reply, and says whether it
    /// did, even if it has failed already. Unless the driver pipelines, nothing else is running.
    fn send(&self, _sql: &'static str) -> bool {
        false
    }

    /// The same, for a driver that needs to borrow the connection mutably.
    fn send_mut(&mut self, sql: &'static str) -> bool {
        self.send(sql)
    }

    /// Reads the replies to statements that were dropped, if the driver does not by itself. It is
    /// called again after each error.
    async fn drain(&mut self) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Starts a transaction with `sql`, in such a way that the driver nests its own inside it.
    async fn begin(&mut self, sql: String) -> Result<(), Self::Error> {
        self.ask(&sql).await.map(drop)
    }

    /// Commits the transaction.
    async fn commit(&mut self) -> Result<(), Self::Error> {
        self.ask("COMMIT").await.map(drop)
    }

    /// Rolls the transaction back, with any that are nested in it. The server may have ended it.
    async fn rollback(&mut self) -> Result<(), Self::Error> {
        self.ask("ROLLBACK").await.map(drop)
    }

    /// Asks the server whether a transaction is open. The default serves PostgreSQL.
    async fn is_in_transaction(&mut self) -> Result<bool, Self::Error> {
        ask_postgres_for_transaction(self).await
    }

    /// Has the server prepare `sql` under a name, as the driver does for the application.
    async fn prepare(&mut self, _sql: &'static str) -> Result<(), Self::Error> {
        Ok(())
    }

    /// Returns what stops the running statement when it is polled, if the driver has a way.
    fn canceller(&self) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// Frees what a large statement or result has left in the driver's buffers.
    fn shrink(&mut self) {}

    /// Carries a breaker's error inside the driver's, if that can be done. Otherwise a statement
    /// that is refused ends its whole closure.
    fn embed(_error: BreakerError) -> Option<Self::Error> {
        None
    }

    /// Adds what became of the work to the error that ended a connection, if that can be done.
    fn annotate(error: Self::Error, verdict: BreakerError) -> Self::Error {
        Self::embed(verdict).unwrap_or(error)
    }

    /// Tells it from the other connections of a pool that does not check them before lending them.
    fn key(&self) -> Option<u64> {
        None
    }

    /// Returns it to the backend's own pool. If that takes time, the rest is in the future.
    fn give_back(self) -> Option<BoxFuture<'static, ()>> {
        None
    }

    /// Closes it so that the server logs no lost client.
    async fn close(self) {}
}

pub(super) async fn ask_postgres_for_transaction<C: Connection>(
    connection: &mut C,
) -> Result<bool, C::Error> {
    match connection.ask(IS_IN_TRANSACTION).await {
        Ok(rows) => Ok(value(&rows) == Some("t")),
        // One that has been aborted is open too.
        Err(error) if C::diagnose(&error) == Some(FaultKind::NoTransaction) => Ok(true),
        Err(error) => Err(error),
    }
}

pub(super) fn fault_of<C: Connection>(error: &C::Error) -> Fault {
    Fault::new(C::diagnose(error).unwrap_or(FaultKind::Answered), error)
}

pub(super) fn is_local<C: Connection>() -> bool {
    C::DIALECT.is_some_and(|dialect| dialect.is_local)
}

/// Asks for something that only a working database can answer. A proxy may answer a ping by itself.
pub(super) async fn probe<C: Connection>(
    connection: &mut C,
    purpose: Purpose,
) -> Result<(), Fault> {
    let sql = C::DIALECT.map(|dialect| match purpose {
        Purpose::Calls => dialect.check,
        Purpose::Probe => dialect.probe,
    });
    let result = match sql {
        Some(sql) => connection.ask(sql).await.map(drop),
        None => connection.ping().await,
    };
    // A file that is locked is in use, not gone.
    result
        .map_err(|error| fault_of::<C>(&error))
        .or_else(|fault| match fault.kind {
            FaultKind::Conflict => Ok(()),
            _ => Err(fault),
        })
}
