//! The client's methods, watched.

use std::{
    fmt::{self, Write},
    sync::atomic::Ordering::Relaxed,
};

use deadpool_postgres::{
    Client, Transaction,
    tokio_postgres::{
        self, Error, Row, SimpleQueryMessage, ToStatement, error::SqlState, types::ToSql,
    },
};

use super::TokioPostgres;
use crate::database::{
    backend::{Connection, Statement},
    lease::Lease,
    rules::statement::Verb,
    watch::Watch,
};

/// Arguments are measured by their `Debug` text, and past this they count as being of any size.
const MOST_MEASURED: usize = 16 << 10;

/// The verbs that a lease may have prepared, from the most to the least harmless. The first stands for none.
const PREPARED: [Verb; 5] = [
    Verb::Unknown,
    Verb::Select,
    Verb::Utility,
    Verb::Write,
    Verb::Unknown,
];

/// A connection from a guarded `deadpool_postgres::Pool`.
///
/// Its own methods mirror the client's and are watched, so they cost no extra round trip. For
/// everything else it dereferences to `deadpool_postgres::Client`.
pub type PgClient = Lease<TokioPostgres>;

/// SQL text or a prepared statement.
pub trait Sql: ToStatement {
    fn text(&self) -> Option<&str>;
}

impl Sql for str {
    fn text(&self) -> Option<&str> {
        Some(self)
    }
}

impl Sql for String {
    fn text(&self) -> Option<&str> {
        Some(self)
    }
}

impl Sql for tokio_postgres::Statement {
    fn text(&self) -> Option<&str> {
        None
    }
}

pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

struct Length(usize);

impl Write for Length {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        self.0 += text.len();
        if self.0 > MOST_MEASURED {
            Err(fmt::Error)
        } else {
            Ok(())
        }
    }
}

fn size(parameters: Parameters<'_>) -> usize {
    let mut length = Length(0);
    let measured = parameters
        .iter()
        .try_for_each(|parameter| write!(length, "{parameter:?}"));
    measured.map_or(usize::MAX, |()| length.0)
}

impl PgClient {
    /// As `Client::query`.
    pub async fn query(
        &self,
        sql: &(impl Sql + ?Sized),
        parameters: Parameters<'_>,
    ) -> Result<Vec<Row>, Error> {
        self.run(self.statement(sql, parameters), |client| {
            client.query(sql, parameters)
        })
        .await
    }

    /// As `Client::query_one`.
    pub async fn query_one(
        &self,
        sql: &(impl Sql + ?Sized),
        parameters: Parameters<'_>,
    ) -> Result<Row, Error> {
        self.run(self.statement(sql, parameters), |client| {
            client.query_one(sql, parameters)
        })
        .await
    }

    /// As `Client::query_opt`.
    pub async fn query_opt(
        &self,
        sql: &(impl Sql + ?Sized),
        parameters: Parameters<'_>,
    ) -> Result<Option<Row>, Error> {
        self.run(self.statement(sql, parameters), |client| {
            client.query_opt(sql, parameters)
        })
        .await
    }

    /// As `Client::execute`.
    pub async fn execute(
        &self,
        sql: &(impl Sql + ?Sized),
        parameters: Parameters<'_>,
    ) -> Result<u64, Error> {
        self.run(self.statement(sql, parameters), |client| {
            client.execute(sql, parameters)
        })
        .await
    }

    /// As `Client::batch_execute`.
    pub async fn batch_execute(&self, sql: &str) -> Result<(), Error> {
        self.run(Statement::text(sql), |client| client.batch_execute(sql))
            .await
    }

    /// As `Client::simple_query`.
    pub async fn simple_query(&self, sql: &str) -> Result<Vec<SimpleQueryMessage>, Error> {
        self.run(Statement::text(sql), |client| client.simple_query(sql))
            .await
    }

    /// As `Client::prepare_cached`. The caches are cleared when a migration outdates them.
    pub async fn prepare_cached(&self, sql: &str) -> Result<tokio_postgres::Statement, Error> {
        let verb = Statement::prepared(sql).verb;
        let rank = PREPARED
            .iter()
            .rposition(|&known| known == verb)
            .unwrap_or(PREPARED.len() - 1);
        self.connection().note_prepared(rank as u8);
        // One that is in the cache costs no round trip, and is no answer from the database.
        let mut prepare = std::pin::pin!(self.connection().raw().prepare_cached(sql));
        if let Some(cached) = futures_util::FutureExt::now_or_never(prepare.as_mut()) {
            return cached;
        }
        self.run(Statement::inert().named(), |_| prepare).await
    }

    /// As `Client::transaction`. Inside a transaction of this crate's it is refused, since its commit
    /// or rollback would end that one too. Send `SAVEPOINT` as SQL there.
    pub async fn transaction(&mut self) -> Result<Transaction<'_>, Error> {
        if self.session(|session| session.is_in_transaction()) {
            // The refusal of a watched BEGIN ends the closure.
            self.batch_execute("BEGIN").await?;
        }
        (**self).transaction().await
    }

    fn connection(&self) -> &TokioPostgres {
        &self.grant().pooled().connection
    }

    fn statement(&self, sql: &(impl Sql + ?Sized), parameters: Parameters<'_>) -> Statement {
        let unseen = || Statement {
            verb: PREPARED[usize::from(self.connection().prepared.load(Relaxed))],
            ..Statement::inert()
        };
        let statement = match sql.text() {
            // The driver prepares text anew each time, and a pooler keeps a transaction on one session.
            Some(sql) if self.session(|session| session.is_in_transaction()) => {
                Statement::prepared(sql)
            }
            Some(sql) => Statement::prepared(sql).named(),
            None => unseen().named(),
        };
        statement.with_arguments(size(parameters))
    }

    /// The future is made here, since one that is passed in is stored twice.
    async fn run<'a, T, F>(
        &'a self,
        statement: Statement,
        start: impl FnOnce(&'a Client) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let (connection, tracker) = (self.connection(), self.tracker());
        if !statement.is_vouched(false) {
            Self::send_witness(tracker, |sql| connection.send(sql));
        }
        let result = Watch::<TokioPostgres>::new(tracker, None, statement)
            .run(start(connection.raw()))
            .await;
        result.inspect_err(|error| forget_if_stale(connection.raw(), error))
    }
}

/// Clears the pool's statement caches if `error` shows that a migration has outdated them.
pub fn forget_if_stale(client: &Client, error: &Error) {
    let stale = [
        SqlState::FEATURE_NOT_SUPPORTED,
        SqlState::INVALID_SQL_STATEMENT_NAME,
    ];
    if error.code().is_some_and(|code| stale.contains(code))
        && let Some(pool) = Client::pool(client)
    {
        pool.manager().statement_caches.clear();
    }
}
