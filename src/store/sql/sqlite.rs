use std::time::Duration;

use async_trait::async_trait;
use sqlx::{
    AssertSqlSafe, ConnectOptions, Executor, Sqlite, SqliteConnection,
    sqlite::{SqliteConnectOptions, SqliteSynchronous},
};

use super::{Flavour, Row, Server, Session, SqlStore};
use crate::{database::parse_url, error::ConfigError, store::StoreError};

static FLAVOUR: Flavour = Flavour {
    migrations: &[include_str!("../../../migrations/sqlite/0001_records.sql")],
    begin_migration: "BEGIN IMMEDIATE",
    has_history: "SELECT '', '', count(*) FROM sqlite_schema WHERE name = 'circuit_breaker_migrations'",
    now: "CAST(unixepoch('subsec') * 1000 AS INTEGER)",
    elements: "json_each($2)",
};

impl SqlStore {
    /// A store in the SQLite file at this path or `sqlite:` URL, for the processes of one host.
    ///
    /// # Errors
    /// If the URL is malformed.
    pub fn sqlite(url: &str) -> Result<Self, ConfigError> {
        Ok(Self::new(
            parse_url::<Sqlite>(url)?.disable_statement_logging().synchronous(SqliteSynchronous::Normal),
        ))
    }
}

#[async_trait]
impl Server for SqliteConnectOptions {
    fn flavour(&self) -> &'static Flavour {
        &FLAVOUR
    }

    async fn connect(&self, may_create: bool) -> Result<Box<dyn Session>, StoreError> {
        let options = self.clone().create_if_missing(may_create).busy_timeout(Duration::from_secs(2));
        let named = |error| StoreError::new(format_args!("{}: {error}", self.get_filename().display()));
        let mut connection = ConnectOptions::connect(&options).await.map_err(named)?;
        if may_create {
            // This does not wait for a lock. It fails only while another instance is doing the same.
            let _ = connection.execute("PRAGMA journal_mode = WAL").await;
        }
        Ok(Box::new(connection))
    }
}

#[async_trait]
impl Session for SqliteConnection {
    async fn script(&mut self, sql: &str) -> sqlx::Result<Vec<Row>> {
        self.query(sql, &[]).await
    }

    async fn query(&mut self, sql: &str, parameters: &[&str]) -> sqlx::Result<Vec<Row>> {
        let query = sqlx::query_as(AssertSqlSafe(sql.to_owned()));
        parameters.iter().fold(query, |query, text| query.bind(*text)).fetch_all(self).await
    }
}
