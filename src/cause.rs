#[cfg(all(
    feature = "sea-orm",
    any(feature = "postgres", feature = "mysql", feature = "sqlite")
))]
mod sea_orm;

use std::{error::Error as StdError, fmt, io, panic::AssertUnwindSafe, sync::Arc};

pub(crate) use crate::urls::mask_passwords;

/// Longer messages are cut, so that a cause cannot bloat a log line or a stored record.
const MAX_MESSAGE_CHARS: usize = 400;
/// How far to look for the end of a password that starts in the part that is kept.
const MAX_SEARCHED_BYTES: usize = 4_096;

/// Why a call or a probe failed.
///
/// The message is one line of at most 400 characters with URL passwords masked. It may name a
/// host or a user, so it belongs in logs; [`kind`](Self::kind) is safe to show to anyone.
#[derive(Clone, thiserror::Error)]
#[error("{}", detail.message)]
#[cfg_attr(not(feature = "_sqlx"), allow(dead_code))]
pub struct Cause {
    kind: CauseKind,
    /// It is set if the failure was an I/O error.
    pub(crate) io_kind: Option<io::ErrorKind>,
    /// The call never got a connection.
    pub(crate) is_before_connection: bool,
    /// The application's own part in a login failed. That says nothing of the database or the next try.
    pub(crate) is_from_hook: bool,
    detail: Arc<Detail>,
}

#[cfg_attr(not(feature = "_sqlx"), allow(dead_code))]
struct Detail {
    message: Box<str>,
    /// It is never printed or given as a source, since its text has not been masked.
    driver_error: Option<AssertUnwindSafe<Box<dyn StdError + Send + Sync>>>,
}

impl PartialEq for Cause {
    fn eq(&self, other: &Self) -> bool {
        (self.kind, &self.detail.message) == (other.kind, &other.detail.message)
    }
}

impl Eq for Cause {}

impl fmt::Debug for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cause")
            .field("kind", &self.kind)
            .field("message", &self.detail.message)
            .finish()
    }
}

/// The sort of trouble behind a [`Cause`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum CauseKind {
    /// No connection could be made: refused, unroutable, or a file that cannot be opened.
    Unreachable,
    /// Nothing answered in time.
    TimedOut,
    /// An established connection broke.
    ConnectionLost,
    /// The server refused the user, the password or the database name.
    LoginRejected,
    /// The server is at its connection limit.
    TooManyConnections,
    /// The server is starting or shutting down.
    NotAccepting,
    /// The server's storage is damaged or failing.
    Storage,
    /// A setting is wrong: a URL, a certificate, a name or a connect hook.
    Misconfigured,
    /// The pool was closed.
    Closed,
    /// The call itself reported a failure.
    Failed,
}

impl CauseKind {
    /// Whether the server is running, but refuses new connections.
    #[cfg(feature = "deadpool")]
    pub(crate) fn is_turned_away(self) -> bool {
        matches!(self, Self::TooManyConnections | Self::LoginRejected)
    }

    /// Whether the trouble lasts until someone changes something, so that waiting is of no use.
    #[cfg(feature = "deadpool")]
    pub(crate) fn is_lasting(self) -> bool {
        matches!(
            self,
            Self::LoginRejected | Self::Misconfigured | Self::Closed
        )
    }

    /// Whether the server may be gone, as opposed to having answered with a refusal.
    pub(crate) fn is_silence(self) -> bool {
        matches!(
            self,
            Self::Unreachable | Self::TimedOut | Self::ConnectionLost
        )
    }
}

impl Cause {
    /// Whether the server itself refused the login, which may count towards locking the account.
    #[cfg(feature = "deadpool")]
    pub(crate) fn is_refused_login(&self) -> bool {
        self.kind == CauseKind::LoginRejected && !self.is_from_hook
    }

    /// Makes a cause with the given message, which is masked and shortened so that it is safe to
    /// log.
    ///
    /// ```
    /// use db_circuit_breaker::{Cause, CauseKind};
    ///
    /// let cause = Cause::new(CauseKind::Unreachable, "no route to postgres://app:secret@db/shop");
    /// assert_eq!(cause.to_string(), "no route to postgres://app:***@db/shop");
    /// ```
    pub fn new(kind: CauseKind, message: impl fmt::Display) -> Self {
        let text = message.to_string();
        let masked = mask_passwords(&text[..text.floor_char_boundary(MAX_SEARCHED_BYTES)]);
        let one_line = masked.chars().map(|c| if c.is_control() { ' ' } else { c });
        let message: String = one_line.take(MAX_MESSAGE_CHARS).collect();
        Self {
            kind,
            io_kind: None,
            is_before_connection: false,
            is_from_hook: false,
            detail: Arc::new(Detail {
                message: message.into(),
                driver_error: None,
            }),
        }
    }

    /// A failure of the application's own part in a login.
    #[cfg(feature = "deadpool")]
    pub(crate) fn of_hook(kind: CauseKind, message: impl fmt::Display) -> Self {
        Self {
            is_from_hook: true,
            ..Self::new(kind, message)
        }
    }

    /// Keeps the error that this describes, for callers who match on the driver's errors.
    #[cfg(feature = "_sqlx")]
    pub(crate) fn with_driver_error(self, error: sqlx::Error) -> Self {
        let detail = Arc::new(Detail {
            message: self.detail.message.clone(),
            driver_error: Some(AssertUnwindSafe(Box::new(error))),
        });
        Self { detail, ..self }
    }

    #[cfg(feature = "_sqlx")]
    pub(crate) fn driver_error(&self) -> Option<&sqlx::Error> {
        self.detail.driver_error.as_ref()?.0.downcast_ref()
    }

    /// That error by value, unless another cause shares it.
    #[cfg(feature = "_sqlx")]
    pub(crate) fn take_driver_error(&mut self) -> Option<sqlx::Error> {
        let error = Arc::get_mut(&mut self.detail)?.driver_error.take()?;
        error.0.downcast().ok().map(|error| *error)
    }

    /// Describes `error` along with those of its sources that it does not already print.
    pub(crate) fn of(kind: CauseKind, error: &(dyn StdError + 'static)) -> Self {
        let mut message = String::new();
        for text in chain(error).map(ToString::to_string) {
            if !message.contains(&text) {
                message += if message.is_empty() { "" } else { ": " };
                message += &text;
            }
        }
        Self {
            io_kind: chain(error).find_map(|error| error.downcast_ref().map(io::Error::kind)),
            ..Self::new(kind, message)
        }
    }

    /// Stands for a caller's own error. Its text may hold that caller's data, and a cause is shown
    /// to other callers, so only its type is named.
    pub(crate) fn of_call<E>(_error: &E) -> Self {
        let name = std::any::type_name::<E>();
        Self::new(CauseKind::Failed, format_args!("a call failed with {name}"))
    }

    pub(crate) fn timed_out(what: &str, after: std::time::Duration) -> Self {
        Self::new(
            CauseKind::TimedOut,
            format_args!("{what} timed out after {after:.1?}"),
        )
    }

    /// The sort of trouble.
    pub fn kind(&self) -> CauseKind {
        self.kind
    }
}

/// `error` and its sources, outermost first.
pub(crate) fn chain<'a>(
    error: &'a (dyn StdError + 'static),
) -> impl Iterator<Item = &'a (dyn StdError + 'static)> {
    // `io::Error::source` skips the error that it wraps.
    std::iter::successors(Some(error), |&error| {
        #[cfg(all(
            feature = "sea-orm",
            any(feature = "postgres", feature = "mysql", feature = "sqlite")
        ))]
        if let Some(hidden) = sea_orm::hidden_source(error) {
            return Some(hidden);
        }
        match error
            .downcast_ref::<std::io::Error>()
            .and_then(|io| io.get_ref())
        {
            Some(wrapped) => Some(wrapped as _),
            None => error.source(),
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_is_one_short_line_without_passwords() {
        let shown = |text: &str| Cause::new(CauseKind::Failed, text).to_string();
        assert_eq!(shown("at pg://u:p@ss@h:1/d now"), "at pg://u:***@h:1/d now");
        assert_eq!(
            shown("http://h/d?key=x Password=y z"),
            "http://h/d?*** Password=*** z"
        );
        assert_eq!(shown("a\nb\u{1b}[0m"), "a b [0m");
        assert_eq!(shown(&"é".repeat(999)).chars().count(), 400);
    }
}
