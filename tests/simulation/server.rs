//! A PostgreSQL server, as far as a pool can tell: sessions, transactions, and the core's own SQL.

use std::fmt;

use db_circuit_breaker::backend::Rows;

use crate::schedule::{Millis, Schedule};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Login,
    Identify,
    /// `SELECT 1`.
    Probe,
    Sessions,
    Cancel(usize),
    Status(usize),
    Ping,
    Begin,
    /// The statement of the call with this index.
    Statement(usize),
    Receipt,
    Commit,
    Rollback,
    IsInTransaction,
    Reset,
}

impl Request {
    pub fn parse(sql: &str) -> Option<Self> {
        let number_after = |text| sql.split_once(text)?.1.split_once(')')?.0.parse().ok();
        Some(match sql {
            "SELECT 1" => Self::Probe,
            "BEGIN" | "BEGIN READ ONLY" => Self::Begin,
            "COMMIT" => Self::Commit,
            "ROLLBACK" => Self::Rollback,
            "SELECT now() <> statement_timestamp()" => Self::IsInTransaction,
            _ if sql.starts_with("SELECT (SELECT count(*) FROM pg_settings") => Self::Identify,
            _ if sql.starts_with("SELECT pg_is_in_recovery(), EXISTS") => Self::Sessions,
            _ if sql.contains("txid_current_if_assigned") => Self::Receipt,
            _ if sql.contains("max_connections") => Self::Probe,
            _ if sql.starts_with("CLOSE ALL") => Self::Reset,
            _ if sql.starts_with("SELECT pg_cancel_backend") => {
                Self::Cancel(number_after("pg_stat_get_activity(")?)
            }
            _ => Self::Status(number_after("txid_status(")?),
        })
    }

    /// Whether it is sent for a caller, or to tidy up after one.
    pub fn is_of_lease(self) -> bool {
        use Request::{Cancel, Identify, Login, Probe, Sessions, Status};
        !matches!(
            self,
            Login | Identify | Probe | Sessions | Cancel(_) | Status(_)
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Refused,
    Full,
    Reset,
    Cancelled,
    /// The transaction has failed before.
    Aborted,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::error::Error for Failure {}

pub type Reply = Result<Rows, Failure>;

#[derive(Debug)]
pub struct Session {
    /// It is not shown to others before that.
    pub has_logged_in: bool,
    pub is_active: bool,
    pub blocked_until: Millis,
    pub changed_at: Millis,
    pub transaction: Option<usize>,
}

struct Transaction {
    run: u32,
    status: &'static str,
    has_failed: bool,
    write: Option<usize>,
}

#[derive(Default)]
pub struct Server {
    /// By the index of their connection, which serves as their process id.
    pub sessions: Vec<Option<Session>>,
    /// By the index of the call.
    pub commits: Vec<u32>,
    transactions: Vec<Transaction>,
    run: u32,
    is_anonymous: bool,
}

fn row(values: &[&dyn fmt::Display]) -> Vec<String> {
    values.iter().map(ToString::to_string).collect()
}

impl Server {
    pub fn new(schedule: &Schedule) -> Self {
        Self {
            commits: vec![0; schedule.calls.len()],
            is_anonymous: schedule.is_anonymous,
            ..Self::default()
        }
    }

    pub fn restart(&mut self) {
        self.run += 1;
    }

    pub fn end_session(&mut self, pid: usize) {
        if let Some(id) = self.sessions[pid]
            .take()
            .and_then(|session| session.transaction)
        {
            self.transactions[id].status = "aborted";
        }
    }

    pub fn fail_statement(&mut self, pid: usize) -> Reply {
        if let Some(id) = self.sessions[pid]
            .as_ref()
            .and_then(|session| session.transaction)
        {
            self.transactions[id].has_failed = true;
        }
        Err(Failure::Cancelled)
    }

    /// Carries out a request whose time is up. `writes` is for a call's statement.
    pub fn execute(&mut self, pid: usize, request: Request, writes: bool, now: Millis) -> Reply {
        let session = self.sessions[pid]
            .as_mut()
            .expect("only a session executes");
        let (id, run) = (session.transaction, self.run);
        let one = |values: &[&dyn fmt::Display]| Ok(vec![row(values)]);
        match (request, id.map(|id| &mut self.transactions[id])) {
            (Request::Commit | Request::Rollback, Some(open)) => {
                let commits = request == Request::Commit && !open.has_failed;
                open.status = if commits { "committed" } else { "aborted" };
                if let Some(call) = open.write.filter(|_| commits) {
                    self.commits[call] += 1;
                }
                session.transaction = None;
            }
            (Request::Login, _) => session.has_logged_in = true,
            (Request::Ping, _) => {}
            (_, Some(open)) if open.has_failed => return Err(Failure::Aborted),
            (Request::Begin, None) => {
                session.transaction = Some(self.transactions.len());
                let status = "in progress";
                self.transactions.push(Transaction {
                    run,
                    status,
                    has_failed: false,
                    write: None,
                });
            }
            (Request::Statement(call), Some(open)) if writes => open.write = Some(call),
            (Request::Statement(call), None) if writes => self.commits[call] += 1,
            (Request::Receipt, Some(_)) => return one(&[&id.unwrap_or(0), &run, &now]),
            (Request::Status(id), _) => {
                let asked = &self.transactions[id];
                return one(&[&if asked.run == run { asked.status } else { "" }]);
            }
            (Request::IsInTransaction, open) => {
                return one(&[&if open.is_some() { "t" } else { "f" }]);
            }
            (Request::Identify, _) => {
                let settings = if self.is_anonymous { 1 } else { 4 };
                return one(&[&settings, &pid, &0, &"server", &run]);
            }
            (Request::Sessions, _) => return Ok(self.describe_sessions(pid, now)),
            _ => {}
        }
        Ok(Rows::new())
    }

    fn describe_sessions(&self, asker: usize, now: Millis) -> Rows {
        let others = self
            .sessions
            .iter()
            .enumerate()
            .filter_map(|(pid, session)| {
                let session = session
                    .as_ref()
                    .filter(|it| pid != asker && it.has_logged_in)?;
                let is_idle = if session.is_active { "f" } else { "t" };
                let is_blocked = if now < session.blocked_until { "t" } else { "" };
                Some(row(&[
                    &pid,
                    &is_idle,
                    &(now - session.changed_at),
                    &is_blocked,
                    &is_blocked,
                ]))
            });
        std::iter::once(row(&[&"f", &"f", &"server", &self.run]))
            .chain(others)
            .collect()
    }
}
