//! PostgreSQL's `COPY` on the built-in pool.

use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use sqlx::{
    Postgres,
    pool::PoolConnection,
    postgres::{PgCopyIn, PgPoolCopyExt},
};
use sqlx_core::bytes::Bytes;
use tokio::sync::{mpsc, oneshot};

use super::{built_in::GuardedPool, lent};
use crate::{
    cause::{Cause, CauseKind},
    database::{rules::kinds::Kind, vitals::spawn},
    effects,
    error::BreakerError,
};

/// How many rows are read ahead of the caller.
const READ_AHEAD: usize = 32;

/// Getting the connection is guarded. The `COPY` itself has no deadline.
impl PgPoolCopyExt for GuardedPool<Postgres> {
    async fn copy_in_raw<'a>(
        &'a self,
        statement: &'a str,
    ) -> sqlx::Result<PgCopyIn<PoolConnection<Postgres>>> {
        if self.transaction.read_only {
            let cause = Cause::new(
                CauseKind::Misconfigured,
                "a read-only handle cannot copy in",
            );
            return Err(BreakerError::Unavailable(cause).into());
        }
        let origin = self.origin(|| Kind::of_statement(statement));
        let statement = statement.to_owned();
        lent::through_pool(self, origin, |carrier| {
            effects::note();
            async move { carrier.copy_in_raw(&statement).await }
        })
        .await
    }

    async fn copy_out_raw<'a>(
        &'a self,
        statement: &'a str,
    ) -> sqlx::Result<BoxStream<'static, sqlx::Result<Bytes>>> {
        let mut connection = self
            .hold(self.origin(|| Kind::of_statement(statement)))
            .await?;
        if !self.transaction.read_only {
            effects::note();
        }
        let (statement, (start, started)) = (statement.to_owned(), oneshot::channel());
        // The statement may write, and the driver loses its place if it is dropped half-way. So a
        // task reads it to its end, whether or not the caller stays.
        spawn(async move {
            let (sender, receiver) = mpsc::channel(READ_AHEAD);
            let error = match connection.copy_out_raw(&statement).await {
                Err(error) => error,
                Ok(mut rows) => {
                    drop(start.send(Ok(receiver)));
                    while let Some(row) = rows.next().await {
                        let _ = sender.send(Some(row)).await;
                    }
                    return drop(sender.send(None).await);
                }
            };
            // After an error at the start, the driver leaves a message unread.
            connection.into_grant().close(false);
            drop(start.send(Err(error)));
        });
        let mut receiver = started.await.map_err(|_| sqlx::Error::WorkerCrashed)??;
        let rows = stream::poll_fn(move |cx| {
            // A task that has gone without marking the end must not pass for a complete copy.
            receiver
                .poll_recv(cx)
                .map(|row| row.unwrap_or(Some(Err(sqlx::Error::WorkerCrashed))))
        });
        Ok(rows.fuse().boxed())
    }
}
