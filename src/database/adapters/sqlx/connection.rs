//! An sqlx connection, as the core drives it.

use std::{
    error::Error as StdError,
    future::poll_fn,
    sync::{Arc, Mutex, OnceLock, PoisonError, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use async_trait::async_trait;
use futures_util::{
    FutureExt, StreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection as _, SqlSafeStr, SqlStr, error::DatabaseError,
};
use sqlx_core::transaction::TransactionManager;
use tokio::time::Instant;

use super::{
    carrier::Carrier,
    driver::{Engine, Options, Query, Running, Step, Switches, fault, refusal},
    socket::Socket,
};
use crate::{
    breaker::lock,
    cause::Cause,
    database::backend::{
        Connection, Dialect, FaultKind, Purpose, Rows, Statement, ask_postgres_for_transaction,
        fault_of,
    },
    error::BreakerError,
};

const SOMEWHERE: &str = "the socket is at rest or with a running statement";

/// It succeeds with no rows, even in a transaction that has been aborted.
const NO_STATEMENT: &str = "/* circuit_breaker */";

fn out_of_step() -> sqlx::Error {
    sqlx::Error::Protocol("the driver is reading the replies to earlier statements".into())
}

pub struct Sqlx<DB: Engine> {
    /// It is empty while a running statement owns it.
    socket: OnceLock<Box<Socket<DB>>>,
    running: Mutex<Option<DB::Running>>,
    pub(super) switches: Option<Arc<Switches>>,
    pub(super) carrier: Option<Carrier<DB>>,
    is_in_managed_transaction: bool,
    /// The application has had the driver's own connection, and no reply has been verified since.
    may_be_behind: bool,
    /// Only a connection of the built-in pool has one.
    pub(super) history: Option<History>,
}

#[derive(Clone, Copy)]
pub struct History {
    pub opened_at: Instant,
    /// How often the pool had evicted its connections when this one's login began.
    pub evictions: u64,
    pub has_been_lent: bool,
}

impl<DB: Engine> Sqlx<DB> {
    pub fn new(socket: Socket<DB>) -> Self {
        Self {
            socket: Box::new(socket).into(),
            running: Mutex::default(),
            switches: None,
            carrier: None,
            is_in_managed_transaction: false,
            may_be_behind: false,
            history: None,
        }
    }

    pub async fn connect(options: &Options<DB>, purpose: Purpose) -> Result<Self, Cause> {
        let plain = async |options: &Options<DB>| {
            let connection = options.connect().await?;
            Ok(Self::new(Socket::Own(connection)))
        };
        let connected = match purpose {
            Purpose::Probe => plain(&DB::probe_options(options)).await,
            Purpose::Calls => match Carrier::log_in(options).await {
                Ok(Some((carrier, connection))) => Ok(Self {
                    carrier: Some(carrier),
                    ..Self::new(Socket::pooled(connection))
                }),
                // This shows the error that was hidden.
                Ok(None) => plain(options).await,
                Err(error) => Err(error),
            },
        };
        connected.map_err(|error| refusal::<DB>(&error, options).with_driver_error(error))
    }

    /// The socket. A statement that was left running is dropped, as it would have been with sqlx.
    fn socket(&self) -> &Socket<DB> {
        self.socket
            .get_or_init(|| lock(&self.running).take().expect(SOMEWHERE).stop())
    }

    pub(super) fn take_socket(&mut self) -> Box<Socket<DB>> {
        self.socket();
        self.socket.take().expect(SOMEWHERE)
    }

    /// The driver's connection, free of any `sqlx::Pool`.
    pub(super) fn detach(mut self) -> DB::Connection {
        let socket = self.take_socket().into_pooled();
        socket.map_or_else(|own| own, |pooled| pooled.detach())
    }

    /// Takes back a socket that the application has had.
    pub(super) fn put_socket(&mut self, socket: Socket<DB>) {
        self.socket = Box::new(socket).into();
        self.may_be_behind = DB::CAN_FALL_BEHIND;
    }

    /// The driver's connection, for a statement that this crate sends or watches.
    pub fn driver(&mut self) -> &mut DB::Connection {
        self.socket();
        self.socket.get_mut().expect(SOMEWHERE).get_mut()
    }

    pub fn fetch_many(
        &mut self,
        query: Query<DB>,
        statement: &Statement,
    ) -> BoxStream<'_, sqlx::Result<Step<DB>>> {
        if !DB::must_finish(statement) {
            return DB::fetch_many(self.driver(), query);
        }
        // One that is never polled must never run, so it takes the socket only then.
        let mut query = Some(query);
        let steps = stream::poll_fn(move |cx| {
            if let Some(query) = query.take() {
                let running = DB::Running::start(self.take_socket(), query);
                self.running = Some(running).into();
            }
            self.poll_running(cx)
        });
        steps.boxed()
    }

    fn poll_running(&mut self, cx: &mut Context<'_>) -> Poll<Option<sqlx::Result<Step<DB>>>> {
        let Some(running) = self
            .running
            .get_mut()
            .unwrap_or_else(PoisonError::into_inner)
        else {
            return Poll::Ready(None);
        };
        let step = ready!(running.poll_next(cx));
        if !matches!(step, Some(Ok(_))) {
            self.socket();
        }
        Poll::Ready(step)
    }

    /// Sends `sql` the way that sqlx sends a BEGIN, and returns whether a transaction is open
    /// afterwards. That is the only way to see the server's status, and to keep sqlx from sending
    /// the text a second time.
    pub async fn send_as_begin(&mut self, sql: SqlStr) -> sqlx::Result<bool> {
        match DB::TransactionManager::begin(self.driver(), Some(sql)).await {
            Ok(()) | Err(sqlx::Error::InvalidSavePointStatement) => Ok(true),
            Err(sqlx::Error::BeginFailed) => Ok(false),
            Err(error) => Err(error),
        }
    }

    /// How many nested transactions sqlx counts as open.
    pub fn depth(&self) -> usize {
        DB::TransactionManager::get_transaction_depth(self.socket().get())
    }

    /// A `COPY` that is dropped leaves a reply that sqlx does not count, and each
    /// statement then gets the reply to the one before. So this one ends in a value that identifies it.
    async fn ask_with_echo(&mut self, sql: &str) -> sqlx::Result<Rows> {
        let echo = fastrand::u64(..).to_string();
        let verified = |mut rows: Rows| {
            let last = rows.pop_if(|last| last.first() == Some(&echo));
            last.map(|_| rows).ok_or_else(out_of_step)
        };
        let reply = DB::ask(self.driver(), &format!("{sql}\n; SELECT '{echo}'")).await;
        let error = match reply {
            Ok(rows) => match verified(rows) {
                Ok(rows) => {
                    self.may_be_behind = false;
                    return Ok(rows);
                }
                Err(error) => error,
            },
            Err(error) if fault_of::<Self>(&error).is_answer() => error,
            Err(error) => return Err(error),
        };
        // If the driver is one reply behind, this brings the true one.
        match DB::ask(self.driver(), NO_STATEMENT).await? {
            rows if rows.is_empty() => Err(error),
            rows => verified(rows),
        }
    }

    fn bar_commits(&self, is_barred: bool) {
        if let Some(switches) = &self.switches {
            switches.bar_commits.store(is_barred, Relaxed);
        }
    }

    /// Ends the outermost transaction through sqlx, so that its count of them stays right.
    async fn end(&mut self, commits: bool) -> sqlx::Result<()> {
        self.is_in_managed_transaction = false;
        self.bar_commits(false);
        let mut guard = RollsBack::<DB>(Some(self.driver()));
        let connection = guard.0.as_deref_mut().expect("it is disarmed only below");
        let result = match commits {
            true => DB::TransactionManager::commit(connection).await,
            false => DB::TransactionManager::rollback(connection).await,
        };
        guard.0 = None;
        result
    }
}

/// Does what sqlx's `Transaction` does when it is dropped in mid-commit, which its drivers count on.
struct RollsBack<'a, DB: Engine>(Option<&'a mut DB::Connection>);

impl<DB: Engine> Drop for RollsBack<'_, DB> {
    fn drop(&mut self) {
        self.0.take().map(DB::TransactionManager::start_rollback);
    }
}

/// Keeps SQLite's statement interrupted until it is dropped.
struct Stopping(Arc<Switches>);

impl Drop for Stopping {
    fn drop(&mut self) {
        self.0.stop.store(false, Relaxed);
    }
}

#[async_trait]
impl<DB: Engine> Connection for Sqlx<DB> {
    type Raw = DB::Connection;
    type Error = sqlx::Error;
    const DIALECT: Option<&'static Dialect> = Some(DB::DIALECT);
    const SENDS_SHARED: bool = false;

    fn raw(&self) -> &DB::Connection {
        self.socket().get()
    }

    fn raw_mut(&mut self) -> &mut DB::Connection {
        // Some errors make SQLite roll back by itself. If one goes unseen, the next write would commit.
        self.bar_commits(self.is_in_managed_transaction);
        self.may_be_behind = DB::CAN_FALL_BEHIND;
        self.driver()
    }

    fn diagnose(error: &(dyn StdError + 'static)) -> Option<FaultKind> {
        // A transparent wrapper leaves `sqlx::Error` itself out of the chain.
        match error.downcast_ref::<Box<dyn DatabaseError>>() {
            Some(error) => DB::interpret(&**error).map(|(kind, _)| kind),
            None => error.downcast_ref().map(fault::<DB>),
        }
    }

    async fn ping(&mut self) -> sqlx::Result<()> {
        self.driver().ping().await
    }

    async fn ask(&mut self, sql: &str) -> sqlx::Result<Rows> {
        match self.may_be_behind {
            true => Box::pin(self.ask_with_echo(sql)).await,
            false => DB::ask(self.driver(), sql).await,
        }
    }

    fn is_in_step(&self) -> bool {
        !self.may_be_behind
    }

    fn send_mut(&mut self, sql: &'static str) -> bool {
        // One poll queues it. The driver reads the reply ahead of its next statement.
        let ask = tokio::task::coop::unconstrained(DB::ask(self.driver(), sql));
        let _ = ask.now_or_never();
        true
    }

    async fn drain(&mut self) -> sqlx::Result<()> {
        while poll_fn(|cx| self.poll_running(cx))
            .await
            .transpose()?
            .is_some()
        {}
        // SQLite has nothing to flush, and takes its requests in order.
        if DB::DIALECT.is_local {
            self.driver().ping().await
        } else {
            self.driver().flush().await
        }
    }

    async fn begin(&mut self, sql: String) -> sqlx::Result<()> {
        self.is_in_managed_transaction = true;
        DB::TransactionManager::begin(self.driver(), Some(AssertSqlSafe(sql).into_sql_str())).await
    }

    async fn commit(&mut self) -> sqlx::Result<()> {
        if self.may_be_behind {
            self.ask("SELECT 1").await?;
        }
        // At any other count, sqlx would send nothing or release a savepoint, and report success.
        match self.depth() {
            _ if self.may_be_behind => Err(out_of_step()),
            1 => self.end(true).await,
            _ => Err(sqlx::Error::Protocol(
                "a nested transaction was leaked, or ended the one around it".into(),
            )),
        }
    }

    async fn rollback(&mut self) -> sqlx::Result<()> {
        for _ in 1..self.depth() {
            DB::TransactionManager::start_rollback(self.driver());
            // Its savepoint may be gone. If the connection is too, the next request says so.
            let _ = self.drain().await;
        }
        if self.depth() > 0 {
            return self.end(false).await;
        }
        self.end(false).await?;
        // SQLite refuses a ROLLBACK outside a transaction, and a savepoint starts one.
        let sql = if DB::DIALECT.is_local {
            "SAVEPOINT circuit_breaker; ROLLBACK"
        } else {
            "ROLLBACK"
        };
        self.ask(sql).await.map(drop)
    }

    async fn is_in_transaction(&mut self) -> sqlx::Result<bool> {
        match DB::NOTHING {
            Some(nothing) => self.send_as_begin(nothing.into_sql_str()).await,
            None => Ok(self.depth() > 0 || ask_postgres_for_transaction(self).await?),
        }
    }

    async fn prepare(&mut self, sql: &'static str) -> sqlx::Result<()> {
        DB::prepare(self.driver(), sql.into_sql_str(), &[])
            .await
            .map(drop)
    }

    fn canceller(&self) -> Option<BoxFuture<'static, ()>> {
        let stopping = Stopping(self.switches.clone()?);
        Some(Box::pin(async move {
            let stopping = stopping;
            stopping.0.stop.store(true, Relaxed);
            std::future::pending().await
        }))
    }

    fn shrink(&mut self) {
        self.driver().shrink_buffers();
    }

    fn embed(error: BreakerError) -> Option<sqlx::Error> {
        Some(error.into())
    }

    fn annotate(error: sqlx::Error, verdict: BreakerError) -> sqlx::Error {
        verdict
            .map_cause(|cause| cause.with_driver_error(error))
            .into()
    }

    fn give_back(mut self) -> Option<BoxFuture<'static, ()>> {
        let mut pooled = self.take_socket().into_pooled().ok()?;
        // Dropping it would do the same in a task that nobody can stop.
        Some(pooled.return_to_pool().boxed())
    }

    async fn close(self) {
        // The socket closes either way.
        let _ = self.detach().close().await;
    }
}
