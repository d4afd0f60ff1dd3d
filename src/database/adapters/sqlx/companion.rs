//! A real `sqlx::Pool` that is kept on the host, and on the credentials, of a built-in pool.
//!
//! sqlx has no hook ahead of a login, so its options are replaced whenever they may have changed.

use std::{
    any::Any,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

use sqlx::{Connection as _, pool::PoolOptions};
use tokio::{
    sync::oneshot,
    time::{Instant, MissedTickBehavior, interval},
};

use super::{
    built_in::{BuiltIn, GuardedPool},
    connection::Sqlx,
    credentials::Login,
    driver::Engine,
};
use crate::{
    breaker::lock,
    database::{
        backend::{Backend, PoolConnectionMetadata, Purpose},
        pool::{Pool, hang_up},
        rules::{
            kinds::Kind,
            timing::{COMPANION_PROBE_GAP, COMPANION_RENEWAL_GAP},
        },
        vitals::spawn,
    },
    error::BreakerError,
};

struct Companion<DB: Engine> {
    pool: sqlx::Pool<DB>,
    leader: Arc<Pool<Sqlx<DB>>>,
    backend: BuiltIn<DB>,
    /// The present era, and when that was seen to change. Older connections are stale.
    era: Mutex<(Era, Option<Instant>)>,
    /// Where sqlx's options come from, and when that took the place of another.
    source: Mutex<(Arc<Login<DB>>, Option<Instant>)>,
}

/// The leader's epoch, and its count of evictions.
type Era = (u64, u64);

/// What the guarded pool keeps. Dropping it ends the task that follows.
struct Handle<DB: Engine> {
    companion: Arc<Companion<DB>>,
    _stop: oneshot::Sender<()>,
}

impl<DB: Engine> GuardedPool<DB> {
    /// A real `sqlx::Pool`, for a library that demands one. Every call returns the same pool.
    ///
    /// It has up to `max_size` connections of its own, and runs the three hooks on them. It follows
    /// this pool's host, credentials and evictions for as long as a clone of this pool is alive, and is closed
    /// when this pool is. **Its calls are not guarded**: they have no breaker, deadline or retry.
    ///
    /// This waits for the [`credentials`](crate::GuardedPoolBuilder::credentials) callback, but not
    /// for a server.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> sqlx::Result<()> {
    /// # #[cfg(feature = "sqlite")] {
    /// # use db_circuit_breaker::GuardedPool;
    /// let db = GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// let plain: sqlx::SqlitePool = db.sqlx_pool().await;
    /// sqlx::raw_sql("CREATE TABLE jobs AS SELECT 7 AS id").execute(&plain).await?;
    /// let id: i64 = sqlx::query_scalar("SELECT id FROM jobs").fetch_one(&db).await?;
    /// assert_eq!(id, 7);
    /// # } Ok(()) }
    /// ```
    pub async fn sqlx_pool(&self) -> sqlx::Pool<DB> {
        if DB::DIALECT.is_local && !self.connections().has_connections() {
            // An in-memory database ends with its last connection, and only ours are kept for good.
            let _ = self.lease(self.origin(|| Kind::Nobody)).await;
        }
        let handle = self
            .companion()
            .get_or_init(|| Box::new(self.start_companion()));
        let companion = companion_in::<DB>(&**handle).clone();
        companion.refresh().await;
        companion.pool.clone()
    }

    pub(super) fn update_companion(&self) {
        if let Some(handle) = self.companion().get() {
            let companion = companion_in::<DB>(&**handle).clone();
            // Until the callback has seen the new options, they lack their credentials.
            if companion.backend.hosts().has_callback() {
                spawn(async move { companion.refresh().await });
            } else {
                companion.copy_options(&companion.login());
            }
        }
    }

    pub(super) async fn close_companion(&self) {
        if let Some(handle) = self.companion().get() {
            companion_in::<DB>(&**handle).pool.close().await;
        }
    }

    fn start_companion(&self) -> Handle<DB> {
        let host = self.connections().connector.current_host();
        let login = self.pool().hosts().login(host);
        let era = (self.connections().vitals.epoch(), self.pool().evictions());
        let companion = Arc::new_cyclic(|weak| Companion {
            pool: pool_options(self.pool(), weak).connect_lazy_with(login.options()),
            leader: self.connections().clone(),
            backend: self.pool().clone(),
            era: Mutex::new((era, None)),
            source: Mutex::new((login, None)),
        });
        let (_stop, stopped) = oneshot::channel();
        let follower = companion.clone();
        spawn(async move {
            tokio::select! {
                biased;
                () = follower.leader.close_event() => {}
                _ = stopped => return,
                () = follower.pool.close_event() => return,
                () = follower.follow() => {}
            }
            // This waits for connections that a library may hold for ever.
            let pool = follower.pool.clone();
            drop(follower);
            pool.close().await;
        });
        Handle { companion, _stop }
    }
}

fn companion_in<DB: Engine>(handle: &(dyn Any + Send + Sync)) -> &Arc<Companion<DB>> {
    let handle = handle.downcast_ref::<Handle<DB>>();
    &handle.expect("only this module fills it").companion
}

fn pool_options<DB: Engine>(backend: &BuiltIn<DB>, weak: &Weak<Companion<DB>>) -> PoolOptions<DB> {
    let (limits, hooks) = (backend.limits(), backend.hooks().clone());
    let (hook, before_acquire, after_release) = (
        hooks.after_connect,
        hooks.before_acquire,
        hooks.after_release,
    );
    let metadata = |about: sqlx::pool::PoolConnectionMetadata| PoolConnectionMetadata {
        age: about.age,
        idle_for: about.idle_for,
    };
    let before_first_use = before_acquire.clone();
    let (on_connect, on_acquire, on_release) = (weak.clone(), weak.clone(), weak.clone());
    PoolOptions::<DB>::new()
        .max_connections(u32::try_from(limits.max_size).unwrap_or(u32::MAX))
        .idle_timeout(limits.idle_timeout)
        .max_lifetime(limits.max_lifetime)
        // sqlx would ping ahead of the hook, and wait in vain for a silent host that has been left.
        .test_before_acquire(false)
        .after_connect(move |connection, _| {
            let (companion, hook) = (on_connect.upgrade(), hook.clone());
            let before_first_use = before_first_use.clone();
            Box::pin(async move {
                let era = match &companion {
                    Some(companion) => Some(companion.vet(connection).await?),
                    None => None,
                };
                if let Some(hook) = hook {
                    hook(connection, PoolConnectionMetadata::default()).await?;
                }
                // sqlx logs in within its caller's task, and skips `before_acquire` then.
                if let Some(hook) = before_first_use {
                    hook(connection, PoolConnectionMetadata::default()).await?;
                }
                if era != companion.map(|companion| companion.note_era().0) {
                    return Err(sqlx::Error::Protocol("the connection is stale".into()));
                }
                Ok(())
            })
        })
        .before_acquire(move |connection, about| {
            let (companion, hook) = (on_acquire.upgrade(), before_acquire.clone());
            let is_stale = companion.as_ref().is_some_and(|it| it.is_stale(about.age));
            Box::pin(async move {
                let is_usable = !is_stale && connection.ping().await.is_ok();
                // A login comes next.
                if let Some(companion) = companion.filter(|_| !is_usable) {
                    companion.refresh().await;
                }
                match hook.filter(|_| is_usable) {
                    Some(hook) => hook(connection, metadata(about)).await,
                    None => Ok(is_usable),
                }
            })
        })
        .after_release(move |connection, about| {
            let is_stale = on_release
                .upgrade()
                .is_some_and(|it| it.is_stale(about.age));
            match after_release.as_ref().filter(|_| !is_stale) {
                Some(hook) => hook(connection, metadata(about)),
                None => Box::pin(async move { Ok(!is_stale) }),
            }
        })
}

impl<DB: Engine> Companion<DB> {
    fn note_era(&self) -> (Era, Option<Instant>) {
        let mut seen = lock(&self.era);
        let era = (self.leader.vitals.epoch(), self.backend.evictions());
        if seen.0 != era {
            *seen = (era, Some(Instant::now()));
        }
        *seen
    }

    fn is_stale(&self, age: Duration) -> bool {
        self.note_era().1.is_some_and(|at| age >= at.elapsed())
    }

    fn login(&self) -> Arc<Login<DB>> {
        let host = self.leader.connector.current_host();
        self.backend.hosts().login(host)
    }

    /// Gives sqlx the options of `login`, and says whether that is still the one to use.
    fn copy_options(&self, login: &Arc<Login<DB>>) -> bool {
        // Under a lock, so that older options cannot overwrite newer ones.
        let mut source = lock(&self.source);
        let is_present = Arc::ptr_eq(login, &self.login());
        if is_present {
            self.pool.set_connect_options(login.options());
            if !Arc::ptr_eq(login, &source.0) {
                *source = (login.clone(), Some(Instant::now()));
            }
        }
        is_present
    }

    async fn refresh(&self) {
        loop {
            let login = self.login();
            login.refresh().await;
            if self.copy_options(&login) {
                return;
            }
        }
    }

    /// Whether a login of sqlx's that ends now may have begun with options that have been replaced.
    /// sqlx does not tell when it began, but gives up on it after the acquire timeout.
    fn may_be_superseded(&self) -> bool {
        let (source, since) = &*lock(&self.source);
        !Arc::ptr_eq(source, &self.login())
            || since.is_some_and(|at| at.elapsed() < self.pool.options().get_acquire_timeout())
    }

    /// Where the host matters or is in doubt, swaps sqlx's new connection for one that the pool's
    /// rules have accepted. Returns the era that it belongs to.
    async fn vet(&self, connection: &mut DB::Connection) -> sqlx::Result<Era> {
        let (connector, era) = (&self.leader.connector, self.note_era().0);
        if connector.checks_roles() || self.may_be_superseded() {
            let login = self.login();
            let accepted = connector.log_in(Purpose::Calls).await;
            self.copy_options(&login);
            let mut accepted = accepted.map_err(BreakerError::Unavailable)?;
            std::mem::swap(connection, accepted.driver());
            spawn(hang_up(accepted));
        }
        Ok(era)
    }

    /// The leader cannot see this pool's trouble, and may have no calls of its own. So it is made
    /// to look at its hosts.
    async fn follow(&self) {
        let connector = &self.leader.connector;
        let [mut probes, mut renewals] = [COMPANION_PROBE_GAP, COMPANION_RENEWAL_GAP].map(|gap| {
            let mut ticks = interval(gap);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            ticks
        });
        let mut host = connector.current_host();
        loop {
            let news = connector.next_news();
            if std::mem::replace(&mut host, connector.current_host()) != host {
                self.refresh().await;
            }
            let has_several = connector.has_several_hosts();
            tokio::select! {
                () = news => {}
                _ = probes.tick(), if has_several => {
                    self.leader.vitals.suspect();
                    self.leader.rouse();
                }
                _ = renewals.tick(), if has_several || self.backend.hosts().has_callback() => {
                    connector.survey();
                    self.refresh().await;
                }
            }
        }
    }
}
