//! An `sqlx::Pool` around one connection of the built-in pool.
//!
//! sqlx's `Transaction` and `PgCopyIn` can own only a connection that one of its pools has opened. So
//! each connection is opened by a pool of its own, its *carrier*, and can be lent with no further login.

use std::{io::ErrorKind, pin::pin, sync::Arc, time::Duration};

use futures_util::future::poll_immediate;
use sqlx::pool::{PoolConnection, PoolOptions};
use tokio::{sync::Notify, task::coop::unconstrained};

use super::driver::{Engine, Options};

/// The built-in pool keeps the time itself.
const NO_LIMIT: Duration = Duration::from_secs(u32::MAX as u64);

pub struct Carrier<DB: Engine> {
    /// It cannot log in again, so whatever it gives is the same connection.
    pub pool: sqlx::Pool<DB>,
    /// Rung when a borrower has let go, and sqlx is about to ping the connection.
    pub released: Arc<Notify>,
}

impl<DB: Engine> Clone for Carrier<DB> {
    fn clone(&self) -> Self {
        Self {
            pool: self.pool.clone(),
            released: self.released.clone(),
        }
    }
}

impl<DB: Engine> Carrier<DB> {
    /// Logs in once. `None` if that met an error which sqlx's pool keeps to itself, such as a full server.
    pub async fn log_in(options: &Options<DB>) -> sqlx::Result<Option<(Self, PoolConnection<DB>)>> {
        let released = Arc::new(Notify::new());
        let on_release = released.clone();
        let pool = PoolOptions::<DB>::new()
            .max_connections(1)
            .idle_timeout(None)
            .max_lifetime(None)
            .acquire_timeout(NO_LIMIT)
            .acquire_slow_threshold(NO_LIMIT)
            .test_before_acquire(false)
            .after_release(move |_, _| {
                on_release.notify_one();
                Box::pin(async { Ok(true) })
            })
            .connect_lazy_with(options.clone());
        // The first poll takes the options. After such an error the pool tries again with the next.
        let mut login = pin!(pool.acquire());
        let early = unconstrained(poll_immediate(&mut login)).await;
        pool.set_connect_options(DB::dead_end());
        let ended = match early {
            Some(ended) => ended,
            None => login.await,
        };
        match ended {
            Ok(connection) => Ok(Some((Self { pool, released }, connection))),
            Err(sqlx::Error::Io(error))
                if matches!(
                    error.kind(),
                    ErrorKind::InvalidInput | ErrorKind::Unsupported
                ) =>
            {
                Ok(None)
            }
            Err(error) => Err(error),
        }
    }
}
