//! What diesel's errors mean. It keeps a server's SQLSTATE without its severity, and of
//! tokio-postgres's own errors only the first line of text.

use diesel::{ConnectionError, result::Error};
use diesel_async::pooled_connection::PoolError;

use crate::{
    cause::CauseKind,
    database::backend::{FaultKind, postgres_fault, postgres_refusal},
};

/// The codes that come with the end of a session. PgBouncer reports a lost server as 08P01.
const FATAL: [&str; 8] = [
    "08P01", "25P03", "25P04", "57P01", "57P02", "57P03", "57P04", "57P05",
];

/// How the errors start that leave the connection working. Any other is taken for its loss.
const HARMLESS: [&str; 5] = [
    "error serializing",
    "error deserializing",
    "error encoding",
    "expected ",
    "query returned",
];

/// How the errors start that no later login will get past.
const MISCONFIGURED: [&str; 3] = [
    "invalid connection string",
    "invalid configuration",
    "authentication error",
];

fn sqlstate(error: &Error) -> Option<String> {
    match error {
        Error::DatabaseError(_, details) => Some(details.sqlstate()?.to_string()),
        _ => None,
    }
}

fn starts_with_any(text: &str, starts: &[&str]) -> bool {
    starts.iter().any(|start| text.starts_with(start))
}

pub fn fault(error: &Error) -> FaultKind {
    match (error, sqlstate(error)) {
        (_, Some(code)) => postgres_fault(&code, FATAL.contains(&code.as_str()), false),
        (Error::DatabaseError(_, details), None)
            if !starts_with_any(details.message(), &HARMLESS) =>
        {
            FaultKind::Lost
        }
        (Error::RollbackErrorOnCommit { commit_error, .. }, _) => fault(commit_error),
        _ => FaultKind::Client,
    }
}

/// Whether this is how `FAILS_IN_TRANSACTION` fails in one, which may have been aborted before.
pub fn shows_transaction(error: &Error) -> bool {
    matches!(sqlstate(error).as_deref(), Some("22012" | "25P02"))
}

pub fn refusal(error: &PoolError) -> CauseKind {
    let answer = match error {
        PoolError::ConnectionError(ConnectionError::CouldntSetupConfiguration(error))
        | PoolError::QueryError(error) => sqlstate(error).map(|code| (code, error.to_string())),
        PoolError::ConnectionError(
            ConnectionError::InvalidConnectionUrl(_) | ConnectionError::InvalidCString(_),
        ) => return CauseKind::Misconfigured,
        PoolError::ConnectionError(_) => None,
    };
    match answer {
        Some((code, message)) => postgres_refusal(&code, &message),
        None if starts_with_any(&error.to_string(), &MISCONFIGURED) => CauseKind::Misconfigured,
        None => CauseKind::Unreachable,
    }
}
