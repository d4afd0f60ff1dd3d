//! What this crate needs of an sqlx driver.

use std::{
    path::Path,
    sync::{Arc, atomic::AtomicBool},
    task::{Context, Poll},
};

use async_trait::async_trait;
use futures_util::{future::BoxFuture, stream::BoxStream};
use sqlx::{
    Connection, Database, Describe, Either, Execute, SqlStr,
    error::{BoxDynError, DatabaseError},
};

use super::socket::Socket;
use crate::{
    cause::{Cause, CauseKind},
    database::backend::{Dialect, FaultKind, Rows, Statement},
};

/// A database that sqlx and this crate both support: `Postgres`, `MySql` or `Sqlite`.
pub trait Engine: Driver {}

impl<DB: Driver> Engine for DB {}

pub type Options<DB> = <<DB as Database>::Connection as Connection>::Options;
pub type Step<DB> = Either<<DB as Database>::QueryResult, <DB as Database>::Row>;

/// A query taken apart, since `Execute` shows its text only by giving itself up.
pub struct Query<DB: Database> {
    pub sql: SqlStr,
    arguments: Result<Option<DB::Arguments>, BoxDynError>,
    persistent: bool,
}

impl<DB: Driver> Query<DB> {
    pub fn new<'q>(mut query: impl Execute<'q, DB>) -> Self {
        Self {
            arguments: query.take_arguments(),
            persistent: query.persistent(),
            sql: query.sql(),
        }
    }

    pub fn is_prepared(&self) -> bool {
        matches!(self.arguments, Ok(Some(_)))
    }

    pub fn classify(&mut self) -> Statement {
        match &mut self.arguments {
            // On SQLite, sqlx runs each statement of a text that it was asked to prepare.
            Ok(Some(arguments)) if !DB::DIALECT.is_local => {
                let statement =
                    Statement::prepared(self.sql.as_str()).with_arguments(DB::size(arguments));
                if self.persistent {
                    statement.named()
                } else {
                    statement
                }
            }
            _ => Statement::text(self.sql.as_str()),
        }
    }
}

impl<DB: Database> Execute<'_, DB> for Query<DB> {
    fn sql(self) -> SqlStr {
        self.sql
    }

    fn statement(&self) -> Option<&DB::Statement> {
        None
    }

    fn take_arguments(&mut self) -> Result<Option<DB::Arguments>, BoxDynError> {
        std::mem::replace(&mut self.arguments, Ok(None))
    }

    fn persistent(&self) -> bool {
        self.persistent
    }
}

/// A statement that owns its connection, so that it can be finished after its caller has left.
pub trait Running<DB: Database>: Send {
    fn start(socket: Box<Socket<DB>>, query: Query<DB>) -> Self;

    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<sqlx::Result<Step<DB>>>>;

    fn stop(self) -> Box<Socket<DB>>;
}

/// The parts of sqlx's `Executor` that this crate uses, without the higher-ranked bound that
/// would otherwise spread to every generic signature.
pub trait Statements: Database<Connection: Sync> {
    type Running: Running<Self>;

    fn fetch_many(
        connection: &mut Self::Connection,
        query: Query<Self>,
    ) -> BoxStream<'_, sqlx::Result<Step<Self>>>;

    fn fetch_optional(
        connection: &mut Self::Connection,
        query: Query<Self>,
    ) -> BoxFuture<'_, sqlx::Result<Option<Self::Row>>>;

    fn prepare<'e>(
        connection: &'e mut Self::Connection,
        sql: SqlStr,
        parameters: &'e [Self::TypeInfo],
    ) -> BoxFuture<'e, sqlx::Result<Self::Statement>>;

    fn describe(
        connection: &mut Self::Connection,
        sql: SqlStr,
    ) -> BoxFuture<'_, sqlx::Result<Describe<Self>>>;

    fn ask<'e>(
        connection: &'e mut Self::Connection,
        sql: &str,
    ) -> BoxFuture<'e, sqlx::Result<Rows>>;
}

/// What an SQLite connection of the built-in pool can be told from outside its thread.
#[derive(Debug, Default)]
pub struct Switches {
    /// Interrupts the running statement.
    pub stop: AtomicBool,
    /// Turns any commit into a rollback.
    pub bar_commits: AtomicBool,
}

#[async_trait]
pub trait Driver: Statements {
    const DIALECT: &'static Dialect;
    /// A statement that does nothing, on an engine whose driver learns from each reply whether a
    /// transaction is open.
    const NOTHING: Option<&'static str>;
    /// Whether the application can leave the driver a reply behind, with no error to show it.
    const CAN_FALL_BEHIND: bool = false;

    /// What the error means on an open connection, and what it means from a connect.
    fn interpret(error: &dyn DatabaseError) -> Option<(FaultKind, CauseKind)>;

    /// Whether dropping the statement's stream would stop it half-way or confuse the driver.
    fn must_finish(statement: &Statement) -> bool;

    /// The size of the encoded arguments.
    fn size(_arguments: &mut Self::Arguments) -> usize {
        0
    }

    /// How much of the connection's buffer the row took.
    fn row_size(_row: &Self::Row) -> usize {
        0
    }

    async fn install_switches(
        _connection: &mut Self::Connection,
    ) -> sqlx::Result<Option<Arc<Switches>>> {
        Ok(None)
    }

    fn probe_options(options: &Options<Self>) -> Options<Self> {
        options.clone()
    }

    /// Options whose path has a zero byte, so that a login fails at once and sends nothing.
    fn dead_end() -> Options<Self>;

    /// The database's file, or else its host and port.
    fn address(options: &Options<Self>) -> Either<&Path, (&str, u16)>;
}

pub fn host<DB: Driver>(options: &Options<DB>) -> String {
    DB::address(options).either(
        |file| file.display().to_string(),
        |(host, port)| format!("{host}:{port}"),
    )
}

pub fn fault<DB: Driver>(error: &sqlx::Error) -> FaultKind {
    match error {
        // A breaker's error says nothing about this connection, whichever variant carries it.
        _ if crate::BreakerError::find(error).is_some() => FaultKind::Answered,
        sqlx::Error::Database(error) => {
            DB::interpret(&**error).map_or(FaultKind::Answered, |(kind, _)| kind)
        }
        sqlx::Error::Io(_) | sqlx::Error::Tls(_) | sqlx::Error::WorkerCrashed => FaultKind::Lost,
        // It is also raised for a wrong number of parameters, after which MySQL's next statement would hang.
        sqlx::Error::Protocol(_) if !DB::DIALECT.is_local => FaultKind::OutOfStep,
        _ => FaultKind::Client,
    }
}

/// Says why a connect with `options` failed.
pub fn refusal<DB: Driver>(error: &sqlx::Error, options: &Options<DB>) -> Cause {
    let kind = match error {
        sqlx::Error::Database(error) => {
            DB::interpret(&**error).map_or(CauseKind::Failed, |(_, kind)| kind)
        }
        // This is how rustls reports a certificate that it does not trust.
        sqlx::Error::Io(io) if io.kind() == std::io::ErrorKind::InvalidData => {
            CauseKind::Misconfigured
        }
        sqlx::Error::Io(_) | sqlx::Error::Protocol(_) | sqlx::Error::WorkerCrashed => {
            CauseKind::Unreachable
        }
        sqlx::Error::PoolClosed => CauseKind::Closed,
        _ => CauseKind::Misconfigured,
    };
    let cause = Cause::of(kind, error);
    match DB::address(options) {
        Either::Right((host, port)) => Cause::new(kind, format_args!("{host}:{port}: {cause}")),
        Either::Left(_) => cause,
    }
}
