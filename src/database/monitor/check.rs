//! The monitor as the breaker sees it, and the health check that is run on request.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use async_trait::async_trait;

use crate::{
    breaker::{HealthCheck, Monitor},
    cause::{Cause, CauseKind},
    circuit::millis,
    database::{
        backend::{Connection, Purpose, is_local, probe},
        pool::{Pool, hang_up},
        rules::timing::SILENCE,
    },
    error::BoxError,
};

pub struct Handle<C: Connection>(pub Weak<Pool<C>>);

impl<C: Connection> Monitor for Handle<C> {
    fn suspect(&self) {
        if let Some(pool) = self.0.upgrade() {
            pool.vitals.suspect();
            pool.rouse();
        }
    }

    fn wake(&self) {
        self.0.upgrade().inspect(Pool::rouse);
    }
}

#[async_trait]
impl<C: Connection> HealthCheck for Handle<C> {
    async fn check(&self) -> Result<(), BoxError> {
        let pool = self
            .0
            .upgrade()
            .ok_or_else(|| Cause::new(CauseKind::Closed, "the pool was dropped"))?;
        let is_only_turned_away = |cause: &Cause| {
            cause.kind().is_turned_away() && (is_local::<C>() || pool.has_connections())
        };
        match log_in_and_probe(&pool).await {
            Err(cause) if !is_only_turned_away(&cause) => Err(cause.into()),
            _ => Ok(()),
        }
    }

    fn time_limit(&self) -> Option<Duration> {
        let pool = self.0.upgrade()?;
        let least = pool
            .vitals
            .breaker
            .settings()
            .probe_timeout
            .map_or(SILENCE, millis);
        Some(Duration::from_millis(least.max(2 * pool.login_time())))
    }
}

async fn log_in_and_probe<C: Connection>(pool: &Arc<Pool<C>>) -> Result<(), Cause> {
    let mut connection = loop {
        let epoch = pool.vitals.epoch();
        match pool.connector.log_in(Purpose::Probe).await {
            Err(_) if epoch != pool.vitals.epoch() => {}
            result => break result?,
        }
    };
    let result = probe(&mut connection, Purpose::Probe).await;
    hang_up(connection).await;
    result.map_err(|fault| fault.cause)
}
