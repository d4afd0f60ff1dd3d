//! Lends a connection of the built-in pool to sqlx's own `Transaction`.
//!
//! The lease is kept until sqlx has returned the connection to its [carrier](super::carrier).

use std::pin::pin;

use sqlx::{AssertSqlSafe, SqlSafeStr, pool::PoolConnection};

use super::{
    built_in::GuardedPool, carrier::Carrier, connection::Sqlx, driver::Engine, executor::Conn,
    socket::Socket,
};
use crate::{
    cause::{Cause, CauseKind},
    database::{
        acquire::Origin,
        backend::FaultKind,
        rules::{
            fault::Fault,
            session::{Session, Wear},
        },
        transaction::forbid_writes,
        vitals::spawn,
        watch::Cut,
    },
    effects,
    retry::Attempts,
};

/// Gets a connection that can be lent. The rare one that was opened with no carrier is replaced.
async fn lease<DB: Engine>(
    pool: &GuardedPool<DB>,
    origin: Origin,
) -> sqlx::Result<(Conn<DB>, Carrier<DB>)> {
    let mut attempts = Attempts::new(pool.breaker(), pool.options);
    loop {
        let lease = pool.lease_within(&mut attempts, origin).await?;
        match lease.grant().pooled().connection.carrier.clone() {
            Some(carrier) => return Ok((lease, carrier)),
            None => lease.session(|session| session.wear = Wear::Stale),
        }
    }
}

pub async fn begin<DB: Engine>(
    pool: &GuardedPool<DB>,
    origin: Origin,
) -> sqlx::Result<sqlx::Transaction<'static, DB>> {
    let (statement, read_only) = (pool.begin_statement(), pool.transaction.read_only);
    let (mut lease, carrier) = lease(pool, origin).await?;
    let (tracker, timer) = (lease.tracker().clone(), lease.next_timer());
    let begin = pin!(async move {
        if read_only {
            forbid_writes(&mut lease, DB::DIALECT).await?;
        }
        let (connection, loan) = lend(lease);
        spawn(take_back(loan, carrier));
        sqlx::Transaction::begin(connection, Some(AssertSqlSafe(statement).into_sql_str())).await
    });
    timer
        .supervise(&tracker, begin)
        .await
        .unwrap_or_else(not_applied)
        // Its commit cannot be seen, and its lease ends in another task.
        .inspect(|_| {
            if !read_only {
                effects::note();
            }
        })
}

/// Runs `work`, which starts by taking a connection from the `sqlx::Pool` that it is given.
#[cfg(feature = "postgres")]
pub async fn through_pool<
    DB: Engine,
    T: Send + 'static,
    F: Future<Output = sqlx::Result<T>> + Send + 'static,
>(
    pool: &GuardedPool<DB>,
    origin: Origin,
    work: impl FnOnce(sqlx::Pool<DB>) -> F,
) -> sqlx::Result<T> {
    let (mut lease, carrier) = lease(pool, origin).await?;
    let (tracker, timer) = (lease.tracker().clone(), lease.next_timer());
    let (pool, released) = (carrier.pool.clone(), carrier.released.clone());
    let shelve = pin!(async move {
        let (mut connection, loan) = lend(lease);
        connection.return_to_pool().await;
        // That was not the release which ends the loan.
        released.notified().await;
        Ok(loan)
    });
    let loan = (timer.supervise(&tracker, shelve).await).unwrap_or_else(not_applied)?;
    if pool.num_idle() == 0 {
        return Err(crate::error::BreakerError::Unavailable(not_returned()).into());
    }
    spawn(take_back(loan, carrier));
    // Dropped half-way, it could leave the server waiting for data that never comes.
    let ended = tokio::spawn(work(pool)).await;
    ended.unwrap_or(Err(sqlx::Error::WorkerCrashed))
}

/// Nothing of the caller's has been sent.
fn not_applied<T>(cut: Cut) -> sqlx::Result<T> {
    Err(cut.into_error(&Session::default()).into())
}

fn lend<DB: Engine>(mut lease: Conn<DB>) -> (PoolConnection<DB>, Loan<DB>) {
    lease.report.permit = None;
    let socket = lease.grant_mut().parts().0.take_socket();
    let Ok(connection) = socket.into_pooled() else {
        unreachable!("it has a carrier")
    };
    (connection, Loan(Some(lease)))
}

fn not_returned() -> Cause {
    Cause::new(
        CauseKind::ConnectionLost,
        "sqlx did not return the connection",
    )
}

/// A lease without its socket. If it ends like that, the connection counts as lost.
struct Loan<DB: Engine>(Option<Conn<DB>>);

impl<DB: Engine> Drop for Loan<DB> {
    fn drop(&mut self) {
        if let Some(lease) = self.0.take() {
            lease.tracker().note_fault(Fault {
                kind: FaultKind::Lost,
                cause: not_returned(),
            });
        }
    }
}

async fn take_back<DB: Engine>(mut loan: Loan<DB>, carrier: Carrier<DB>) {
    let Some(lease) = &mut loan.0 else { return };
    lease.session(Session::expose);
    let (connection, tracker) = lease.grant_mut().parts();
    carrier.released.notified().await;
    let acquire = tracker.request::<Sqlx<DB>, _>(carrier.pool.acquire());
    let acquired = tracker.unless_halted(pin!(acquire)).await;
    if let Some(Ok(returned)) = acquired {
        connection.put_socket(Socket::pooled(returned));
        drop(loan.0.take());
    }
}
