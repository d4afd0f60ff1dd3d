use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::{AfterError, Audit, Dialect, Identity, Rows, Server, Switch, Warnings};
use crate::{
    cause::CauseKind,
    database::rules::{
        audit::Counters,
        fault::FaultKind,
        lookup::{Activity, HIDDEN, ServerId, SessionId, Sessions, Sight},
        role::{Role, Standing},
    },
};

macro_rules! address {
    () => {
        "CONCAT_WS(' ', @@hostname, @@port, @@server_id)"
    };
}

/// MariaDB 12 turned `read_only` from a number into a word.
macro_rules! is_read_only {
    () => {
        "(CONCAT(@@read_only) NOT IN ('0', 'OFF') OR CONCAT(@@innodb_read_only) NOT IN ('0', 'OFF'))"
    };
}

macro_rules! is_of_this_user {
    () => {
        "user = SUBSTRING_INDEX(USER(), '@', CHAR_LENGTH(USER()) - CHAR_LENGTH(REPLACE(USER(), '@', '')))"
    };
}

/// Any account can see MariaDB's count of replication threads. MySQL has none.
macro_rules! role {
    () => {
        concat!(
            "SELECT ",
            is_read_only!(),
            ", ",
            address!(),
            "; SHOW GLOBAL STATUS WHERE Variable_name IN ('Slaves_running', 'wsrep_cluster_state_uuid')"
        )
    };
}

pub const DIALECT: Dialect = Dialect {
    is_local: false,
    blocks_hosts: true,
    probe: "SELECT 1",
    // A query would change what `FOUND_ROWS()` gives.
    check: "/* circuit_breaker */",
    begin: |isolation, read_only| {
        let isolation =
            isolation.map(|level| format!("SET TRANSACTION ISOLATION LEVEL {}; ", level.sql()));
        let access = if read_only { " READ ONLY" } else { "" };
        format!("{}START TRANSACTION{access}", isolation.unwrap_or_default())
    },
    // The variable's name differs. MariaDB skips comments for MySQL 5.7 and later, and MySQL skips MariaDB's.
    read_only_switch: Some(Switch {
        on: "SELECT /*!50720 @@transaction_read_only */ /*M! @@tx_read_only */; SET SESSION TRANSACTION READ ONLY",
        off: "SET SESSION TRANSACTION READ WRITE",
    }),
    // Outside a transaction, the first of these does nothing.
    after_error: AfterError::FailsIfEnded(
        "SAVEPOINT circuit_breaker_end; RELEASE SAVEPOINT circuit_breaker_end",
    ),
    commit_errors_are_final: false,
    audit: Some(Audit {
        hold_commits: "SET autocommit = 0",
        counters: "SHOW SESSION STATUS WHERE Value <> '0' AND (Variable_name LIKE 'Com%' OR Variable_name \
            IN ('Handler_rollback', 'Innodb_deadlocks')); \
            SELECT 'Rolls_back_on_timeout', @@innodb_rollback_on_timeout + 0",
        read_counters,
        warnings: "SHOW WARNINGS",
        read_warnings,
        lasting_tables: "SELECT 1 FROM information_schema.tables WHERE table_schema NOT IN \
            ('information_schema', 'performance_schema', 'mysql', 'sys') AND engine NOT IN \
            (SELECT engine FROM information_schema.engines WHERE transactions = 'YES') LIMIT 1",
    }),
    receipts: None,
    autocommit: Some("SELECT @@autocommit"),
    restore: Some("UNLOCK TABLES; SET autocommit = 1"),
    reset: None,
    in_memory: None,
    server: Some(Server {
        identify,
        read_identity,
        sessions,
        read_sessions,
        fullness: concat!(
            "SHOW GLOBAL STATUS LIKE 'Threads_connected'; \
             SELECT @@max_connections, @@max_user_connections BETWEEN 1 AND count(*) \
             FROM information_schema.processlist WHERE ",
            is_of_this_user!()
        ),
        is_full,
        role: [
            concat!(
                role!(),
                "; SELECT 'appliers', count(*) FROM performance_schema.replication_applier_status \
                 WHERE service_state = 'ON' AND channel_name NOT LIKE 'group%' HAVING @@performance_schema"
            ),
            role!(),
        ],
        read_role,
        names: None,
    }),
    position: None,
};

/// Behind a proxy, connection ids are shared or made up. A named lock pins the connection to one
/// session, and the server itself says which.
fn identify(may_mark: bool) -> String {
    if !may_mark {
        return concat!("SELECT '', NULL, ", address!()).to_owned();
    }
    let name = format!(
        "circuit_breaker_{:032x}",
        fastrand::u128(..) ^ u128::from(std::process::id())
    );
    format!(
        "SELECT '{name}', IF(GET_LOCK('{name}', 0), IS_USED_LOCK('{name}'), NULL), {}",
        address!()
    )
}

fn read_identity(rows: &Rows) -> Identity {
    let Some([name, id, address]) = rows.first().map(Vec::as_slice) else {
        return Identity::default();
    };
    let server = ServerId {
        address: address.clone(),
        started: String::new(),
    };
    let session = || {
        let is_plain = name
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        is_plain.then_some(SessionId {
            server: server.clone(),
            id: id.parse().ok()?,
            began: String::new(),
            mark: name.clone(),
            // ProxySQL takes a plain `KILL n` for one of its own sessions, so the server makes the text.
            cancel: format!(
                "SET @circuit_breaker = IFNULL(CONCAT('KILL QUERY ', IS_USED_LOCK('{name}')), 'DO 0'); \
                 PREPARE circuit_breaker FROM @circuit_breaker; EXECUTE circuit_breaker"
            ),
        })
    };
    Identity {
        session: session(),
        server: Some(server),
        is_behind_pooler: false,
    }
}

/// While a session runs a trigger or a routine that another user defined, it is listed as that
/// user's, and so hidden. Its lock still shows it, and so does the count of running threads.
/// MariaDB lists an idle session as `Killed` from a cancel until its next statement.
/// A request that is queued for a thread pool is listed as idle too, so there it takes 30 s to tell.
/// A wait for a row lock has no state of its own, and an ordinary account sees only their count.
fn sessions(leases: &[Option<Arc<SessionId>>]) -> String {
    let by_lock = |session: &Arc<SessionId>| {
        format!(
            "; SELECT IS_USED_LOCK('{}'), 0, 0, 'User lock'",
            session.mark
        )
    };
    format!(
        "SELECT {}, @@log_bin + 0, {}, VERSION() NOT LIKE '%MariaDB%' AND @@event_scheduler = 'ON'; \
         SHOW GLOBAL STATUS WHERE Variable_name IN ('Innodb_row_lock_current_waits', 'Threads_running'); \
         SELECT id, (command = 'Sleep' OR (command = 'Killed' AND info IS NULL)) \
         AND (@@thread_handling = 'one-thread-per-connection' OR time >= 30), time, \
         state FROM information_schema.processlist \
         WHERE {} AND id <> CONNECTION_ID(){}",
        is_read_only!(),
        address!(),
        is_of_this_user!(),
        leases.iter().flatten().map(by_lock).collect::<String>()
    )
}

fn read_sessions(rows: &Rows) -> Option<Sessions> {
    let ([is_read_only, logs_changes, address, schedulers], rows) =
        rows.split_first().map(|(first, rest)| (&first[..], rest))?
    else {
        return None;
    };
    let count = |name| status(rows, name)?.parse::<usize>().ok();
    let session = |row: &Vec<String>| {
        let [id, is_idle, seconds, state] = &row[..] else {
            return None;
        };
        // The count goes up at each whole second of the server's clock.
        let at_least = seconds.parse::<u64>().unwrap_or(0).saturating_sub(1) * 1_000;
        let activity = if is_idle == "1" {
            Activity::Idle
        } else {
            Activity::Active
        };
        let wait = match state.as_str() {
            "User lock" => Some(Sight::Contended),
            _ => state.starts_with("Waiting for ").then_some(Sight::Blocked),
        };
        Some((id.parse().ok()?, activity(at_least), wait))
    };
    let (mut all, mut waits, mut seen) = (Vec::new(), FxHashMap::default(), FxHashSet::default());
    // A session that is listed comes first, and says more than its lock does.
    for (id, activity, wait) in rows.iter().filter_map(session) {
        if seen.insert(id) {
            all.push((id, activity));
            waits.extend(wait.map(|wait| (id, wait)));
        }
    }
    let active = all
        .iter()
        .filter(|(_, activity)| matches!(activity, Activity::Active(_)));
    if count("Innodb_row_lock_current_waits")
        .is_none_or(|waiting| 2 * waiting >= active.clone().count())
    {
        for (id, _) in active {
            waits.entry(*id).or_insert(Sight::Contended);
        }
    }
    // Only a statement of some age was certainly among the threads that were counted before it.
    let was_counted = |(_, activity): &&_| matches!(activity, Activity::Active(1..));
    let explained = 1 + usize::from(schedulers == "1") + all.iter().filter(was_counted).count();
    if count("Threads_running")? > explained {
        all.push((HIDDEN, Activity::Active(0)));
    }
    Some(Sessions {
        server: ServerId {
            address: address.clone(),
            started: String::new(),
        },
        is_writable: is_read_only == "0",
        may_have_replicas: logs_changes == "1",
        all,
        waits,
    })
}

fn is_full(rows: &Rows) -> bool {
    let number = |row: usize, column: usize| rows.get(row)?.get(column)?.parse::<u64>().ok();
    let (connected, most, is_user_at_limit) = (number(0, 1), number(1, 0), number(1, 1));
    (most.is_some() && connected >= most) || is_user_at_limit == Some(1)
}

fn read_role(rows: &Rows) -> Option<Role> {
    let [is_read_only, address] = &rows.first()?[..] else {
        return None;
    };
    let threads = status(rows, "Slaves_running").or(status(rows, "appliers"));
    let standing = match (is_read_only.as_str(), threads) {
        ("0", None) => Standing::Writable,
        ("0", Some("0")) => Standing::Primary,
        ("0", Some(_)) => Standing::WritableReplica,
        (_, None | Some("0")) => Standing::ReadOnly,
        (_, Some(_)) => Standing::Replica,
    };
    // The nodes of a Galera cluster hold the same data, and so count as one server.
    let cluster = status(rows, "wsrep_cluster_state_uuid").filter(|id| !id.is_empty());
    Some(Role {
        standing,
        timeline: None,
        server: cluster.unwrap_or(address).to_owned(),
    })
}

/// The value in the row that has this name.
fn status<'a>(rows: &'a [Vec<String>], name: &str) -> Option<&'a str> {
    rows.iter().find_map(|row| match &row[..] {
        [its_name, value] if its_name == name => Some(value.as_str()),
        _ => None,
    })
}

/// A statement counts as committing unless it is known not to. Those inside a procedure or an
/// `EXECUTE` are counted by themselves.
fn read_counters(rows: &Rows) -> Counters {
    const HARMLESS: &str = "admin compound dealloc delete do empty execute get ha help insert load prepare \
        release replace resignal savepoint select show signal stmt update";
    let mut counters = Counters {
        rolls_back_on_timeout: status(rows, "Rolls_back_on_timeout") != Some("0"),
        ..Counters::default()
    };
    for row in rows {
        let [name, count] = &row[..] else { continue };
        let verb = name.split('_').nth(1).unwrap_or_default();
        let counter = match name.as_str() {
            "Handler_rollback" => &mut counters.undos,
            "Com_rollback" => &mut counters.rollbacks,
            "Com_set_option" => &mut counters.settings,
            "Com_call_procedure" => &mut counters.calls,
            "Innodb_deadlocks" => &mut counters.deadlocks,
            "Com_rollback_to_savepoint" => continue,
            _ if !name.starts_with("Com_") || HARMLESS.split(' ').any(|known| known == verb) => {
                continue;
            }
            _ => &mut counters.commits,
        };
        *counter += count.parse().unwrap_or(0);
    }
    counters
}

fn read_warnings(rows: &Rows) -> Warnings {
    let has = |codes: &[&str]| {
        rows.iter()
            .any(|row| row.get(1).is_some_and(|code| codes.contains(&&**code)))
    };
    Warnings {
        are_of_rollback: has(&["1213"]),
        changes_remain: has(&["1196"]),
    }
}

/// Says what an error with this number means on an open connection.
pub fn fault(number: u16) -> FaultKind {
    match number {
        1213 | 1020 | 3101 => FaultKind::Conflict,
        1290 | 1792 | 1836 | 1874 => FaultKind::ReadOnly,
        1021 | 1114 => FaultKind::CannotStore,
        1305 => FaultKind::NoTransaction,
        1048 | 1062 | 1451 | 1452 | 3819 | 4025 => FaultKind::Constraint,
        // The session stays in its sandbox after the password has been renewed.
        1820 => FaultKind::Stale,
        1153 => FaultKind::OutOfStep,
        4031 => FaultKind::SessionEnded,
        1154..=1161 => FaultKind::Network,
        1053 | 1152 | 1927 | 2006 | 2013 => FaultKind::Lost,
        1030 | 1047 => FaultKind::Damaged,
        _ => FaultKind::Answered,
    }
}

/// Says what an error with this number means from a login.
pub fn refusal(number: u16) -> CauseKind {
    match number {
        1040 | 1203 | 1226 => CauseKind::TooManyConnections,
        1044 | 1045 | 1049 | 1129 | 1130 | 1698 | 1820 | 1862 | 3118 | 3159 | 3955 | 4150
        | 4151 => CauseKind::LoginRejected,
        1047 | 1053 | 3032 => CauseKind::NotAccepting,
        // The driver's own first statement sets the character set, collation, time zone and SQL mode.
        1064 | 1115 | 1193 | 1231 | 1253 | 1273 | 1298 => CauseKind::Misconfigured,
        _ => CauseKind::Unreachable,
    }
}
