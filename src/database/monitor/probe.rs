//! One probe: a login if there is no control connection, and one question.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Weak},
};

use futures_util::FutureExt;

use crate::{
    cause::{Cause, CauseKind},
    circuit::Millis,
    database::{
        backend::{self, Connection, Purpose, fault_of, is_local},
        pool::{Connector, Errand, Pool, role},
        rules::{
            health::ProbeResult,
            lookup::{Lookup, SessionId},
        },
    },
};

/// Any answer shows that the database is up, so whatever the monitor needs to know serves as the probe.
pub enum Question<C: Connection> {
    Alive,
    /// With the sessions of the leases.
    Sessions(Vec<Option<Arc<SessionId>>>),
    Role,
    /// Whether the server has room for another client.
    Room,
    /// It is taken only once there is a connection, so that a login which fails loses none.
    Errand(Weak<Pool<C>>),
}

pub enum Answer {
    Nothing,
    Sessions(Lookup),
    IsWritable,
    Room { is_full: bool },
}

pub struct Probed<C> {
    pub result: ProbeResult,
    /// The connection, when the question was asked on it, and the answer.
    pub passed: Option<(C, Millis, Answer)>,
    pub began: Millis,
    pub has_logged_in: bool,
    pub epoch: u64,
    pub revision: u64,
}

pub async fn run<C: Connection>(
    connector: Arc<Connector<C>>,
    control: Option<C>,
    question: Question<C>,
) -> Probed<C> {
    let vitals = &connector.vitals;
    let (began, epoch, has_logged_in) = (vitals.now(), vitals.epoch(), control.is_none());
    let revision = connector.revision();
    let probe = async {
        // Until the database has answered once, its file may be one that the first call creates.
        let is_unborn = is_local::<C>() && vitals.answered.get().is_none();
        let mut connection = match control {
            Some(connection) => connection,
            None => {
                connector
                    .log_in(if is_unborn {
                        Purpose::Calls
                    } else {
                        Purpose::Probe
                    })
                    .await?
            }
        };
        let asked_at = vitals.now();
        let answer = ask(&mut connection, question, asked_at, || vitals.now()).await?;
        Ok((connection, asked_at, answer))
    };
    let panicked = |_| Err(Cause::new(CauseKind::Misconfigured, "connecting panicked"));
    let (result, passed) = match AssertUnwindSafe(probe)
        .catch_unwind()
        .await
        .unwrap_or_else(panicked)
    {
        Ok(passed) => (ProbeResult::Passed, Some(passed)),
        // A file that is locked is in use, not gone.
        Err(cause) if is_local::<C>() && cause.kind() == CauseKind::TooManyConnections => {
            (ProbeResult::Passed, None)
        }
        Err(cause) if has_logged_in => (ProbeResult::Failed(cause), None),
        Err(_) => (ProbeResult::Inconclusive, None),
    };
    Probed {
        result,
        passed,
        began,
        has_logged_in,
        epoch,
        revision,
    }
}

async fn ask<C: Connection>(
    connection: &mut C,
    question: Question<C>,
    asked_at: Millis,
    now: impl Fn() -> Millis,
) -> Result<Answer, Cause> {
    // An error of the server's own, as for a missing privilege, is an answer too.
    let split = |result: Result<_, C::Error>| match result.map_err(|error| fault_of::<C>(&error)) {
        Err(fault) if !fault.is_answer() => Err(fault.cause),
        result => Ok(result.map_err(|fault| fault.cause)),
    };
    let errand = match &question {
        Question::Errand(pool) => pool.upgrade().and_then(|pool| pool.take_errand()),
        _ => None,
    };
    if let Some(Errand { sql, reply }) = errand {
        let _ = reply.send(split(connection.ask(&sql).await)?);
        return Ok(Answer::Nothing);
    }
    match (
        question,
        C::DIALECT.and_then(|dialect| dialect.server.as_ref()),
    ) {
        (Question::Sessions(leases), Some(server)) => {
            let rows =
                split(connection.ask(&(server.sessions)(&leases)).await)?.unwrap_or_default();
            let lookup = |sessions| {
                Answer::Sessions(Lookup {
                    asked_at,
                    answered_at: now(),
                    sessions,
                })
            };
            Ok((server.read_sessions)(&rows).map_or(Answer::Nothing, lookup))
        }
        (Question::Room, Some(server)) => {
            let rows = split(connection.ask(server.fullness).await)?.unwrap_or_default();
            Ok(Answer::Room {
                is_full: (server.is_full)(&rows),
            })
        }
        (Question::Role, _) => Ok(match role(connection).await?.standing.takes_writes() {
            true => Answer::IsWritable,
            false => Answer::Nothing,
        }),
        _ => backend::probe(connection, Purpose::Probe)
            .await
            .map(|()| Answer::Nothing)
            .map_err(|fault| fault.cause),
    }
}
