//! A breaker's error as the `sqlx::Error` that a bare pool would have returned.

use std::{borrow::Cow, error::Error as StdError, fmt, io, sync::LazyLock};

use sqlx::error::{BoxDynError, DatabaseError, ErrorKind};

use super::{BreakerError, Error, pool_timeout};
use crate::cause::{Cause, CauseKind};

/// Gives the variant that a bare `sqlx::Pool` gives for the same trouble. An unknown outcome is `Io`
/// only if the socket failed, so code that retries on `Io` repeats no more than it did.
/// [`BreakerError::find`] gets the breaker's error back.
///
/// ```
/// use db_circuit_breaker::{BreakerError, Saturation};
///
/// let error = sqlx::Error::from(BreakerError::Saturated(Saturation::PoolBusy));
/// assert!(matches!(error, sqlx::Error::PoolTimedOut));
/// assert!(matches!(BreakerError::find(&error), Some(BreakerError::Saturated(_))));
/// ```
impl From<BreakerError> for sqlx::Error {
    fn from(error: BreakerError) -> Self {
        match &error {
            BreakerError::Unavailable(cause) if cause.kind() == CauseKind::Closed => {
                Self::PoolClosed
            }
            BreakerError::Unavailable(cause) if cause.is_before_connection => {
                without_connection(error)
            }
            BreakerError::Rejected(_) | BreakerError::Saturated(_) => without_connection(error),
            _ if server_error(&error).is_some() => Self::database(ServerError(error)),
            BreakerError::Unavailable(cause) => match (cause.kind(), cause.io_kind) {
                (CauseKind::Misconfigured, _) => Self::Configuration(error.into()),
                (CauseKind::TimedOut, _) => io_error(io::ErrorKind::TimedOut, error),
                (_, kind) => io_error(kind.unwrap_or(io::ErrorKind::Other), error),
            },
            BreakerError::RolledBack(cause) | BreakerError::OutcomeUnknown(cause) => {
                match cause.io_kind {
                    Some(kind) => io_error(kind, error),
                    // It is the one variant with room for an error that no code retries or takes apart.
                    None => Self::AnyDriverError(error.into()),
                }
            }
        }
    }
}

impl From<Error<sqlx::Error>> for sqlx::Error {
    fn from(error: Error<sqlx::Error>) -> Self {
        error.flatten()
    }
}

fn io_error(kind: io::ErrorKind, error: BreakerError) -> sqlx::Error {
    io::Error::new(kind, error).into()
}

/// sqlx keeps trying a server that is refusing, silent, starting or full until it times out. It
/// returns any other error of a login as it is.
fn without_connection(error: BreakerError) -> sqlx::Error {
    let cause = error.cause();
    match cause.and_then(Cause::driver_error) {
        Some(sqlx::Error::Database(login)) if !login.is_transient_in_connect_phase() => {
            sqlx::Error::database(ServerError(error))
        }
        Some(sqlx::Error::Io(io)) if io.kind() != io::ErrorKind::ConnectionRefused => {
            io_error(io.kind(), error)
        }
        Some(sqlx::Error::Tls(_)) => sqlx::Error::Tls(error.into()),
        _ if cause.is_some_and(|it| it.kind() == CauseKind::Misconfigured || it.is_from_hook) => {
            sqlx::Error::Configuration(error.into())
        }
        _ => {
            pool_timeout::note(error);
            sqlx::Error::PoolTimedOut
        }
    }
}

/// The breaker's error that the last link of a chain stands for.
pub fn behind<'a>(last: &'a (dyn StdError + 'static)) -> Option<&'a BreakerError> {
    static CLOSED: LazyLock<BreakerError> = LazyLock::new(|| {
        BreakerError::Unavailable(Cause::new(CauseKind::Closed, "the pool is closed"))
    });
    // The box does not pass `source` on.
    if let Some(error) = last.downcast_ref::<Box<dyn DatabaseError>>() {
        return (**error).source()?.downcast_ref();
    }
    // A transparent wrapper leaves `sqlx::Error` out of the chain, and only its text shows through.
    let text = last.to_string();
    if text == sqlx::Error::PoolTimedOut.to_string() {
        Some(pool_timeout::reason())
    } else {
        (text == sqlx::Error::PoolClosed.to_string()).then(|| &*CLOSED)
    }
}

fn server_error(error: &BreakerError) -> Option<&(dyn DatabaseError + 'static)> {
    error.cause()?.driver_error()?.as_database_error()
}

/// Shows the server's own error, which many callers may share, with the breaker's as its source.
#[derive(Debug)]
struct ServerError(BreakerError);

impl ServerError {
    fn shared(&self) -> &(dyn DatabaseError + 'static) {
        server_error(&self.0).expect("it is made only from an error that has one")
    }
}

impl fmt::Display for ServerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl StdError for ServerError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&self.0)
    }
}

impl DatabaseError for ServerError {
    fn message(&self) -> &str {
        self.shared().message()
    }

    fn code(&self) -> Option<Cow<'_, str>> {
        self.shared().code()
    }

    fn kind(&self) -> ErrorKind {
        self.shared().kind()
    }

    // This is what `downcast_ref::<PgDatabaseError>()` looks at.
    fn as_error(&self) -> &(dyn StdError + Send + Sync + 'static) {
        self.shared().as_error()
    }

    fn as_error_mut(&mut self) -> &mut (dyn StdError + Send + Sync + 'static) {
        self
    }

    // `downcast::<PgDatabaseError>()` needs the server's error by value, and sqlx cannot clone one.
    fn into_error(self: Box<Self>) -> BoxDynError {
        let mut own = None;
        let error = self.0.map_cause(|mut cause| {
            own = cause.take_driver_error();
            cause
        });
        match own.and_then(sqlx::Error::into_database_error) {
            Some(server) => server.into_error(),
            None => Box::new(Self(error)),
        }
    }
}
