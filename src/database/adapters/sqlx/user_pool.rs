//! The application's own `sqlx::Pool`.

use async_trait::async_trait;
use sqlx::Pool;

use super::{
    connection::Sqlx,
    driver::{Engine, host, refusal},
    socket::Socket,
};
use crate::{
    cause::Cause,
    database::backend::{Backend, Limits, PoolStatus, Purpose},
};

#[async_trait]
impl<DB: Engine> Backend for Pool<DB> {
    type Connection = Sqlx<DB>;

    fn id(&self) -> usize {
        std::ptr::from_ref(self.options()).addr()
    }

    async fn connect(&self, _: usize, purpose: Purpose) -> Result<Sqlx<DB>, Cause> {
        Sqlx::<DB>::connect(&self.connect_options(), purpose).await
    }

    fn limits(&self) -> Limits {
        let limits = Limits::default();
        Limits {
            connect_timeout: limits
                .connect_timeout
                .max(self.options().get_acquire_timeout()),
            ..limits
        }
    }

    fn status(&self) -> Option<PoolStatus> {
        let max_size = self.options().get_max_connections() as usize;
        Some(PoolStatus::new(
            max_size,
            self.size() as usize,
            self.num_idle(),
        ))
    }

    async fn get(&self) -> Result<Sqlx<DB>, Cause> {
        loop {
            match self.acquire().await {
                Ok(connection) => return Ok(Sqlx::new(Socket::pooled(connection))),
                // It hides its cause. The probe finds that, and the deadline ends the wait.
                Err(sqlx::Error::PoolTimedOut) => {}
                Err(error) => {
                    return Err(
                        refusal::<DB>(&error, &self.connect_options()).with_driver_error(error)
                    );
                }
            }
        }
    }

    fn discard_idle(&self) {
        // It is bounded, since a pool with a minimum size refills itself.
        for connection in (0..self.num_idle()).map_while(|_| self.try_acquire()) {
            drop(connection.detach());
        }
    }

    fn host(&self, _: usize) -> Option<String> {
        Some(host::<DB>(&self.connect_options()))
    }

    fn file(&self) -> Option<std::path::PathBuf> {
        DB::address(&self.connect_options()).left().map(Into::into)
    }
}
