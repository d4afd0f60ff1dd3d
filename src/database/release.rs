//! The only place where a lease's connection goes back to its pool, or is closed.

use std::pin::pin;

use futures_util::future::BoxFuture;
use tokio::time::{sleep, timeout};

use super::{
    backend::{Connection, Hook, is_local},
    engine::Dialect,
    pool::{Grant, is_in_memory, role},
    rules::{
        fate::{Aftercare, Disposition, Means, disposition},
        hosts::Reply,
        session::{Sent, Session, Tx, Wear},
        timing::{CANCEL_GRACE, SETTLE_LIMIT},
    },
    vitals::{Vitals, spawn},
};
use crate::{
    cause::{Cause, CauseKind},
    circuit::Millis,
};

/// `patience` is how long its caller stayed, if that was mostly in the queue. `undo` puts back a
/// setting that this crate changed.
pub fn release<C: Connection>(
    grant: Grant<C>,
    patience: Option<Millis>,
    undo: Option<&'static str>,
) {
    let means = Means {
        can_cancel: grant.pooled().session.is_some() || is_local::<C>(),
        has_after_release: grant.pool().has_after_release,
        may_be_behind: !grant.pooled().connection.is_in_step(),
    };
    let (disposition, answered_at, is_typical, was_cut_off) = grant.tracker.session(|session| {
        (
            disposition(session, means),
            session.answered_at,
            session.fault.is_none() && session.sent != Sent::Nothing,
            session.is_cut_off(),
        )
    });
    match disposition {
        Disposition::Reuse => grant.keep(answered_at, is_typical),
        Disposition::Close => grant.discard(),
        Disposition::Drain { may_cancel, then } => {
            grant.abandon(was_cut_off, patience.filter(|_| was_cut_off));
            spawn(recover(
                grant,
                Recovery {
                    may_cancel,
                    then,
                    undo,
                    was_cut_off,
                },
            ));
        }
    }
}

#[derive(Clone, Copy)]
struct Recovery {
    may_cancel: bool,
    then: Aftercare,
    undo: Option<&'static str>,
    was_cut_off: bool,
}

/// The connection keeps its slot for as long as this takes, so the pool bounds the server's load.
async fn recover<C: Connection>(mut grant: Grant<C>, recovery: Recovery) {
    let tracker = grant.tracker.clone();
    let is_kept = match C::DIALECT {
        Some(dialect) => tracker
            .unless_halted(pin!(tidy(&mut grant, dialect, recovery)))
            .await
            .flatten(),
        // Nothing can be asked about it, so one that was cut off cannot be shown clean.
        None => Some(recovery.then == Aftercare::Keep && !recovery.was_cut_off),
    };
    let is_kept = match is_kept {
        Some(true) if grant.pool().has_after_release => {
            let hook = pin!(after_release(&mut grant));
            tracker.unless_halted(hook).await.flatten()
        }
        is_kept => is_kept,
    };
    let (answered_at, is_typical) =
        tracker.session(|session| (session.answered_at, session.fault.is_none()));
    match is_kept {
        Some(true) => grant.keep(answered_at, is_typical),
        Some(false) => grant.close(is_typical),
        None => grant.discard(),
    }
}

/// Returns whether the connection is fit for the next caller, or `None` if it has failed.
async fn tidy<C: Connection>(
    grant: &mut Grant<C>,
    dialect: &Dialect,
    recovery: Recovery,
) -> Option<bool> {
    let is_cancel_over = wait_out(grant, recovery).await?;
    let session = grant.tracker.session(|session| session.clone());
    end_transaction(grant, &session).await?;
    let restore = dialect.restore.filter(|_| session.wear >= Wear::Altered);
    let settings: Vec<_> = restore.into_iter().chain(recovery.undo).collect();
    if !settings.is_empty() {
        grant.ask(&settings.join("; ")).await.ok()?;
    }
    if !grant.pooled().connection.is_in_step() {
        grant.ask(dialect.probe).await.ok()?;
        grant.pooled().connection.is_in_step().then_some(())?;
    }
    if session.had_refused_write {
        confirm_read_only(grant).await?;
    }
    if session.wear >= Wear::Bulky {
        // The driver lets go of its old buffer only at its next read.
        grant.parts().0.shrink();
        if session.wear == Wear::Bulky {
            grant.ping().await.ok()?;
        }
    }
    let is_kept = match recovery.then {
        Aftercare::Keep => is_cancel_over,
        Aftercare::Reset => is_cancel_over && reset(grant, dialect).await?,
        Aftercare::Replace => false,
    };
    Some(is_kept || is_in_memory(grant.parts().0).await)
}

/// The hook may be all that keeps one caller's state from the next, so unless it has succeeded the
/// connection is not used again.
async fn after_release<C: Connection>(grant: &mut Grant<C>) -> Option<bool> {
    let limit = grant.pool().connector.backend.limits().connect_timeout;
    let (hook, vitals) = (Hook::AfterRelease, grant.tracker.vitals.clone());
    let is_kept = match timeout(limit, grant.run_hook(hook)).await {
        Ok(Ok(is_kept)) => Some(is_kept),
        Ok(Err(error)) => {
            warn_of_hook(&vitals, &Cause::of(CauseKind::Failed, &error));
            grant
                .tracker
                .session(|session| session.is_usable())
                .then_some(false)
        }
        Err(_) => {
            warn_of_hook(&vitals, &Cause::timed_out("it", limit));
            None
        }
    };
    if !grant.pooled().is_in_memory {
        return is_kept;
    }
    if is_kept != Some(true) {
        let _ = timeout(limit, grant.replace_in_memory()).await;
    }
    Some(true)
}

fn warn_of_hook(vitals: &Vitals, cause: &Cause) {
    let service = vitals.breaker.name();
    tracing::warn!(target: "db_circuit_breaker", service, %cause, "after_release failed");
}

/// Lets whatever is running end. Returns false if a cancel request may still be on its way, which
/// could hit the next caller's statement.
async fn wait_out<C: Connection>(grant: &mut Grant<C>, recovery: Recovery) -> Option<bool> {
    let canceller = (recovery.may_cancel && recovery.was_cut_off)
        .then(|| canceller(grant))
        .flatten();
    let (pool, session) = (grant.pool().clone(), grant.pooled().session.clone());
    let mut ended = pin!(async {
        grant.drain().await.ok()?;
        if recovery.was_cut_off {
            grant.ping().await.ok()?;
        }
        Some(())
    });
    let Some(mut cancel) = canceller else {
        return ended.await.map(|()| true);
    };
    tokio::select! {
        biased;
        ended = &mut ended => return ended.map(|()| true),
        () = sleep(CANCEL_GRACE) => {}
    }
    tokio::select! {
        biased;
        is_over = &mut cancel => ended.await.map(|()| is_over),
        ended = &mut ended => {
            ended?;
            let is_unsent = session.is_some_and(|session| pool.withdraw_errand(&session.cancel));
            Some(is_unsent || is_local::<C>() || timeout(SETTLE_LIMIT, cancel).await.unwrap_or(false))
        }
    }
}

/// What cancels the statement, and then says whether the request has certainly had its effect.
fn canceller<C: Connection>(grant: &Grant<C>) -> Option<BoxFuture<'static, bool>> {
    let (pool, pooled) = (grant.pool().clone(), grant.pooled());
    if !pool.connector.backend.limits().stops_abandoned {
        return None;
    }
    if let Some(session) = pooled
        .session
        .clone()
        .filter(|_| pooled.epoch == pool.vitals.epoch())
    {
        return Some(Box::pin(async move {
            pool.ask_control(session.cancel.clone()).await.is_some()
        }));
    }
    let cancel = pooled.connection.canceller()?;
    Some(Box::pin(async {
        cancel.await;
        false
    }))
}

async fn end_transaction<C: Connection>(grant: &mut Grant<C>, session: &Session) -> Option<()> {
    let is_open = match session.tx {
        Tx::Open | Tx::Shaken | Tx::Doomed => true,
        Tx::Unchecked | Tx::Committing => grant.is_in_transaction().await.ok()?,
        Tx::None | Tx::Committed | Tx::RolledBack => false,
    };
    if is_open {
        grant.rollback().await.ok()?;
    }
    Some(())
}

/// Only outside the transaction does the answer speak of the server itself.
async fn confirm_read_only<C: Connection>(grant: &mut Grant<C>) -> Option<()> {
    let (pool, epoch) = (grant.pool().clone(), grant.pooled().epoch);
    let (connection, tracker) = grant.parts();
    let role = tracker
        .request::<C, _>(async { Ok(role(connection).await) })
        .await
        .ok()?
        .ok()?;
    if !role.standing.takes_writes() && epoch == pool.vitals.epoch() {
        pool.vitals.note_read_only();
        pool.connector
            .note_reply(pool.connector.current_host(), Some(Reply::Role(role)));
    }
    Some(())
}

/// Returns the session to how its set-up left it. False if that cannot be done: the hooks of a
/// user's pool are out of reach, and a pooler keeps settings of its own in the session.
async fn reset<C: Connection>(grant: &mut Grant<C>, dialect: &Dialect) -> Option<bool> {
    let Some(sql) = dialect.reset.filter(|_| grant.pooled().session.is_some()) else {
        return Some(false);
    };
    grant.ask(sql).await.ok()?;
    let connector = grant.pool().connector.clone();
    let set_up = connector.backend.set_up(grant.parts().0);
    timeout(connector.backend.limits().connect_timeout, set_up)
        .await
        .ok()?
        .ok()
        .map(|()| true)
}
