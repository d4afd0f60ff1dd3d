use std::{
    any::Any,
    error::Error as StdError,
    fmt,
    ops::Deref,
    panic::Location,
    sync::{Arc, Mutex, OnceLock, atomic::Ordering::Relaxed},
};

use super::{
    acquire::Origin,
    backend::{Backend, Connection, DatabasePool},
    call::{Call, Intent},
    call_error::CallError,
    experience::Experience,
    label::Label,
    lease::Lease,
    monitor,
    pool::Pool,
    rules::{kinds::Kind, timing::FORMER_POOL_KEPT},
    vitals::{Overrides, Vitals},
};
use crate::{
    breaker::{CircuitBreaker, lock},
    circuit::{CircuitBreakerConfig, Millis, Outcome},
    error::{ConfigError, Error},
    retry::CallOptions,
};

/// Guards one database, reached through a pool that the application already has.
///
/// It dereferences to its [`CircuitBreaker`], for `state()`, `metrics()`, `subscribe()` and the
/// rest. Clones share their state.
///
/// ```
/// # use db_circuit_breaker::*;
/// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> Result<(), BoxError> {
/// let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
/// let breaker = DatabaseCircuitBreaker::new("orders", CircuitBreakerConfig::for_database())?;
/// let db = breaker.wrap(pool);
///
/// let one: i64 = sqlx::query_scalar("SELECT 1").fetch_one(&db).await?;
/// assert_eq!((one, breaker.state()), (1, CircuitState::Closed));
/// # Ok(()) }
/// # #[cfg(not(feature = "sqlite"))] fn main() {}
/// ```
#[derive(Clone)]
pub struct DatabaseCircuitBreaker(Arc<Shared>);

struct Shared {
    breaker: CircuitBreaker,
    overrides: Arc<Overrides>,
    /// The core of each backend that is in use, by the backend's id. The latest is last.
    cores: Mutex<Vec<(usize, Arc<dyn AnyCore>)>>,
}

trait AnyCore: Any + Send + Sync {
    fn unused_for(&self) -> Millis;
}

impl<C: Connection> AnyCore for Core<C> {
    fn unused_for(&self) -> Millis {
        self.pool.unused_for()
    }
}

/// The state that is kept for one backend.
pub(super) struct Core<C: Connection> {
    pub pool: Arc<Pool<C>>,
    pub experience: Experience,
    /// What the driver's adapter keeps for the pool.
    extension: OnceLock<Box<dyn Any + Send + Sync>>,
}

impl<C: Connection> Core<C> {
    #[allow(dead_code, reason = "not every adapter keeps anything")]
    pub fn extension<T: Any + Default + Send + Sync>(&self) -> &T {
        let extension = self.extension.get_or_init(|| Box::new(T::default()));
        extension.downcast_ref().expect("an adapter keeps one type")
    }
}

impl DatabaseCircuitBreaker {
    /// Makes a breaker whose circuit is closed. Make one for each pool, and keep it.
    ///
    /// # Errors
    /// As [`CircuitBreaker::new`].
    pub fn new(name: impl AsRef<str>, config: CircuitBreakerConfig) -> Result<Self, ConfigError> {
        CircuitBreaker::new(name, config).map(Self::from)
    }

    /// Runs `work` on a connection from `pool`, as [`Guarded::execute`](crate::Guarded::execute) does.
    ///
    /// ```
    /// # use db_circuit_breaker::*;
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> Result<(), BoxError> {
    /// let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
    /// let breaker = DatabaseCircuitBreaker::new("orders", CircuitBreakerConfig::for_database())?;
    /// let sum: i64 = breaker
    ///     .execute(&pool, async |c| sqlx::query_scalar("SELECT 1 + 2").fetch_one(c).await)
    ///     .await?;
    /// assert_eq!(sum, 3);
    /// # Ok(()) }
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// ```
    #[track_caller]
    pub fn execute<P: DatabasePool, T, E: CallError<K>, K>(
        &self,
        pool: &P,
        work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<T, E>,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        let (site, core) = (Location::caller(), self.core(pool));
        async move {
            let call = Call {
                pool: &core.pool,
                experience: &core.experience,
                options: CallOptions::default(),
                origin: Origin {
                    kind: Kind::of_site(site),
                    is_background: false,
                    label: Label::default(),
                },
                site,
                is_read_only: false,
            };
            call.run(Intent::Once, once(work)).await
        }
    }

    /// Overrides what errors count as. `classify` sees the driver's errors and the closure's own,
    /// and returns `None` to leave one to the built-in rules. What it calls a failure counts
    /// towards `failure_threshold`, even while the database answers its probes.
    ///
    /// ```
    /// # use db_circuit_breaker::*;
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> Result<(), BoxError> {
    /// let pool = sqlx::SqlitePool::connect("sqlite::memory:").await?;
    /// let breaker = DatabaseCircuitBreaker::new("orders", CircuitBreakerConfig::for_database())?;
    /// breaker.classify_with(|error| {
    ///     error.to_string().contains("no such table").then_some(Outcome::Failure)
    /// });
    ///
    /// let query = sqlx::query("SELECT * FROM missing");
    /// assert!(breaker.execute(&pool, async |c| query.execute(c).await).await.is_err());
    /// assert_eq!(breaker.metrics().failures, 1);
    /// # Ok(()) }
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// ```
    pub fn classify_with(
        &self,
        classify: impl Fn(&(dyn StdError + 'static)) -> Option<Outcome> + Send + Sync + 'static,
    ) {
        self.0
            .overrides
            .classifier
            .store(Some(Arc::new(Box::new(classify))));
    }

    /// Declares that the database is a replica, so that a refused write does not raise SVC004 or
    /// start a search for a writable server.
    pub fn expect_read_only(&self) {
        self.0.overrides.is_replica.store(true, Relaxed);
    }

    /// Finds or makes the core for `backend`, whose monitor then judges the database.
    pub(super) fn core<P: Backend + Clone>(&self, backend: &P) -> Arc<Core<P::Connection>> {
        let (id, mut cores) = (backend.id(), lock(&self.0.cores));
        // A core keeps its backend alive, so the core of a pool that was replaced must be dropped.
        let is_former = |(known, core): &mut (usize, Arc<dyn AnyCore>)| {
            *known != id && Arc::strong_count(core) == 1 && core.unused_for() >= FORMER_POOL_KEPT
        };
        let _former: Vec<_> = cores.extract_if(.., is_former).collect();
        let found = cores.iter().enumerate().find_map(|(index, (known, core))| {
            let core: Arc<dyn Any + Send + Sync> = (*known == id).then(|| core.clone())?;
            Some((index, core.downcast::<Core<P::Connection>>().ok()?))
        });
        let core = match found {
            Some((index, core)) if index + 1 == cores.len() => return core,
            Some((index, core)) => {
                cores.remove(index);
                core
            }
            None => {
                let vitals = Vitals::new(self.0.breaker.clone(), self.0.overrides.clone());
                let pool = Pool::new(backend.clone(), vitals, monitor::start);
                Arc::new(Core {
                    pool,
                    experience: Experience::default(),
                    extension: OnceLock::new(),
                })
            }
        };
        cores.push((id, core.clone()));
        monitor::install(&core.pool);
        self.show_pool(Arc::<Pool<_>>::downgrade(&core.pool));
        core
    }
}

/// Turns `work` into the closure factory that a call takes, for a call with only one attempt.
pub(super) fn once<W>(work: W) -> impl FnMut() -> W {
    let mut work = Some(work);
    move || work.take().expect("the call is never run again")
}

/// Guards a database with a breaker from elsewhere, such as a manager's.
impl From<CircuitBreaker> for DatabaseCircuitBreaker {
    fn from(breaker: CircuitBreaker) -> Self {
        Self(Arc::new(Shared {
            breaker,
            overrides: Arc::default(),
            cores: Mutex::default(),
        }))
    }
}

impl Deref for DatabaseCircuitBreaker {
    type Target = CircuitBreaker;

    fn deref(&self) -> &CircuitBreaker {
        &self.0.breaker
    }
}

impl AsRef<CircuitBreaker> for DatabaseCircuitBreaker {
    fn as_ref(&self) -> &CircuitBreaker {
        self
    }
}

impl fmt::Debug for DatabaseCircuitBreaker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("DatabaseCircuitBreaker")
            .field(&self.0.breaker)
            .finish()
    }
}
