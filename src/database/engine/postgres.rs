use std::sync::Arc;

use super::{AfterError, Dialect, Identity, Names, Receipts, Rows, SET_END, Server, value};
use crate::{
    cause::CauseKind,
    database::rules::{
        fault::FaultKind,
        lookup::{Activity, ServerId, SessionId, Sessions, Sight},
        role::{Role, Standing},
    },
};

/// Selects `t` in a transaction block. Outside one, the two times are the same by definition.
pub const IS_IN_TRANSACTION: &str = "SELECT now() <> statement_timestamp()";

/// It is asked for last, since a query would fix the snapshot ahead of the caller's `LOCK TABLE`.
/// It gives a transaction that has not written no id.
const RECEIPT: &str = "SAVEPOINT circuit_breaker_end; SELECT txid_current_if_assigned(), \
    (date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint, (date_part('epoch', now()) * 1000)::bigint";

/// Times are compared as whole milliseconds, whose text no setting of the session changes.
macro_rules! server_id {
    () => {
        "concat(inet_server_addr(), ' ', inet_server_port()), \
         (date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint"
    };
}

/// Drivers send these settings in their startup packet, and sqlx sends all four. A pooler's own
/// login does not, and applies them later or not at all.
const IDENTIFY: &str = concat!(
    "SELECT (SELECT count(*) FROM pg_settings WHERE source = 'client' \
     AND name IN ('DateStyle', 'TimeZone', 'client_encoding', 'extra_float_digits')), \
     pid, (date_part('epoch', backend_start) * 1000)::bigint, ",
    server_id!(),
    " FROM pg_stat_get_activity(pg_backend_pid())"
);

/// A state that is hidden or not tracked counts as active. The pool may have changed its user since
/// it opened a session, and then only a lock shows that one is at work.
fn sessions(leases: &[Option<Arc<SessionId>>]) -> String {
    let known: Vec<_> = leases
        .iter()
        .flatten()
        .map(|session| session.id.to_string())
        .collect();
    let unknown = match known.len() < leases.len() {
        true => {
            "OR (usename IS NOT NULL AND application_name = current_setting('application_name') \
                 AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'virtualxid'))"
        }
        false => "",
    };
    format!(
        "SELECT pg_is_in_recovery(), EXISTS (SELECT FROM pg_stat_replication), {}; \
         SELECT pid, state LIKE 'idle%', (date_part('epoch', clock_timestamp() - state_change) * 1000)::bigint, \
         wait_event_type = 'Lock', wait_event IN ('relation', 'SyncRep') \
         FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid() \
         AND (usename = session_user OR pid = ANY ('{{{}}}'::int[]) {unknown})",
        server_id!(),
        known.join(",")
    )
}

/// A pooler that tracks prepared statements gives them names of its own.
macro_rules! named_by_a_driver {
    () => {
        "FROM pg_prepared_statements WHERE name ~ '^(sqlx_s_|s)[0-9]+$'"
    };
}

pub const DIALECT: Dialect = Dialect {
    is_local: false,
    blocks_hosts: false,
    probe: "SELECT 1",
    check: "SELECT 1",
    begin: |isolation, read_only| {
        let isolation = isolation.map(|level| format!(" ISOLATION LEVEL {}", level.sql()));
        let access = if read_only { " READ ONLY" } else { "" };
        format!("BEGIN{}{access}", isolation.unwrap_or_default())
    },
    read_only_switch: None,
    // A bare COMMIT of an aborted transaction rolls back and reports no error.
    after_error: AfterError::Aborts(SET_END),
    commit_errors_are_final: true,
    audit: None,
    receipts: Some(Receipts {
        issue: RECEIPT,
        issue_id: "SELECT txid_current_if_assigned()",
        status: status_query,
    }),
    autocommit: None,
    restore: None,
    // This is `DISCARD ALL` without the part that would drop the driver's prepared statements.
    reset: Some(
        "CLOSE ALL; SET SESSION AUTHORIZATION DEFAULT; RESET ROLE; RESET ALL; UNLISTEN *; \
         SELECT pg_advisory_unlock_all(); DISCARD TEMP; DISCARD SEQUENCES",
    ),
    in_memory: None,
    server: Some(Server {
        identify: |_| IDENTIFY.to_owned(),
        read_identity,
        sessions,
        read_sessions,
        fullness: "SELECT count(*) >= current_setting('max_connections')::int \
             - current_setting('superuser_reserved_connections')::int \
             OR count(*) FILTER (WHERE usename = session_user) \
             >= (SELECT nullif(rolconnlimit, -1) FROM pg_roles WHERE rolname = session_user) \
             OR count(*) FILTER (WHERE datname = current_database()) \
             >= (SELECT nullif(datconnlimit, -1) FROM pg_database WHERE datname = current_database()) \
             FROM pg_stat_activity WHERE datname IS NOT NULL AND usename IS NOT NULL",
        is_full: |rows| value(rows) == Some("t"),
        // What a hook or a caller has set for one session says nothing of the server.
        role: [
            "SELECT pg_is_in_recovery(), \
             (SELECT reset_val FROM pg_settings WHERE name = 'default_transaction_read_only'), \
             date_part('epoch', pg_postmaster_start_time()), system_identifier, \
             CASE WHEN NOT pg_is_in_recovery() THEN left(pg_walfile_name(pg_current_wal_lsn()), 8) \
             ELSE (SELECT to_hex(greatest(timeline_id, min_recovery_end_timeline)) \
             FROM pg_control_checkpoint(), pg_control_recovery()) END \
             FROM pg_control_system()",
            "SELECT pg_is_in_recovery(), current_setting('default_transaction_read_only'), '', '', ''",
        ],
        read_role,
        names: Some(Names {
            // Older ones may be from before the pooler was told to keep them apart.
            any: concat!(
                "SELECT 1 ",
                named_by_a_driver!(),
                " AND prepare_time > clock_timestamp() - interval '5 seconds'"
            ),
            marker: "SELECT 1 AS circuit_breaker",
            remove_marker: concat!(
                "DO $$ DECLARE marker text; BEGIN FOR marker IN SELECT name ",
                named_by_a_driver!(),
                " AND statement = 'SELECT 1 AS circuit_breaker' \
                 LOOP EXECUTE format('DEALLOCATE %I', marker); END LOOP; END $$"
            ),
        }),
    }),
    position: Some(
        "SELECT (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn() \
         ELSE pg_current_wal_flush_lsn() END - '0/0')::bigint",
    ),
};

/// Ids may be handed out anew after a restart, on another server, and after a crash, which keeps the
/// postmaster but resets the statistics. With synchronous standbys, "committed" on the primary does
/// not yet mean that one of them has it.
fn status_query(receipt: &[String]) -> Option<String> {
    let [id, started, began] = receipt else {
        return None;
    };
    let (id, started, began): (u64, u64, u64) =
        (id.parse().ok()?, started.parse().ok()?, began.parse().ok()?);
    Some(format!(
        "SELECT CASE WHEN (date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint = {started} \
         AND date_part('epoch', pg_stat_get_bgwriter_stat_reset_time()) * 1000 < {began} \
         THEN nullif(txid_status({id}), CASE WHEN current_setting('synchronous_standby_names') <> '' THEN 'committed' END) END"
    ))
}

fn read_identity(rows: &Rows) -> Identity {
    let Some([settings, pid, began, address, started]) = rows.first().map(Vec::as_slice) else {
        return Identity::default();
    };
    let server = ServerId {
        address: address.clone(),
        started: started.clone(),
    };
    let session = || {
        let (id, began): (u64, u64) = (pid.parse().ok()?, began.parse().ok()?);
        Some(SessionId {
            server: server.clone(),
            id,
            began: began.to_string(),
            mark: String::new(),
            // The start time keeps a reused process id from being hit.
            cancel: format!(
                "SELECT pg_cancel_backend(pid) FROM pg_stat_get_activity({id}) \
                 WHERE (date_part('epoch', backend_start) * 1000)::bigint = {began}"
            ),
        })
    };
    Identity {
        session: session().filter(|_| settings == "4"),
        is_behind_pooler: settings == "0",
        server: Some(server),
    }
}

fn read_sessions(rows: &Rows) -> Option<Sessions> {
    let ([is_standby, has_replicas, address, started], sessions) =
        rows.split_first().map(|(first, rest)| (&first[..], rest))?
    else {
        return None;
    };
    let session = |row: &Vec<String>| {
        let [pid, is_idle, age, ..] = &row[..] else {
            return None;
        };
        let activity = if is_idle == "t" {
            Activity::Idle
        } else {
            Activity::Active
        };
        Some((pid.parse().ok()?, activity(age.parse().unwrap_or(0))))
    };
    let wait = |row: &Vec<String>| match &row[..] {
        [pid, .., is_for_all] if is_for_all == "t" => Some((pid.parse().ok()?, Sight::Blocked)),
        [pid, .., is_for_lock, _] if is_for_lock == "t" => {
            Some((pid.parse().ok()?, Sight::Contended))
        }
        _ => None,
    };
    Some(Sessions {
        server: ServerId {
            address: address.clone(),
            started: started.clone(),
        },
        is_writable: is_standby == "f",
        may_have_replicas: has_replicas == "t",
        all: sessions.iter().map(session).collect::<Option<_>>()?,
        waits: sessions.iter().filter_map(wait).collect(),
    })
}

fn read_role(rows: &Rows) -> Option<Role> {
    let [is_standby, read_only, started, cluster, timeline] = &rows.first()?[..] else {
        return None;
    };
    Some(Role {
        standing: match (is_standby.as_str(), read_only.as_str()) {
            ("t", _) => Standing::Replica,
            (_, "on") => Standing::ReadOnly,
            _ => Standing::Primary,
        },
        timeline: u32::from_str_radix(timeline, 16)
            .ok()
            .map(|timeline| (cluster.clone(), timeline)),
        server: started.clone(),
    })
}

/// Says what an error with this SQLSTATE means on an open connection. `has_routine` if it names the
/// routine that raised it, as the server's own errors do and a proxy's do not.
pub fn fault(sqlstate: &str, is_fatal: bool, has_routine: bool) -> FaultKind {
    match (sqlstate, is_fatal) {
        // It is the server's link to another, as with dblink or a foreign table.
        ("08000" | "08003" | "08006", false) if has_routine => FaultKind::Answered,
        ("25P03" | "25P04" | "57P05" | "40001", true) => FaultKind::SessionEnded,
        // A proxy may report its lost server as a plain error. 08P01 is also a wrong parameter count.
        (_, true) | ("08000" | "08003" | "08006" | "08007" | "40003", _) => FaultKind::Lost,
        ("40001" | "40P01", _) => FaultKind::Conflict,
        ("25006", _) => FaultKind::ReadOnly,
        ("25P01" | "25P02" | "3B001", _) => FaultKind::NoTransaction,
        ("53100", _) => FaultKind::CannotStore,
        ("42P05" | "26000", _) => FaultKind::StatementName,
        // This is what a type that the driver has cached gives once it has been dropped.
        ("XX000", _) => FaultKind::Stale,
        ("58030" | "XX001" | "XX002", _) => FaultKind::Damaged,
        _ if sqlstate.starts_with("23") => FaultKind::Constraint,
        _ => FaultKind::Answered,
    }
}

/// Says what an error with this SQLSTATE and message means from a login.
pub fn refusal(sqlstate: &str, message: &str) -> CauseKind {
    match sqlstate {
        "08P01" => pgbouncer_refusal(message),
        "53300" => CauseKind::TooManyConnections,
        "28000" | "28P01" | "3D000" | "42501" | "55000" => CauseKind::LoginRejected,
        _ if sqlstate.starts_with("57") || sqlstate.starts_with("53") => CauseKind::NotAccepting,
        _ if sqlstate.starts_with("08") => CauseKind::Unreachable,
        _ => CauseKind::Misconfigured,
    }
}

/// PgBouncer gives all of its own errors one SQLSTATE, and never translates their text.
fn pgbouncer_refusal(message: &str) -> CauseKind {
    let starts = |starts: &[&str]| starts.iter().any(|start| message.starts_with(start));
    // The rest of this one is what the server told the pooler, and says nothing of our login.
    if starts(&["server login has been failing"]) {
        CauseKind::Unreachable
    } else if starts(&["no more connections allowed", "client connections exceeded"]) {
        CauseKind::TooManyConnections
    } else if starts(&["no such user", "no such database", "login rejected"])
        || message.ends_with("authentication failed")
    {
        CauseKind::LoginRejected
    } else if starts(&["unsupported startup parameter", "SSL required"]) {
        CauseKind::Misconfigured
    } else {
        CauseKind::Unreachable
    }
}
