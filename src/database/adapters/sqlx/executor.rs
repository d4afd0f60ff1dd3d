//! `sqlx::Executor` for a guarded connection and for a guarded pool.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use async_stream::try_stream;
use futures_util::{Stream, StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use sqlx::{Connection as _, Describe, Either, Execute, Executor, SqlStr};

use super::{
    connection::Sqlx,
    driver::{Engine, Query, Step},
    held::Transaction,
};
use crate::database::{
    backend::{DatabasePool, Statement},
    call::{is_left_open, left_open},
    guarded::Guarded,
    label::{Sql, record_statement},
    lease::Lease,
    rules::{
        kinds::Kind,
        session::{Sent, Session, Tx},
        statement::{Verb, first_word},
    },
    watch::{Cut, Watch},
};

/// A guarded sqlx connection. `&mut Conn` is an `sqlx::Executor`, whose statements are watched.
///
/// It also dereferences to the driver's connection, for functions that take `&mut PgConnection`
/// and the like. See [`Lease`] for what that costs.
pub type Conn<DB> = Lease<Sqlx<DB>>;

/// One statement's results.
struct Steps<'e, DB: Engine> {
    inner: BoxStream<'e, sqlx::Result<Step<DB>>>,
    watch: Watch<'e, Sqlx<DB>>,
}

impl<DB: Engine> Stream for Steps<'_, DB> {
    type Item = sqlx::Result<Step<DB>>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { inner, watch } = self.get_mut();
        // A large row takes a wait to arrive, so the others need no measuring.
        let has_waited = !watch.is_flowing();
        let step = watch.poll_next(cx, |cx| inner.poll_next_unpin(cx));
        if let (true, Poll::Ready(Some(Ok(Either::Right(row))))) = (has_waited, &step) {
            watch.note_row(DB::row_size(row));
        }
        step
    }
}

impl<DB: Engine> Conn<DB> {
    /// Whether a transaction is open, as far as sqlx and this crate know.
    pub fn is_in_transaction(&self) -> bool {
        self.session(|session| session.is_in_transaction()) || (**self).is_in_transaction()
    }

    /// When a nested `begin()` fails or is dropped, sqlx rolls back the level around it. After that,
    /// it takes each nested transaction for an outermost one, and really commits it.
    pub(super) fn mind_nesting(&self) {
        let connection = &self.grant().pooled().connection;
        self.session(|session| {
            if session.sent == Sent::Unseen
                && session.is_in_transaction()
                && connection.depth() == 0
            {
                session.doom();
            }
        });
    }

    fn classify(&self, query: &mut Query<DB>) -> Statement {
        let statement = query.classify();
        // sqlx prepares and runs an unnamed statement in two round trips, between which a pooler
        // can change its session, unless a transaction is open.
        let is_outside =
            |it: &mut Session| matches!(it.tx, Tx::None | Tx::Committed | Tx::RolledBack);
        match query.is_prepared() && self.session(is_outside) {
            true => statement.named(),
            false => statement,
        }
    }

    /// Sends whatever has to go ahead of the query, and says what sort of statement that is.
    async fn ready_for(&mut self, query: &mut Query<DB>) -> sqlx::Result<Statement> {
        let statement = self.classify(query);
        self.mind_nesting();
        if self.is_in_the_way(&statement) {
            Box::pin(self.make_way(statement)).await?;
        }
        Ok(statement)
    }

    fn steps(&mut self, query: Query<DB>, statement: Statement) -> Steps<'_, DB> {
        let (connection, watch) = self.split(statement);
        Steps {
            inner: connection.fetch_many(query, &statement),
            watch,
        }
    }

    /// Runs the query to its end, which leaves nothing, such as a late error, for the next caller.
    async fn for_each_step(
        &mut self,
        mut query: Query<DB>,
        wants_rows: bool,
        mut take: impl FnMut(Step<DB>),
    ) -> sqlx::Result<()> {
        let statement = self.ready_for(&mut query).await?;
        if statement.verb == Verb::Utility && self.could_run_twice(&query, wants_rows) {
            let (connection, watch) = self.split(statement);
            return watch
                .run(connection.send_as_begin(query.sql))
                .await
                .map(drop);
        }
        let mut steps = self.steps(query, statement);
        while let Some(step) = steps.try_next().await? {
            take(step);
        }
        Ok(())
    }

    /// Outside a transaction, sqlx sends unprepared PostgreSQL text again if its first reply is
    /// error 26000, although a `DO` block or a procedure may have committed by then.
    fn could_run_twice(&self, query: &Query<DB>, wants_rows: bool) -> bool {
        let (sql, is_postgres) = (query.sql.as_str(), DB::NOTHING.is_none());
        let is_alone = match first_word(sql) {
            (word, rest) if word.eq_ignore_ascii_case("do") => is_one_block(rest),
            (word, _) => {
                word.eq_ignore_ascii_case("call") && !wants_rows && Statement::text(sql).is_single
            }
        };
        is_postgres
            && !query.is_prepared()
            && is_alone
            && !self.is_in_transaction()
            && self.session(|session| session.tx == Tx::None)
    }

    async fn first_row(&mut self, mut query: Query<DB>) -> sqlx::Result<Option<DB::Row>> {
        // SQLite can stop at the first row, but would then drop the error of a failed write.
        if DB::DIALECT.is_local && only_selects(query.sql.as_str()) {
            let statement = self.ready_for(&mut query).await?;
            let (connection, watch) = self.split(statement);
            return watch
                .run(DB::fetch_optional(connection.driver(), query))
                .await;
        }
        let mut first = None;
        self.for_each_step(query, true, |step| first = first.take().or(step.right()))
            .await?;
        Ok(first)
    }

    async fn total(&mut self, query: Query<DB>) -> sqlx::Result<DB::QueryResult> {
        let mut total = DB::QueryResult::default();
        self.for_each_step(query, false, |step| total.extend(step.left()))
            .await?;
        Ok(total)
    }

    async fn rows(&mut self, query: Query<DB>) -> sqlx::Result<Vec<DB::Row>> {
        let mut rows = Vec::new();
        self.for_each_step(query, true, |step| rows.extend(step.right()))
            .await?;
        Ok(rows)
    }

    /// Says which statement the connection was taken for.
    pub(super) fn name_after(&self, sql: &str) {
        let sql = Sql::new(sql, DB::NOTHING.is_none());
        if let Some(held) = &self.held {
            record_statement(&held.span, &sql);
        }
        self.tracker().record().sql = Some(sql);
    }

    /// Ends a call that is one statement. It fails if that has left a transaction open.
    pub(in crate::database) async fn check_out(&mut self) -> sqlx::Result<()> {
        if self.session(|session| session.tx != Tx::Unchecked) {
            return Ok(());
        }
        let (tracker, timer) = (self.tracker().clone(), self.next_timer());
        match timer
            .supervise(&tracker, Box::pin(is_left_open(self)).as_mut())
            .await
        {
            Ok(true) => Err(tracker.tell(left_open()).into()),
            Err(cut @ Cut::Deadline(_)) => {
                let error = tracker.session(|session| cut.into_error(session));
                Err(tracker.tell(error).into())
            }
            Ok(false) | Err(Cut::Halt(_)) => Ok(()),
        }
    }
}

/// Whether the text after `DO` is one dollar-quoted block, with no other statement beside it.
fn is_one_block(text: &str) -> bool {
    let split = || {
        let (before, rest) = text.split_once('$')?;
        let (tag, body) = rest.split_once('$')?;
        Some((before, body.split_once(&format!("${tag}$"))?.1))
    };
    let is_plain = |text: &str| {
        text.bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte.is_ascii_whitespace())
    };
    split().is_some_and(|(before, after)| {
        is_plain(before) && is_plain(after.trim_end().trim_end_matches(';'))
    })
}

/// An SQLite statement that starts with `WITH` yields rows and writes only if it says `RETURNING`.
fn only_selects(sql: &str) -> bool {
    let statement = Statement::text(sql);
    let mut words = sql.as_bytes().windows("returning".len());
    statement.is_single
        && statement.verb == Verb::Select
        && !(first_word(sql).0.eq_ignore_ascii_case("with")
            && words.any(|word| word.eq_ignore_ascii_case(b"returning")))
}

/// Implements the methods that return one result. `$run` runs `$work` on a `$connection` for the
/// statement `$sql`.
macro_rules! executor_methods {
    ($run:ident) => {
        executor_methods!($run; execute => total, DB::QueryResult);
        executor_methods!($run; fetch_all => rows, Vec<DB::Row>);
        executor_methods!($run; fetch_optional => first_row, Option<DB::Row>);

        fn prepare_with<'e>(self, sql: SqlStr, parameters: &'e [DB::TypeInfo]) -> BoxFuture<'e, sqlx::Result<DB::Statement>>
        where
            'c: 'e,
        {
            $run!(self, sql, |c| c.watch(Statement::inert().named(), |c| DB::prepare(c.driver(), sql, parameters)))
        }

        fn describe<'e>(self, sql: SqlStr) -> BoxFuture<'e, sqlx::Result<Describe<DB>>>
        where
            'c: 'e,
        {
            $run!(self, sql, |c| c.watch(Statement::inert().named(), |c| DB::describe(c.driver(), sql)))
        }
    };
    ($run:ident; $name:ident => $method:ident, $output:ty) => {
        fn $name<'e, 'q: 'e, E>(self, query: E) -> BoxFuture<'e, sqlx::Result<$output>>
        where
            'c: 'e,
            E: 'q + Execute<'q, DB>,
        {
            let query = Query::new(query);
            $run!(self, query.sql, |c| c.$method(query))
        }
    };
}

macro_rules! on_this_connection {
    ($this:ident, $sql:expr, |$connection:ident| $work:expr) => {{
        let $connection = $this;
        Box::pin($work)
    }};
}

macro_rules! on_a_connection_of_its_own {
    ($this:ident, $sql:expr, |$connection:ident| $work:expr) => {{
        let (pool, origin) = (
            $this.clone(),
            $this.origin(|| Kind::of_statement($sql.as_str())),
        );
        Box::pin(async move {
            let mut $connection = pool.hold(origin).await?;
            $connection.name_after($sql.as_str());
            let output = $work.await?;
            $connection.check_out().await?;
            Ok(output)
        })
    }};
}

impl<'c, DB: Engine> Executor<'c> for &'c mut Conn<DB> {
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step<DB>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        let mut query = Query::new(query);
        let statement = self.classify(&mut query);
        self.mind_nesting();
        if !self.is_in_the_way(&statement) {
            return self.steps(query, statement).boxed();
        }
        Box::pin(try_stream! {
            self.make_way(statement).await?;
            for await step in self.steps(query, statement) {
                yield step?;
            }
        })
    }

    executor_methods!(on_this_connection);
}

/// This is what `&mut *savepoint` gives.
impl<'c, DB: Engine> Executor<'c> for &'c mut Transaction<DB> {
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step<DB>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        Executor::fetch_many(&mut **self, query)
    }

    executor_methods!(on_this_connection);
}

/// Each query is one guarded call. A breaker's error arrives inside `sqlx::Error`, where
/// [`BreakerError::find`](crate::BreakerError::find) finds it. For a row stream the deadline bounds
/// each wait, not the total.
impl<'c, DB: Engine, P: DatabasePool<Connection = Sqlx<DB>>> Executor<'c> for &'_ Guarded<P> {
    type Database = DB;

    fn fetch_many<'e, 'q: 'e, E>(self, query: E) -> BoxStream<'e, sqlx::Result<Step<DB>>>
    where
        'c: 'e,
        E: 'q + Execute<'q, DB>,
    {
        let mut query = Query::new(query);
        let (pool, origin) = (
            self.clone(),
            self.origin(|| Kind::of_statement(query.sql.as_str())),
        );
        Box::pin(try_stream! {
            let mut connection = pool.hold(origin).await?;
            connection.name_after(query.sql.as_str());
            let statement = connection.ready_for(&mut query).await?;
            for await step in connection.steps(query, statement) {
                yield step?;
            }
            connection.check_out().await?;
        })
    }

    executor_methods!(on_a_connection_of_its_own);
}
