//! What each engine's error codes mean, and the SQL that this crate sends to it.

pub mod mysql;
pub mod postgres;
pub mod sqlite;

use std::sync::Arc;

use super::rules::{
    audit::Counters,
    lookup::{ServerId, SessionId, Sessions},
    role::Role,
};

/// The rows that some SQL selected, as text. A null is empty.
pub type Rows = Vec<Vec<String>>;

/// The savepoint that shows whether a transaction is still the one that was begun.
pub const SET_WITNESS: &str = "SAVEPOINT circuit_breaker";
pub const RELEASE_WITNESS: &str = "RELEASE SAVEPOINT circuit_breaker";
pub const RENEW_WITNESS: &str = "RELEASE SAVEPOINT circuit_breaker; SAVEPOINT circuit_breaker";
pub const ROLL_BACK_TO_WITNESS: &str = "ROLLBACK TO SAVEPOINT circuit_breaker";

/// The savepoint that undoes a failed question ahead of the commit.
pub const SET_END: &str = "SAVEPOINT circuit_breaker_end";
pub const ROLL_BACK_TO_END: &str = "ROLLBACK TO SAVEPOINT circuit_breaker_end";

/// A transaction's isolation level. SQLite is always serializable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isolation {
    /// Each statement sees what was committed before it began.
    ReadCommitted,
    /// Every statement sees the same snapshot.
    RepeatableRead,
    /// Transactions behave as if they ran one at a time.
    Serializable,
}

impl Isolation {
    fn sql(self) -> &'static str {
        match self {
            Self::ReadCommitted => "READ COMMITTED",
            Self::RepeatableRead => "REPEATABLE READ",
            Self::Serializable => "SERIALIZABLE",
        }
    }
}

/// An engine's SQL and capabilities. All of the SQL is sent unprepared, so that it works through a
/// transaction pooler.
#[derive(Debug)]
pub struct Dialect {
    /// The database is a file in this process, which cannot go silent or lose a connection.
    pub(crate) is_local: bool,
    /// The server blocks a client's host after too many abandoned handshakes.
    pub(crate) blocks_hosts: bool,
    pub(crate) probe: &'static str,
    /// The probe for a connection that callers use, whose session it must leave as it was.
    pub(crate) check: &'static str,
    /// Makes the statement that starts a transaction with this isolation and read-only flag.
    pub(crate) begin: fn(Option<Isolation>, bool) -> String,
    /// For an engine whose transactions cannot be declared read-only, or are ended by a write such as DDL.
    pub(crate) read_only_switch: Option<Switch>,
    pub(crate) after_error: AfterError,
    /// Whether every error that COMMIT returns means a rollback.
    pub(crate) commit_errors_are_final: bool,
    /// For an engine on which some statements commit, and some tables ignore a rollback.
    pub(crate) audit: Option<Audit>,
    pub(crate) receipts: Option<Receipts>,
    /// Selects 0 if the session does not commit each statement by itself.
    pub(crate) autocommit: Option<&'static str>,
    /// Puts back the settings that a transaction or a careless statement may have left.
    pub(crate) restore: Option<&'static str>,
    /// Returns a session to how it was after its login.
    pub(crate) reset: Option<&'static str>,
    pub(crate) in_memory: Option<InMemory>,
    pub(crate) server: Option<Server>,
    /// Selects how far the server is in its replication log.
    pub(crate) position: Option<&'static str>,
}

impl Dialect {
    /// PostgreSQL, also behind a pooler.
    pub const POSTGRES: &'static Self = &postgres::DIALECT;
    /// MySQL and MariaDB.
    pub const MYSQL: &'static Self = &mysql::DIALECT;
    /// SQLite.
    pub const SQLITE: &'static Self = &sqlite::DIALECT;
}

#[derive(Debug)]
pub struct Switch {
    /// Selects 1 or `ON` if it is on already, and turns it on.
    pub on: &'static str,
    pub off: &'static str,
}

/// For an engine whose database may live in its connections.
#[derive(Debug)]
pub struct InMemory {
    /// Selects 1 if closing the connection may destroy the database.
    pub test: &'static str,
    /// Selects the same rows on connections that share a database.
    pub schema: &'static str,
}

/// How to learn whether a transaction has survived an error.
#[derive(Debug)]
pub enum AfterError {
    /// The server refuses further statements by itself. This one fails unless it can still commit.
    Aborts(&'static str),
    /// Further statements would commit by themselves. This one fails if the transaction has ended.
    FailsIfEnded(&'static str),
    /// Likewise, but this one fails if it has not.
    FailsIfOpen(&'static str),
}

/// How to learn what a transaction's statements did behind its back.
#[derive(Debug)]
pub struct Audit {
    /// Keeps statements from committing by themselves after the server has ended the transaction.
    pub hold_commits: &'static str,
    pub counters: &'static str,
    pub read_counters: fn(&Rows) -> Counters,
    pub warnings: &'static str,
    pub read_warnings: fn(&Rows) -> Warnings,
    /// Selects a row if the user can see any table that ignores a rollback.
    pub lasting_tables: &'static str,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Warnings {
    /// They are those of the statement that made the server roll back.
    pub are_of_rollback: bool,
    /// The rollback has left changes behind.
    pub changes_remain: bool,
}

/// How to learn afterwards whether a transaction committed.
#[derive(Debug)]
pub struct Receipts {
    /// Sends [`SET_END`] and selects a receipt for the open transaction. It fails if that cannot commit.
    pub issue: &'static str,
    /// Selects only its first part, at a fraction of the cost. The rest is when the server started
    /// and when the session did.
    pub issue_id: &'static str,
    /// For a receipt, makes the query that selects `committed`, `aborted`, `in progress` or null.
    pub status: fn(&[String]) -> Option<String>,
}

/// What a server can be asked about itself and its sessions.
#[derive(Debug)]
pub struct Server {
    /// Makes the query for a new connection. With `true` it may mark the session, so as to find it later.
    pub identify: fn(bool) -> String,
    pub read_identity: fn(&Rows) -> Identity,
    /// Makes the query for the sessions of these leases. `None` is one that is not identified.
    pub sessions: fn(&[Option<Arc<SessionId>>]) -> String,
    pub read_sessions: fn(&Rows) -> Option<Sessions>,
    /// Selects whether another login of this user would be refused for lack of room.
    pub fullness: &'static str,
    pub is_full: fn(&Rows) -> bool,
    /// Queries to try in turn, each needing fewer privileges than the last.
    pub role: [&'static str; 2],
    pub read_role: fn(&Rows) -> Option<Role>,
    pub names: Option<Names>,
}

/// How to learn whether statements that are prepared by name cross the sessions of a pooler.
#[derive(Debug)]
pub struct Names {
    /// Selects a row if the session holds a statement that a driver has just named.
    pub any: &'static str,
    /// The statement that is prepared for the test.
    pub marker: &'static str,
    pub remove_marker: &'static str,
}

#[derive(Debug, Default)]
pub struct Identity {
    /// `None` unless the session is shown to be this connection's alone.
    pub session: Option<SessionId>,
    pub server: Option<ServerId>,
    /// The login did not reach the server as it was sent.
    pub is_behind_pooler: bool,
}

/// The first column of the last row.
pub fn value(rows: &Rows) -> Option<&str> {
    rows.last()?.first().map(String::as_str)
}
