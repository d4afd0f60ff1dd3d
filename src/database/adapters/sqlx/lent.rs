//! Lends a connection of the built-in pool to sqlx's own `Transaction`.
//!
//! That type can own only a connection of an `sqlx::Pool`. So the connection is moved, once, into a
//! pool of its own, the *carrier*, and its lease is kept until sqlx has returned it there.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, SqlSafeStr,
    pool::{PoolConnection, PoolOptions},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{
    connection::Sqlx,
    credentials::Login,
    driver::{Engine, Options, refusal},
    executor::Conn,
    socket::Socket,
};
use crate::{
    cause::{Cause, CauseKind},
    database::{
        backend::FaultKind,
        pool::no_connection,
        rules::{
            fault::Fault,
            session::{Session, Wear},
            timing::{CARRIER_PATIENCE, GOODBYE},
        },
        transaction::forbid_writes,
        vetting::Vetted,
        vitals::spawn,
        watch::{Cut, Timer},
    },
    effects,
    error::BreakerError,
};

pub struct Carrier<DB: Engine> {
    pool: sqlx::Pool<DB>,
    signals: Arc<Signals>,
}

#[derive(Default)]
struct Signals {
    /// The transaction has ended, and sqlx is about to ping the connection.
    released: Notify,
    /// The carrier has logged in, which after its first time means that it lost the connection.
    has_connected: AtomicBool,
}

/// The carrier's one login is only for the wrapper around it, and that connection is closed at once.
/// On a server with no room for it, it takes the place of the lease's own for one transaction.
async fn move_into_carrier<DB: Engine>(
    mut lease: Conn<DB>,
    options: Options<DB>,
) -> sqlx::Result<Conn<DB>> {
    let signals = Arc::<Signals>::default();
    let (on_connect, on_release) = (signals.clone(), signals.clone());
    let pool = PoolOptions::<DB>::new()
        .max_connections(1)
        .idle_timeout(None)
        .max_lifetime(None)
        .test_before_acquire(false)
        .after_connect(move |_, _| {
            on_connect.has_connected.store(true, Relaxed);
            Box::pin(async { Ok(()) })
        })
        .after_release(move |_, _| {
            on_release.released.notify_one();
            Box::pin(async { Ok(true) })
        })
        .connect_lazy_with(options.clone());
    let mut lease = match wrapper_unless_full(&pool, &options).await? {
        Some(mut wrapper) => {
            let connection = lease.grant_mut().parts().0;
            std::mem::swap(&mut *wrapper, connection.driver());
            let spare = connection.take_socket();
            connection.put_socket(Socket::pooled(wrapper));
            close(*spare).await;
            lease
        }
        None => log_in_anew(lease, &pool).await?,
    };
    signals.has_connected.store(false, Relaxed);
    lease.grant_mut().parts().0.carrier = Some(Carrier { pool, signals });
    Ok(lease)
}

async fn wrapper_unless_full<DB: Engine>(
    carrier: &sqlx::Pool<DB>,
    options: &Options<DB>,
) -> sqlx::Result<Option<PoolConnection<DB>>> {
    let is_full = |error: &sqlx::Error| {
        !DB::DIALECT.is_local
            && refusal::<DB>(error, options).kind() == CauseKind::TooManyConnections
    };
    // sqlx's pool keeps trying a full PostgreSQL, and does not say why.
    let second_opinion = async {
        sleep(CARRIER_PATIENCE).await;
        match options.connect().await {
            Err(error) if is_full(&error) => return,
            Err(_) => {}
            Ok(spare) => close::<DB>(Socket::Own(spare)).await,
        }
        std::future::pending().await
    };
    tokio::select! {
        wrapper = carrier.acquire() => match wrapper {
            Err(error) if is_full(&error) => Ok(None),
            wrapper => wrapper.map(Some),
        },
        () = second_opinion => Ok(None),
    }
}

async fn log_in_anew<DB: Engine>(
    lease: Conn<DB>,
    carrier: &sqlx::Pool<DB>,
) -> sqlx::Result<Conn<DB>> {
    let mut loan = Loan(Some(lease));
    let lease = loan.0.as_mut().expect("it is taken only below");
    // What the pool knows of the session is about to be wrong.
    lease.session(|session| session.wear = Wear::Stale);
    let connector = lease.grant().pool().connector.clone();
    let connection = lease.grant_mut().parts().0;
    close(*connection.take_socket()).await;
    let wrapper = match carrier.acquire().await {
        Ok(wrapper) => wrapper,
        // MySQL frees the place a moment after the socket has closed.
        Err(_) => {
            sleep(GOODBYE).await;
            carrier.acquire().await?
        }
    };
    connection.put_socket(Socket::pooled(wrapper));
    connector
        .backend
        .set_up(connection)
        .await
        .map_err(BreakerError::Unavailable)?;
    if let Some(history) = &mut connection.history {
        (history.opened_at, history.has_been_lent) = (Instant::now(), false);
    }
    let mut lease = loan.0.take().expect("it is taken only here");
    // What the hook did for this caller has gone with the old session. The caller's timer is running.
    if !lease.grant().pool().has_before_acquire {
        return Ok(lease);
    }
    match lease.vet(Timer::new(None, None)).await? {
        Vetted::Approved => Ok(lease),
        Vetted::Refused => unreachable!("a new connection cannot be refused"),
        Vetted::Failed(cause) => Err(no_connection(cause).into()),
    }
}

async fn close<DB: Engine>(socket: Socket<DB>) {
    if let Err(connection) = socket.into_pooled() {
        let _ = timeout(GOODBYE, connection.close()).await;
    }
}

pub async fn begin<DB: Engine>(
    mut lease: Conn<DB>,
    login: Arc<Login<DB>>,
    statement: String,
    read_only: bool,
) -> sqlx::Result<sqlx::Transaction<'static, DB>> {
    let (tracker, timer) = (lease.tracker().clone(), lease.next_timer());
    let begin = pin!(async move {
        let mut lease = in_carrier(lease, login).await?;
        if read_only {
            forbid_writes(&mut lease, DB::DIALECT).await?;
        }
        let (connection, loan) = lend(lease);
        spawn(take_back(loan));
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

/// Runs `work`, which starts by taking the lease's connection from the `sqlx::Pool` that it is given.
#[cfg(feature = "postgres")]
pub async fn through_pool<DB: Engine, T, F: Future<Output = sqlx::Result<T>>>(
    mut lease: Conn<DB>,
    login: Arc<Login<DB>>,
    work: impl FnOnce(sqlx::Pool<DB>) -> F,
) -> sqlx::Result<T> {
    let (tracker, timer) = (lease.tracker().clone(), lease.next_timer());
    let shelve = pin!(async move {
        let lease = in_carrier(lease, login).await?;
        let carrier = lease.grant().pooled().connection.carrier.as_ref();
        let Carrier { pool, signals } = carrier.expect("it has been moved into one");
        let (pool, signals) = (pool.clone(), signals.clone());
        let (mut connection, loan) = lend(lease);
        connection.return_to_pool().await;
        // That was not the release which ends the loan.
        signals.released.notified().await;
        Ok((pool, loan))
    });
    let (pool, loan) = timer
        .supervise(&tracker, shelve)
        .await
        .unwrap_or_else(not_applied)?;
    // The carrier would log in by itself, and so without `after_connect`.
    if pool.num_idle() == 0 {
        return Err(BreakerError::Unavailable(not_returned()).into());
    }
    spawn(take_back(loan));
    // It must take the connection at its first poll, or dropping it would leave the loan open.
    tokio::task::coop::unconstrained(work(pool)).await
}

/// Nothing of the caller's has been sent.
fn not_applied<T>(cut: Cut) -> sqlx::Result<T> {
    Err(cut.into_error(&Session::default()).into())
}

async fn in_carrier<DB: Engine>(lease: Conn<DB>, login: Arc<Login<DB>>) -> sqlx::Result<Conn<DB>> {
    if lease.grant().pooled().connection.carrier.is_some() {
        return Ok(lease);
    }
    Box::pin(login.refresh()).await;
    Box::pin(move_into_carrier(lease, login.options())).await
}

fn lend<DB: Engine>(mut lease: Conn<DB>) -> (PoolConnection<DB>, Loan<DB>) {
    lease.report.permit = None;
    let socket = lease.grant_mut().parts().0.take_socket();
    let Ok(connection) = socket.into_pooled() else {
        unreachable!("it has been moved into its carrier")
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

async fn take_back<DB: Engine>(mut loan: Loan<DB>) {
    let Some(lease) = &mut loan.0 else { return };
    lease.session(Session::expose);
    let (connection, tracker) = lease.grant_mut().parts();
    let Some(Carrier { pool, signals }) = &connection.carrier else {
        return;
    };
    signals.released.notified().await;
    let acquire = tracker.request::<Sqlx<DB>, _>(pool.acquire());
    let acquired = tracker.unless_halted(pin!(acquire)).await;
    if let Some(Ok(returned)) = acquired
        && !signals.has_connected.load(Relaxed)
    {
        connection.put_socket(Socket::pooled(returned));
        drop(loan.0.take());
    }
}
