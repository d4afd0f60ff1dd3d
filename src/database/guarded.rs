use std::{
    any::Any,
    fmt,
    panic::Location,
    sync::{Arc, OnceLock},
    time::Duration,
};

use super::{
    acquire::Origin,
    backend::{Backend, Connection, DatabasePool, PoolStatus},
    breaker::{Core, DatabaseCircuitBreaker, once},
    call::{Call, Intent},
    call_error::CallError,
    engine::Isolation,
    label::{Label, Name, Site},
    lease::Lease,
    pool::Pool,
    rules::kinds::Kind,
    transaction::TransactionOptions,
};
use crate::{
    breaker::{CircuitBreaker, Health, Metrics, PoolView, Viewed},
    circuit::{CircuitBreakerConfig, CircuitState},
    error::Error,
    retry::CallOptions,
};

/// A pool together with its breaker. Clones are cheap and share both. Methods such as
/// [`deadline`](Self::deadline) return a *handle*, which is a clone with other options for its
/// calls.
///
/// Closures are spelled `async |c| query(c).await`, since a plain `|c| query(c)` cannot return a
/// future that borrows `c`.
///
/// Any call may be dropped at any point. A statement that was already sent then finishes in the
/// background and may still apply, an open transaction is rolled back, and the session of a closure
/// is reset or replaced.
pub struct Guarded<P: Backend> {
    shared: Arc<Shared<P>>,
    pub(super) options: CallOptions,
    pub(super) transaction: TransactionOptions,
    kind: Option<(Kind, Name)>,
    is_background: bool,
}

struct Shared<P: Backend> {
    database: DatabaseCircuitBreaker,
    backend: P,
    core: Arc<Core<P::Connection>>,
    /// A pool over the same hosts that takes any of them, for reads that fall back.
    standby: OnceLock<Guarded<P>>,
    /// The driver's own pool that an adapter keeps in step with this one.
    companion: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl DatabaseCircuitBreaker {
    /// Binds this breaker to `pool`, for transactions, reads with fallbacks and per-call options.
    pub fn wrap<P: DatabasePool>(&self, pool: P) -> Guarded<P> {
        let shared = Shared {
            database: self.clone(),
            core: self.core(&pool),
            backend: pool,
            standby: OnceLock::new(),
            companion: OnceLock::new(),
        };
        Guarded {
            shared: Arc::new(shared),
            options: CallOptions::default(),
            transaction: TransactionOptions::default(),
            kind: None,
            is_background: false,
        }
    }
}

impl<P: DatabasePool> Guarded<P> {
    pub(super) fn core(&self) -> &Arc<Core<P::Connection>> {
        &self.shared.core
    }

    pub(super) fn connections(&self) -> &Arc<Pool<P::Connection>> {
        &self.shared.core.pool
    }

    /// Describes a call to the queue. `kind` is used unless the handle has a named kind.
    pub(super) fn origin(&self, kind: impl FnOnce() -> Kind) -> Origin {
        Origin {
            kind: self.kind.map_or_else(kind, |(named, _)| named),
            is_background: self.is_background,
            label: Label {
                method: "statement",
                name: self.kind.map(|(_, name)| name),
                site: None,
            },
        }
    }

    /// The same for a call of `method` whose kind is its place in the source.
    pub(super) fn origin_at(&self, site: Site, method: &'static str) -> Origin {
        self.origin(|| Kind::of_site(site)).at(site, method)
    }

    pub(super) fn call(&self, site: Site, options: CallOptions) -> Call<'_, P::Connection> {
        Call {
            pool: self.connections(),
            experience: &self.core().experience,
            options,
            origin: self.origin(|| Kind::of_site(site)),
            site,
            is_read_only: self.transaction.read_only,
        }
    }

    pub(super) fn companion(&self) -> &OnceLock<Box<dyn Any + Send + Sync>> {
        &self.shared.companion
    }

    pub(super) fn standby(&self) -> &Self {
        self.shared.standby.get_or_init(|| {
            let name: String = self.breaker().name().chars().take(64).collect();
            let config = CircuitBreakerConfig {
                ride_through: None,
                critical: false,
                ..self.breaker().config()
            };
            let database = DatabaseCircuitBreaker::new(format!("{name} (standby)"), config)
                .expect("the config is in use");
            database.expect_read_only();
            database.wrap(self.shared.backend.clone())
        })
    }

    /// The pool's own connections, and those for fallback reads if there are any.
    pub(super) fn all_connections(&self) -> impl Iterator<Item = &Arc<Pool<P::Connection>>> {
        std::iter::once(self)
            .chain(self.shared.standby.get())
            .map(Self::connections)
    }

    /// Runs `work` on a connection, at most once. Only getting the connection is retried.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// let sale = sqlx::query("UPDATE product SET stock = stock - 1");
    /// let done = db.execute(async |c| sale.execute(c).await).await?;
    /// assert_eq!(done.rows_affected(), 1);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// The closure's own error; [`OutcomeUnknown`](crate::BreakerError::OutcomeUnknown) if the
    /// connection was lost or time ran out after something was sent; any other
    /// [`BreakerError`](crate::BreakerError) if nothing was applied.
    #[track_caller]
    pub fn execute<T, E: CallError<K>, K>(
        &self,
        work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        self.call(Location::caller(), self.options)
            .run(Intent::Once, once(work))
    }

    /// Runs `work`, which must only read. It is run again after a lost connection or a conflict,
    /// such as a deadlock. A statement that visibly writes is refused, and each rerun is read-only
    /// on the server.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// let query = || sqlx::query_scalar("SELECT stock FROM product");
    /// let stock: i64 = db.read(async |c| query().fetch_one(c).await).await?;
    /// assert_eq!(stock, 5);
    ///
    /// let write = db.read(async |c| sqlx::query("DELETE FROM product").execute(c).await);
    /// assert!(write.await.is_err());
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn read<T, E: CallError<K>, K>(
        &self,
        work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        self.call(Location::caller(), self.options)
            .run(Intent::Read, move || work.clone())
    }

    /// Runs `work`, which must be harmless to apply twice. It is run again after a lost connection
    /// or a conflict.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// let sell_out = || sqlx::query("UPDATE product SET stock = 0");
    /// let done = db.execute_idempotent(async |c| sell_out().execute(c).await).await?;
    /// assert_eq!(done.rows_affected(), 1);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn execute_idempotent<T, E: CallError<K>, K>(
        &self,
        work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        self.call(Location::caller(), self.options)
            .run(Intent::Idempotent, move || work.clone())
    }

    /// Runs `work` in a transaction, committing on `Ok` and rolling back on `Err`. `Ok` means that
    /// all of it committed, once.
    ///
    /// The whole closure runs again after a deadlock, a serialization failure, `SQLITE_BUSY` or a
    /// lost connection, if there is proof that nothing committed. So it should have no effects
    /// outside the transaction.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// let sale = db.transaction(async |c| {
    ///     sqlx::query("UPDATE product SET stock = stock - 1").execute(&mut *c).await?;
    ///     sqlx::query("INSERT INTO no_such_table VALUES (1)").execute(c).await
    /// });
    /// assert!(sale.await.is_err());
    ///
    /// // The update was rolled back.
    /// let stock: i64 = sqlx::query_scalar("SELECT stock FROM product").fetch_one(&db).await?;
    /// assert_eq!(stock, 5);
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// [`OutcomeUnknown`](crate::BreakerError::OutcomeUnknown) if something may have committed.
    /// After the closure's own error or any other [`BreakerError`](crate::BreakerError), nothing
    /// has.
    #[track_caller]
    pub fn transaction<T, E, K>(
        &self,
        work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<T, Error<E>>>
    where
        E: CallError<K> + From<<P::Connection as Connection>::Error>,
    {
        let intent = Intent::Transaction(self.transaction, E::from);
        self.call(Location::caller(), self.options)
            .run(intent, move || work.clone())
    }

    /// Returns a handle whose calls must end within `deadline`, including their waits and retries.
    /// `None` turns the deadline off.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// use std::time::Duration;
    ///
    /// let hurried = db.deadline(Duration::from_millis(50));
    /// let call = hurried.execute(async |_| {
    ///     tokio::time::sleep(Duration::from_secs(60)).await;
    ///     Ok::<_, sqlx::Error>(())
    /// });
    /// assert!(call.await.unwrap_err().breaker_error().is_some());
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn deadline(&self, deadline: impl Into<Option<Duration>>) -> Self {
        let mut handle = self.clone();
        handle.options.deadline = Some(deadline.into());
        handle
    }

    /// Returns a handle whose calls wait for an outage to end, up to their deadline, instead of
    /// being rejected.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// use std::time::Duration;
    /// use db_circuit_breaker::Mode;
    ///
    /// db.breaker().set_mode(Mode::HoldOpen, None); // stands in for an outage
    /// assert!(sqlx::query("SELECT 1").execute(&db).await.is_err());
    ///
    /// // Let the outage end 200 ms from now.
    /// db.breaker().set_mode(Mode::HoldOpen, Duration::from_millis(200));
    /// let patient = db.wait_for_recovery();
    /// assert!(sqlx::query("SELECT 1").execute(&patient).await.is_ok());
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn wait_for_recovery(&self) -> Self {
        let mut handle = self.clone();
        handle.options.wait_for_recovery = true;
        handle
    }

    /// Returns a handle whose transactions have this isolation level.
    #[must_use]
    pub fn isolation(&self, level: Isolation) -> Self {
        let mut handle = self.clone();
        handle.transaction.isolation = Some(level);
        handle
    }

    /// Returns a handle whose calls all run in a read-only transaction, so that the server refuses
    /// writes.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// let reports = db.read_only();
    /// assert!(sqlx::query("DELETE FROM product").execute(&reports).await.is_err());
    ///
    /// let stock: i64 = sqlx::query_scalar("SELECT stock FROM product").fetch_one(&reports).await?;
    /// assert_eq!(stock, 5);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn read_only(&self) -> Self {
        let mut handle = self.clone();
        handle.transaction.read_only = true;
        handle
    }

    /// Returns a handle whose calls all belong to the kind `name`.
    ///
    /// A *kind* is a group of calls that tend to get stuck together. When they do, the pool keeps
    /// some connections for the other kinds. Without a name, calls are grouped by their SQL text or
    /// by their place in your source. The name also appears in the [pool view](Self::pool_view).
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// let import = db.kind("import");
    /// let view = import.execute(async |_| Ok::<_, sqlx::Error>(db.pool_view())).await?;
    /// assert!(view.holders.iter().any(|holder| holder.kind == "import"));
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn kind(&self, name: &str) -> Self {
        Self {
            kind: Some((Kind::named(name), Name::of(name))),
            ..self.clone()
        }
    }

    /// Returns a handle whose calls take only connections that nobody else is waiting for. In a
    /// pool that is always busy they get one connection a second, so that they still make progress.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// let jobs = db.background().deadline(None);
    /// let done = sqlx::query("DELETE FROM product WHERE stock < 10").execute(&jobs).await?;
    /// assert_eq!(done.rows_affected(), 1);
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn background(&self) -> Self {
        Self {
            is_background: true,
            ..self.clone()
        }
    }

    /// Returns the breaker, which has the events, the holds and the settings.
    pub fn breaker(&self) -> &DatabaseCircuitBreaker {
        &self.shared.database
    }

    /// Returns the pool that was wrapped. Calls made on it directly are not guarded.
    pub fn pool(&self) -> &P {
        &self.shared.backend
    }

    /// Returns the circuit's state, as [`CircuitBreaker::state`] does.
    pub fn state(&self) -> CircuitState {
        self.breaker().state()
    }

    /// Returns the breaker's counts, as [`CircuitBreaker::metrics`] does.
    pub fn metrics(&self) -> Metrics {
        self.breaker().metrics()
    }

    /// Returns the database's health, as [`CircuitBreaker::health`] does.
    pub fn health(&self) -> Health {
        self.breaker().health()
    }

    /// Returns how the pool's connections are used right now.
    pub fn status(&self) -> PoolStatus {
        self.connections().status()
    }

    /// Returns what holds each connection, and how many callers are waiting.
    pub fn pool_view(&self) -> PoolView {
        self.connections().view()
    }
}

impl<P: Backend> Clone for Guarded<P> {
    fn clone(&self) -> Self {
        Self {
            shared: self.shared.clone(),
            ..*self
        }
    }
}

impl<P: Backend> AsRef<CircuitBreaker> for Guarded<P> {
    fn as_ref(&self) -> &CircuitBreaker {
        &self.shared.database
    }
}

// The pool is left out, since some pools print their password.
impl<P: Backend> fmt::Debug for Guarded<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guarded")
            .field("breaker", self.as_ref())
            .finish_non_exhaustive()
    }
}
