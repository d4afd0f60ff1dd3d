use std::error::Error as StdError;

use crate::cause::{Cause, CauseKind};

/// What a driver's error says about the server and the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FaultKind {
    /// The statement was wrong, or the server declined it.
    Answered,
    /// The driver raised it by itself, as for a value that it cannot encode. No transaction is aborted.
    Client,
    /// A constraint declined it.
    Constraint,
    /// It lost to another transaction, and starting over may succeed.
    Conflict,
    /// A write met a read-only transaction or server.
    ReadOnly,
    /// A write found no room or no permission in the storage.
    CannotStore,
    /// The storage that it touched is damaged.
    Damaged,
    /// The transaction has failed or ended before, or the savepoint does not exist.
    NoTransaction,
    /// The session holds something outdated, and will keep failing until it is replaced.
    Stale,
    /// The server reports a network error, which may be that of a link of its own to another server.
    Network,
    /// A prepared statement with this name exists already, or does not exist.
    StatementName,
    /// The statement did not run, and the connection cannot be used again.
    OutOfStep,
    /// The server ended this one session for a reason of its own.
    SessionEnded,
    /// The connection is gone, or the server says that the outcome is unknown.
    Lost,
}

/// A driver's error, classified and made safe to log.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kind: FaultKind,
    pub cause: Cause,
}

impl Fault {
    pub fn new(kind: FaultKind, error: &(dyn StdError + 'static)) -> Self {
        let cause_kind = match kind {
            FaultKind::Lost | FaultKind::SessionEnded => CauseKind::ConnectionLost,
            FaultKind::Damaged => CauseKind::Storage,
            _ => CauseKind::Failed,
        };
        Self {
            kind,
            cause: Cause::of(cause_kind, error),
        }
    }

    /// Whether the statement was cut off with no verdict.
    pub fn ends_session(&self) -> bool {
        matches!(self.kind, FaultKind::Lost | FaultKind::SessionEnded)
    }

    /// Whether the error itself shows that the database is working.
    pub fn is_answer(&self) -> bool {
        !self.ends_session() && !matches!(self.kind, FaultKind::Damaged | FaultKind::OutOfStep)
    }
}
