//! deadpool-postgres, and the tokio-postgres clients in it.

mod client;
mod pipelined;

use std::{
    error::Error as StdError,
    sync::atomic::{AtomicU8, Ordering::Relaxed},
};

use async_trait::async_trait;
use deadpool_postgres::{
    Client, Manager, Pool,
    tokio_postgres::{
        Error, NoTls, SimpleQueryMessage,
        error::{DbError, Severity},
    },
};
use futures_util::{FutureExt, future::BoxFuture};

pub use self::{
    client::PgClient,
    pipelined::{Pipelined, PipelinedClient},
};
use super::deadpool::{self, Managed};
use crate::{
    cause::{Cause, CauseKind},
    database::backend::{
        Backend, Connection, Dialect, FaultKind, PoolStatus, Purpose, Rows, postgres_fault,
        postgres_refusal,
    },
};

pub struct TokioPostgres {
    managed: Managed<Manager>,
    /// What this lease has prepared, as a `client::Prepared`. A `Statement` does not show its text.
    prepared: AtomicU8,
}

impl From<Managed<Manager>> for TokioPostgres {
    fn from(managed: Managed<Manager>) -> Self {
        Self {
            managed,
            prepared: 0.into(),
        }
    }
}

impl TokioPostgres {
    fn note_prepared(&self, prepared: u8) {
        self.prepared.fetch_max(prepared, Relaxed);
    }
}

fn server_fault(error: &DbError) -> FaultKind {
    // PgBouncer sends only the severity field that a real server would translate.
    let is_fatal = matches!(
        error.parsed_severity(),
        Some(Severity::Fatal | Severity::Panic)
    ) || error.severity() == "FATAL";
    postgres_fault(error.code().code(), is_fatal, error.routine().is_some())
}

fn refusal(error: &Error) -> CauseKind {
    let is_io = error.is_closed()
        || error
            .source()
            .is_some_and(|source| source.is::<std::io::Error>());
    match error.as_db_error() {
        Some(error) => postgres_refusal(error.code().code(), error.message()),
        None if is_io => CauseKind::Unreachable,
        None => CauseKind::Misconfigured,
    }
}

#[async_trait]
impl Backend for Pool {
    type Connection = TokioPostgres;

    fn id(&self) -> usize {
        deadpool::id(self)
    }

    async fn connect(&self, _: usize, _: Purpose) -> Result<TokioPostgres, Cause> {
        Managed::connect(self, refusal).await.map(Into::into)
    }

    fn status(&self) -> Option<PoolStatus> {
        Some(deadpool::status(self))
    }

    async fn get(&self) -> Result<TokioPostgres, Cause> {
        Managed::get(self, refusal).await.map(Into::into)
    }

    fn discard_idle(&self) {
        self.retain(|_, _| false);
    }
}

const LEASED: &str = "only a connection of the pool is leased";

#[async_trait]
impl Connection for TokioPostgres {
    type Raw = Client;
    type Error = Error;
    const DIALECT: Option<&'static Dialect> = Some(Dialect::POSTGRES);
    const PIPELINES: bool = true;

    fn raw(&self) -> &Client {
        self.managed.object().expect(LEASED)
    }

    fn raw_mut(&mut self) -> &mut Client {
        match &mut self.managed {
            Managed::Pooled(Some(object)) => object,
            _ => unreachable!("{LEASED}"),
        }
    }

    fn diagnose(error: &(dyn StdError + 'static)) -> Option<FaultKind> {
        // A transparent wrapper leaves the driver's own error out of the chain.
        if let Some(error) = error.downcast_ref::<DbError>() {
            return Some(server_fault(error));
        }
        let error = error.downcast_ref::<Error>()?;
        Some(match error.as_db_error() {
            Some(error) => server_fault(error),
            // Socket errors stay with the connection's task. An I/O error here is from encoding or decoding.
            None if error.is_closed() => FaultKind::Lost,
            None => FaultKind::Client,
        })
    }

    async fn ping(&mut self) -> Result<(), Error> {
        self.managed.get_ref().check_connection().await
    }

    async fn ask(&mut self, sql: &str) -> Result<Rows, Error> {
        let row = |message| match message {
            SimpleQueryMessage::Row(row) => {
                let text = |index| {
                    row.try_get(index)
                        .ok()
                        .flatten()
                        .unwrap_or_default()
                        .to_owned()
                };
                Some((0..row.len()).map(text).collect())
            }
            _ => None,
        };
        Ok(self
            .managed
            .get_ref()
            .simple_query(sql)
            .await?
            .into_iter()
            .filter_map(row)
            .collect())
    }

    fn send(&self, sql: &'static str) -> bool {
        // The first poll hands it to the connection's task, which keeps the order.
        let _ = self.managed.get_ref().batch_execute(sql).now_or_never();
        true
    }

    async fn prepare(&mut self, sql: &'static str) -> Result<(), Error> {
        self.managed.get_ref().prepare_cached(sql).await.map(drop)
    }

    fn canceller(&self) -> Option<BoxFuture<'static, ()>> {
        // The key names this session, also through a pooler. The pool's TLS connector cannot be had,
        // so with TLS required this does nothing.
        let token = self.managed.get_ref().cancel_token();
        Some(async move { drop(token.cancel_query(NoTls).await) }.boxed())
    }

    fn key(&self) -> Option<u64> {
        self.managed.key()
    }

    fn give_back(self) -> Option<BoxFuture<'static, ()>> {
        self.managed.give_back();
        None
    }
}
