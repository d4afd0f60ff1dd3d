use super::{AfterError, Dialect, InMemory, Switch};
use crate::{cause::CauseKind, database::rules::fault::FaultKind};

/// `SELECT 1` does not touch the file.
const PROBE: &str = "SELECT 1 FROM sqlite_master LIMIT 1";

pub const DIALECT: Dialect = Dialect {
    is_local: true,
    blocks_hosts: false,
    probe: PROBE,
    check: PROBE,
    // A writer takes its lock first, since upgrading a read lock never waits.
    begin: |_, read_only| {
        if read_only {
            "BEGIN"
        } else {
            "BEGIN IMMEDIATE"
        }
        .to_owned()
    },
    read_only_switch: Some(Switch {
        on: "PRAGMA query_only; PRAGMA query_only = ON",
        off: "PRAGMA query_only = OFF",
    }),
    after_error: AfterError::FailsIfOpen("BEGIN"),
    commit_errors_are_final: false,
    audit: None,
    receipts: None,
    autocommit: None,
    restore: None,
    reset: None,
    in_memory: Some(InMemory {
        test: "SELECT file = '' FROM pragma_database_list WHERE name = 'main'",
        schema: "SELECT name FROM main.sqlite_master ORDER BY name",
    }),
    server: None,
    position: None,
};

/// Says what an error with this extended result code means on an open connection.
pub fn fault(code: u32) -> FaultKind {
    const READONLY_DBMOVED: u32 = 1032;
    const IOERR_WRITE: u32 = 778;
    const IOERR_TRUNCATE: u32 = 1546;
    // The low byte is the primary code.
    match (code, code & 0xff) {
        (READONLY_DBMOVED, _) => FaultKind::Stale,
        (IOERR_WRITE | IOERR_TRUNCATE, _) | (_, 8 | 13) => FaultKind::CannotStore,
        (_, 5 | 6) => FaultKind::Conflict,
        (_, 10 | 11 | 26) => FaultKind::Damaged,
        (_, 19) => FaultKind::Constraint,
        _ => FaultKind::Answered,
    }
}

/// Says what an error with this extended result code means from opening the file.
pub fn refusal(code: u32) -> CauseKind {
    match fault(code) {
        FaultKind::Damaged => CauseKind::Storage,
        FaultKind::Conflict => CauseKind::TooManyConnections,
        _ => CauseKind::Unreachable,
    }
}
