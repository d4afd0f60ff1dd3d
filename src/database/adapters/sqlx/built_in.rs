//! The built-in pool: this crate's own pool of sqlx connections, at one round trip for a query.

use std::{
    fmt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use tokio::time::Instant;

use super::{
    connection::{History, Sqlx},
    driver::{Engine, fault, host},
    hooks::Hooks,
    hosts::Hosts,
};
use crate::{
    cause::{Cause, CauseKind},
    database::{
        backend::{Backend, FaultKind, Hook, Limits, PoolConnectionMetadata, Purpose},
        guarded::Guarded,
    },
};

/// A pool with a breaker built in, which stands in for `sqlx::Pool`.
///
/// `&GuardedPool` is an `sqlx::Executor` and an `sqlx::Acquire`, so `query!`, row streams,
/// `begin()`, `acquire()` and `migrate!` work as before. See [`Guarded`] for the rest.
pub type GuardedPool<DB> = Guarded<BuiltIn<DB>>;

/// Where the connections of a [`GuardedPool`] come from.
pub struct BuiltIn<DB: Engine>(Arc<Settings<DB>>);

struct Settings<DB: Engine> {
    hosts: Hosts<DB>,
    limits: Limits,
    hooks: Hooks<DB>,
    /// It takes the place of the one in `limits`.
    max_size: AtomicUsize,
    evictions: AtomicU64,
}

impl<DB: Engine> BuiltIn<DB> {
    pub(super) fn new(hosts: Hosts<DB>, limits: Limits, hooks: Hooks<DB>) -> Self {
        Self(Arc::new(Settings {
            hosts,
            limits,
            hooks,
            max_size: limits.max_size.into(),
            evictions: 0.into(),
        }))
    }

    pub(super) fn hooks(&self) -> &Hooks<DB> {
        &self.0.hooks
    }

    pub(super) fn set_max_size(&self, max_size: usize) {
        self.0.max_size.store(max_size, Relaxed);
    }

    pub(super) fn note_eviction(&self) {
        self.0.evictions.fetch_add(1, Relaxed);
    }

    pub(super) fn evictions(&self) -> u64 {
        self.0.evictions.load(Relaxed)
    }

    pub(super) fn hosts(&self) -> &Hosts<DB> {
        &self.0.hosts
    }
}

#[async_trait]
impl<DB: Engine> Backend for BuiltIn<DB> {
    type Connection = Sqlx<DB>;

    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    async fn connect(&self, host: usize, purpose: Purpose) -> Result<Sqlx<DB>, Cause> {
        let evictions = self.evictions();
        let mut connection = self.hosts().connect(host, purpose).await?;
        connection.history = Some(History {
            opened_at: Instant::now(),
            evictions,
            has_been_lent: false,
        });
        Ok(connection)
    }

    fn awaits_credentials(&self, host: usize) -> bool {
        self.hosts().login(host).awaits_callback()
    }

    async fn set_up(&self, connection: &mut Sqlx<DB>) -> Result<(), Cause> {
        let set_up = async {
            // This is ahead of the hook, which may want SQLite's one commit hook for itself.
            connection.switches = DB::install_switches(connection.driver()).await?;
            match &self.0.hooks.after_connect {
                Some(hook) => hook(connection.driver(), PoolConnectionMetadata::default()).await,
                None => Ok(()),
            }
        };
        set_up.await.map_err(|error| {
            let cause = Cause::of(CauseKind::ConnectionLost, &error);
            match fault::<DB>(&error) {
                FaultKind::Lost | FaultKind::SessionEnded => cause,
                _ => {
                    tracing::warn!(target: "db_circuit_breaker", %cause, "after_connect failed");
                    let text = format_args!("after_connect failed: {cause}");
                    Cause::of_hook(CauseKind::Misconfigured, text)
                }
            }
        })
    }

    fn has_hook(&self, hook: Hook) -> bool {
        self.hooks().has(hook)
    }

    async fn run_hook(
        &self,
        hook: Hook,
        connection: &mut Sqlx<DB>,
        idle_for: Duration,
    ) -> sqlx::Result<bool> {
        self.hooks().run(hook, connection, idle_for).await
    }

    fn is_evicted(&self, connection: &Sqlx<DB>) -> bool {
        (connection.history).is_some_and(|history| history.evictions != self.evictions())
    }

    fn give_up_slot(&self) {
        let smaller = |size| (size > 1).then(|| size - 1);
        let _ = self.0.max_size.try_update(Relaxed, Relaxed, smaller);
    }

    fn limits(&self) -> Limits {
        let max_size = self.0.max_size.load(Relaxed);
        self.hosts().limits(Limits {
            max_size,
            min_size: self.0.limits.min_size.min(max_size),
            acquire_timeout: self.hooks().acquire_timeout,
            ..self.0.limits
        })
    }

    fn host(&self, index: usize) -> Option<String> {
        Some(host::<DB>(&self.hosts().options(index)))
    }

    fn file(&self) -> Option<PathBuf> {
        DB::address(&self.hosts().options(0)).left().map(Into::into)
    }
}

impl<DB: Engine> Clone for BuiltIn<DB> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<DB: Engine> fmt::Debug for BuiltIn<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BuiltIn").field(&self.limits()).finish()
    }
}
