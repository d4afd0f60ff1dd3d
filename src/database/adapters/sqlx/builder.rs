use std::{fmt, ops::RangeInclusive, sync::Arc, time::Duration};

use super::{
    built_in::{BuiltIn, GuardedPool},
    credentials::Callback,
    driver::{Engine, Options},
    hooks::Hooks,
    hosts::Hosts,
    url::Address,
};
use crate::{
    breaker::CircuitBreaker,
    circuit::CircuitBreakerConfig,
    database::{
        backend::{Backend, Limits},
        breaker::DatabaseCircuitBreaker,
        rules::{kinds::Kind, role::Target},
    },
    error::{BoxError, ConfigError},
    urls::{MAX_HOSTS, invalid},
};

pub(super) const MAX_SIZE: usize = 10_000;
pub(super) const TIMES: RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_secs(365 * 24 * 60 * 60);

/// Builds a [`GuardedPool`].
#[must_use]
pub struct GuardedPoolBuilder<DB: Engine> {
    addresses: Vec<Result<Address<DB>, ConfigError>>,
    credentials: Option<Callback<DB>>,
    limits: Limits,
    pub(super) hooks: Hooks<DB>,
    name: String,
    config: CircuitBreakerConfig,
    /// It is set if the builder was given one apart from the config.
    ride_through: Option<Option<Duration>>,
    breaker: Option<CircuitBreaker>,
    is_replica: bool,
}

impl<DB: Engine> GuardedPool<DB> {
    /// Starts building a pool for the database at `url`. As with libpq, that may list several hosts,
    /// and set `target_session_attrs` and `connect_timeout`.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// use db_circuit_breaker::GuardedPool;
    ///
    /// let builder = GuardedPool::<sqlx::Sqlite>::builder("sqlite::memory:");
    /// let db = builder.name("orders").max_size(20).connect().await?;
    /// assert_eq!(db.breaker().name(), "orders");
    ///
    /// let sum: i64 = sqlx::query_scalar("SELECT 1 + 2").fetch_one(&db).await?;
    /// assert_eq!(sum, 3);
    /// # Ok(()) }
    /// ```
    pub fn builder(url: impl AsRef<str>) -> GuardedPoolBuilder<DB> {
        GuardedPoolBuilder::new(Address::parse(url.as_ref()))
    }

    /// Starts building a pool from connect options.
    pub fn builder_with(options: Options<DB>) -> GuardedPoolBuilder<DB> {
        GuardedPoolBuilder::new(Ok(Address::of(options)))
    }

    /// Makes a pool with the default settings, and opens its first connection. See
    /// [`GuardedPoolBuilder::connect`].
    pub async fn connect(url: impl AsRef<str>) -> sqlx::Result<Self> {
        Self::builder(url).connect().await
    }
}

impl<DB: Engine> GuardedPoolBuilder<DB> {
    fn new(address: Result<Address<DB>, ConfigError>) -> Self {
        Self {
            addresses: Vec::new(),
            credentials: None,
            limits: Limits::default(),
            hooks: Hooks::default(),
            name: "database".to_owned(),
            config: CircuitBreakerConfig::for_database(),
            ride_through: None,
            breaker: None,
            is_replica: false,
        }
        .with_address(address)
    }

    fn with_address(mut self, address: Result<Address<DB>, ConfigError>) -> Self {
        if let Some(timeout) = address.as_ref().ok().and_then(|it| it.connect_timeout) {
            self.limits.connect_timeout = timeout;
        }
        self.addresses.push(address);
        self
    }

    /// The breaker's name. The default is `"database"`.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// The breaker's settings. The default is [`CircuitBreakerConfig::for_database`].
    pub fn config(mut self, config: CircuitBreakerConfig) -> Self {
        self.config = config;
        self
    }

    /// Uses this breaker, such as a manager's, in place of a new one with that name and config.
    pub fn breaker(mut self, breaker: CircuitBreaker) -> Self {
        self.breaker = Some(breaker);
        self
    }

    /// The maximum number of connections. The default is 10, and the limit 10,000.
    pub fn max_size(mut self, max_size: usize) -> Self {
        self.limits.max_size = max_size;
        self
    }

    /// The number of connections to keep open from the first call on. The default is 0.
    pub fn min_size(mut self, min_size: usize) -> Self {
        self.limits.min_size = min_size;
        self
    }

    /// Closes a connection that has been idle this long. The default is 10 minutes.
    pub fn idle_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.limits.idle_timeout = timeout.into();
        self
    }

    /// Replaces each connection at a random time from 80% to 100% of this age. The default is 30 minutes.
    pub fn max_lifetime(mut self, lifetime: impl Into<Option<Duration>>) -> Self {
        self.limits.max_lifetime = lifetime.into();
        self
    }

    /// How long a login and its `after_connect` hook may take. This is separate from a call's
    /// deadline. The default is 30 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.limits.connect_timeout = timeout;
        self
    }

    /// How long callers wait for the database at the start of an outage. After that time they are
    /// rejected at once. The default is 2 s, and `None` turns the waiting off.
    ///
    /// It outranks the value in [`config`](Self::config). A breaker given to
    /// [`breaker`](Self::breaker) keeps its own.
    pub fn ride_through(mut self, time: impl Into<Option<Duration>>) -> Self {
        self.ride_through = Some(time.into());
        self
    }

    /// Whether to cancel a statement whose caller has left, provided that it cannot commit. The
    /// default is `true`.
    ///
    /// On MySQL each connection holds a named lock for this purpose. A proxy that shares server
    /// connections between clients cannot share one that holds such a lock.
    pub fn stop_abandoned(mut self, stop: bool) -> Self {
        self.limits.stops_abandoned = stop;
        self
    }

    /// Adds a server that may become the primary, up to 16 in all. The pool uses whichever is the
    /// primary. While there is none, only `fallback()` reads from the others.
    pub fn failover(self, url: impl AsRef<str>) -> Self {
        self.with_address(Address::parse(url.as_ref()))
    }

    /// Calls `callback` ahead of each login, those of probes included. It gets the options of the
    /// host, and returns them with the password, and perhaps the user, to log in with.
    ///
    /// Logins that overlap share one call, which may take up to the connect timeout. If it fails,
    /// panics or takes over 250 ms, the login tries what it returned last. Connections that are open
    /// stay in use. Its error is never shown, since that may quote a secret.
    ///
    /// ```
    /// # #[cfg(feature = "postgres")] {
    /// # use db_circuit_breaker::GuardedPool;
    /// # async fn token_for(_host: &str) -> std::io::Result<String> { Ok(String::new()) }
    /// let db = GuardedPool::<sqlx::Postgres>::builder("postgres://app@localhost/shop")
    ///     .credentials(|options| async move {
    ///         let token = token_for(options.get_host()).await?;
    ///         Ok(options.password(&token))
    ///     })
    ///     .build()?;
    /// # } Ok::<_, db_circuit_breaker::ConfigError>(())
    /// ```
    pub fn credentials<F>(
        mut self,
        callback: impl Fn(Options<DB>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Options<DB>, BoxError>> + Send + 'static,
    {
        self.credentials = Some(Arc::new(move |options| Box::pin(callback(options))));
        self
    }

    /// Declares that the pool connects to a replica, so that a read-only server is not reported as
    /// degraded.
    pub fn replica(mut self) -> Self {
        self.is_replica = true;
        self
    }

    /// Makes the pool without any I/O, so it succeeds while the database is down.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// use db_circuit_breaker::GuardedPool;
    ///
    /// let builder = || GuardedPool::<sqlx::Sqlite>::builder("sqlite::memory:");
    /// assert!(builder().build().is_ok());
    /// assert_eq!(builder().max_size(0).build().unwrap_err().key(), "max_size");
    /// # Ok(()) }
    /// ```
    ///
    /// # Errors
    /// If a URL or a setting is wrong.
    pub fn build(self) -> Result<GuardedPool<DB>, ConfigError> {
        let limits = self.limits;
        ConfigError::unless_within("max_size", limits.max_size, 1..=MAX_SIZE)?;
        ConfigError::unless_within("min_size", limits.min_size, 0..=limits.max_size)?;
        for (key, time) in [
            ("idle_timeout", limits.idle_timeout),
            ("max_lifetime", limits.max_lifetime),
            ("connect_timeout", Some(limits.connect_timeout)),
        ] {
            time.map_or(Ok(()), |time| ConfigError::unless_within(key, time, TIMES))?;
        }
        let (hosts, target) = combine(self.addresses)?;
        let config = CircuitBreakerConfig {
            ride_through: self.ride_through.unwrap_or(self.config.ride_through),
            ..self.config
        };
        let breaker = self
            .breaker
            .map_or_else(|| CircuitBreaker::new(self.name, config), Ok)?;
        let database = DatabaseCircuitBreaker::from(breaker);
        if self.is_replica || target.is_some_and(Target::expects_read_only) {
            database.expect_read_only();
        }
        let issuer = self.credentials.map(|it| (it, limits.connect_timeout));
        let hosts = Hosts::new(hosts, issuer);
        let pool = database.wrap(BuiltIn::new(hosts, limits, self.hooks));
        if let Some(target) = target {
            pool.connections().connector.aim_at(target);
        }
        Ok(pool)
    }

    /// Makes the pool and opens its first connection, so that a wrong password shows at start-up.
    /// As with sqlx, it waits up to the connect timeout for a database that is still starting.
    ///
    /// # Errors
    /// `sqlx::Error::Configuration` if a URL or a setting is wrong, and otherwise the variant that
    /// sqlx gives when it cannot connect. [`BreakerError::find`](crate::BreakerError::find) then
    /// gives the cause.
    pub async fn connect(self) -> sqlx::Result<GuardedPool<DB>> {
        let pool = self
            .build()
            .map_err(|error| sqlx::Error::Configuration(error.into()))?;
        let patient = pool
            .wait_for_recovery()
            .deadline(pool.pool().limits().connect_timeout);
        patient.lease(patient.origin(|| Kind::Nobody)).await?;
        Ok(pool)
    }
}

/// The hosts of all the URLs, and the sort of host that they ask for.
fn combine<DB: Engine>(
    addresses: Vec<Result<Address<DB>, ConfigError>>,
) -> Result<(Vec<Options<DB>>, Option<Target>), ConfigError> {
    let (mut hosts, mut target) = (Vec::new(), None);
    for address in addresses {
        let address = address?;
        if address
            .target
            .is_some_and(|it| *target.get_or_insert(it) != it)
        {
            return Err(invalid("the URLs differ in target_session_attrs"));
        }
        hosts.extend(address.hosts);
    }
    ConfigError::unless_within("number of URLs", hosts.len(), 1..=MAX_HOSTS)?;
    Ok((hosts, target))
}

impl<DB: Engine> fmt::Debug for GuardedPoolBuilder<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GuardedPoolBuilder")
            .field("name", &self.name)
            .finish_non_exhaustive()
    }
}
