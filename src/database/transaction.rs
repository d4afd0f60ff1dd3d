//! Beginning and ending a transaction, and gathering the proof of what became of it.

use std::{sync::Arc, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    backend::{Connection, FaultKind, fault_of},
    engine::{
        AfterError, Audit, Dialect, Isolation, RELEASE_WITNESS, ROLL_BACK_TO_END,
        ROLL_BACK_TO_WITNESS, SET_END, SET_WITNESS, Warnings, value,
    },
    experience::{Experience, Habit},
    label::Site,
    lease::Lease,
    pool::Pool,
    rules::{
        audit::{Clearance, clearance},
        fate::{Fate, fate, is_unbroken},
        session::{Proof, Sent, Session, Tx, Wear, Witness},
        timing::SETTLE_GAP,
    },
};
use crate::cause::{Cause, CauseKind};

#[derive(Clone, Copy, Debug, Default)]
pub struct TransactionOptions {
    pub isolation: Option<Isolation>,
    pub read_only: bool,
}

/// How a transaction is to be begun.
pub struct Opening<'a> {
    /// The statement that begins it.
    pub statement: String,
    pub read_only: bool,
    /// It is a closure's, which may be run again, and so needs proof of what it did.
    pub needs_proof: bool,
    pub site: Site,
    pub experience: &'a Experience,
}

pub async fn begin<C: Connection>(
    lease: &mut Lease<C>,
    dialect: &Dialect,
    opening: Opening<'_>,
) -> Result<(), C::Error> {
    let Opening {
        mut statement,
        read_only,
        needs_proof,
        site,
        experience,
    } = opening;
    let audit = dialect.audit.as_ref().filter(|_| !read_only);
    // A closure needs proof of a rollback. Any commit needs to tell DDL from one.
    let least_risky = if needs_proof {
        Habit::GoesUnseen
    } else {
        Habit::CommitsUnseen
    };
    let is_wary = audit.is_some() && experience.habit(site) >= least_risky;
    lease.holds_commits = needs_proof;
    let witness = match dialect.after_error {
        _ if read_only && dialect.read_only_switch.is_some() => Witness::Absent,
        // PostgreSQL refuses `SET TRANSACTION` after a savepoint, and sqlx's users send it.
        AfterError::Aborts(_) if !needs_proof => Witness::Absent,
        AfterError::Aborts(_) => Witness::Due,
        // An error may end the transaction here, so a later savepoint would show nothing.
        AfterError::FailsIfEnded(_) | AfterError::FailsIfOpen(_) => Witness::Set,
    };
    if witness == Witness::Set {
        let hold = match audit {
            Some(audit) if is_wary && needs_proof => format!("{}; ", audit.hold_commits),
            _ => String::new(),
        };
        statement = format!("{hold}{}", followed_by(&statement, SET_WITNESS));
    }
    // The caller may have written the statement, and said nothing of access.
    if read_only && dialect.read_only_switch.is_none() && !needs_proof {
        statement = followed_by(&statement, "SET TRANSACTION READ ONLY");
    }
    if read_only {
        forbid_writes(lease, dialect).await?;
    }
    lease.session(|session| {
        (session.tx, session.is_read_only) = (Tx::Open, read_only);
        session.witness = witness;
        if is_wary {
            session.wear = session.wear.max(Wear::Altered);
        }
    });
    let (connection, tracker) = lease.grant_mut().parts();
    let begun = tracker.request::<C, _>(connection.begin(statement)).await;
    begun.inspect_err(|error| tracker.note_fault(fault_of::<C>(error)))?;
    if is_wary {
        lease.arm().await?;
    }
    Ok(())
}

/// The line break ends a comment that `first` may end in.
fn followed_by(first: &str, second: &str) -> String {
    format!("{}\n; {second}", first.trim_end_matches([';', ' ', '\n']))
}

/// Makes the whole session read-only, on an engine where a transaction's being so is not enough.
pub async fn forbid_writes<C: Connection>(
    lease: &mut Lease<C>,
    dialect: &Dialect,
) -> Result<(), C::Error> {
    if let Some(switch) = &dialect.read_only_switch {
        lease.undo = Some(switch.off);
        // Until the reply has come, it is not known what to put back.
        let wear = lease.session(|session| std::mem::replace(&mut session.wear, Wear::Stale));
        let before = lease.grant_mut().ask(switch.on).await?;
        lease.session(|session| session.wear = wear.max(Wear::Altered));
        if before
            .iter()
            .flatten()
            .any(|value| value == "1" || value == "ON")
        {
            lease.undo = None;
        }
    }
    Ok(())
}

pub enum NotCommitted<E> {
    /// The server rolled it back, and this is its error.
    Declined(E),
    /// The server declined with this error, but an earlier statement may have committed a part.
    DeclinedInDoubt(E),
    /// The session says what is known.
    Other,
}

/// Commits, unless the transaction has been aborted or is no longer the one that was begun. With
/// `receipt`, it first fetches what can settle a commit whose reply is lost.
pub async fn commit<C: Connection>(
    lease: &mut Lease<C>,
    dialect: &Dialect,
    receipt: Option<(&mut Option<Vec<String>>, &Experience)>,
) -> Result<(), NotCommitted<C::Error>> {
    let is_whole = match clear_for_commit(lease, dialect, receipt).await {
        Ok(Clearance::Whole) => true,
        Ok(Clearance::Doubtful) => false,
        Ok(Clearance::Refused) | Err(_) => {
            lease.session(Session::doom);
            Box::pin(roll_back_for_proof(lease, dialect)).await;
            return Err(NotCommitted::Other);
        }
    };
    lease.session(|session| session.tx = Tx::Committing);
    let (connection, tracker) = lease.grant_mut().parts();
    let error = match tracker.request::<C, _>(connection.commit()).await {
        Ok(()) if !is_whole => return Err(NotCommitted::Other),
        Ok(()) => {
            tracker.session(|session| {
                session.tx = Tx::Committed;
                if let (true, Some(now)) = (session.has_written, session.answered_at) {
                    tracker.vitals.note_write(now);
                }
            });
            return Ok(());
        }
        Err(error) => error,
    };
    let fault = fault_of::<C>(&error);
    let is_rolled_back = match fault.kind {
        FaultKind::Constraint
        | FaultKind::Conflict
        | FaultKind::ReadOnly
        | FaultKind::CannotStore => true,
        _ => dialect.commit_errors_are_final && fault.is_answer(),
    };
    tracker.note_fault(fault);
    tracker.classify(&error);
    if !is_rolled_back {
        return Err(NotCommitted::Other);
    }
    lease.session(|session| (session.tx, session.witness) = (Tx::Doomed, Witness::Absent));
    Box::pin(roll_back_for_proof(lease, dialect)).await;
    match lease.session(|session| fate(session)) {
        Fate::NotApplied => Err(NotCommitted::Declined(error)),
        Fate::Applied | Fate::Unknown => Err(NotCommitted::DeclinedInDoubt(error)),
    }
}

async fn clear_for_commit<C: Connection>(
    lease: &mut Lease<C>,
    dialect: &Dialect,
    receipt: Option<(&mut Option<Vec<String>>, &Experience)>,
) -> Result<Clearance, C::Error> {
    let is_plain = |session: &mut Session| session.tx == Tx::Open && session.sent <= Sent::Vouched;
    if !lease.session(is_plain) {
        // Without a witness, the least that can be asked is whether any transaction is still open.
        lease.session(|session| {
            if session.sent > Sent::Vouched && session.witness != Witness::Set {
                session.shake();
            }
        });
        Box::pin(lease.settle_down()).await?;
    }
    let (tx, has_witness, is_usable, is_read_only) = lease.session(|session| {
        let has_witness = session.witness == Witness::Set && session.sent > Sent::Vouched;
        (
            session.tx,
            has_witness,
            session.is_usable(),
            session.is_read_only,
        )
    });
    if tx == Tx::Doomed || !is_usable {
        return Ok(Clearance::Refused);
    }
    let guard = match dialect.after_error {
        _ if has_witness => Some(format!("{SET_END}; {RELEASE_WITNESS}")),
        AfterError::Aborts(sql) if tx == Tx::Shaken => Some(sql.to_owned()),
        _ => None,
    };
    let receipts = dialect
        .receipts
        .as_ref()
        .zip(receipt)
        .filter(|(_, (_, experience))| !is_read_only && experience.expects_receipts());
    let session = lease.grant().pooled().session.clone();
    let sql = match (guard, &receipts) {
        (None, None) => return Ok(Clearance::Whole),
        (Some(guard), None) => guard,
        (None, Some((receipts, (_, experience))))
            if session.is_some() && experience.got_last_receipt() =>
        {
            receipts.issue_id.to_owned()
        }
        (None, Some((receipts, _))) => receipts.issue.to_owned(),
        (Some(guard), Some((receipts, _))) => format!("{guard}; {}", receipts.issue),
    };
    match (lease.grant_mut().ask(&sql).await, receipts) {
        (Ok(mut rows), Some((_, (receipt, experience)))) => {
            *receipt = rows.pop();
            if let Some((parts, session)) = receipt
                .as_mut()
                .filter(|parts| parts.len() == 1)
                .zip(session)
            {
                parts.extend([session.server.started.clone(), session.began.clone()]);
            }
            experience.note_receipt(true);
        }
        (Ok(_), None) => {}
        (Err(error), Some((_, (_, experience))))
            if C::diagnose(&error) == Some(FaultKind::Answered) =>
        {
            experience.note_receipt(false);
            lease.grant_mut().ask(ROLL_BACK_TO_END).await?;
        }
        (Err(_), _) if has_witness && lease.session(|session| session.is_usable()) => {
            return Box::pin(clear_without_witness(lease, dialect)).await;
        }
        (Err(error), _) => return Err(error),
    }
    lease.session(|session| session.proof.is_unbroken |= has_witness);
    Ok(Clearance::Whole)
}

/// The witness could not be released, so the transaction is aborted or is not the one that was begun.
/// Once a part may have committed, leaving the rest out would tear work that sqlx would have finished.
async fn clear_without_witness<C: Connection>(
    lease: &mut Lease<C>,
    dialect: &Dialect,
) -> Result<Clearance, C::Error> {
    let Some(audit) = &dialect.audit else {
        // This fails unless there is a transaction that can still commit.
        lease.grant_mut().ask(ROLL_BACK_TO_END).await?;
        lease.session(Session::miss_witness);
        return Ok(Clearance::Doubtful);
    };
    lease.session(Session::miss_witness);
    // DDL removes the witness and is allowed, so the session's counters have to tell it from a rollback.
    let after = (audit.read_counters)(&lease.grant_mut().ask(audit.counters).await?);
    let (baseline, needs_proof) = (lease.baseline, lease.holds_commits);
    Ok(lease.session(|session| clearance(baseline, after, session, needs_proof)))
}

/// Rolls back now if that can prove that nothing was applied. Otherwise the release does it.
pub async fn roll_back_for_proof<C: Connection>(lease: &mut Lease<C>, dialect: &Dialect) {
    let is_proven = |session: &Session| {
        // A statement that is not vouched for can end a read-only transaction, and then write.
        let may_have_left = session.witness == Witness::Set && !is_unbroken(session);
        fate(session) == Fate::NotApplied && !may_have_left
    };
    if lease.session(|session| is_proven(session) || !session.is_usable()) {
        return;
    }
    // If any of this fails, there is no proof, and the release still rolls back or closes.
    let _ = async {
        lease.grant_mut().drain().await?;
        let proof = match &dialect.audit {
            Some(audit) => audit_rollback(lease, audit).await?,
            None => Proof {
                is_unbroken: roll_back_to_witness(lease, "").await?.is_some(),
                is_undoable: true,
            },
        };
        lease.session(|session| {
            session.proof = Proof {
                is_unbroken: session.proof.is_unbroken || proof.is_unbroken,
                ..proof
            };
        });
        rollback(lease).await
    }
    .await;
}

/// Returns what `then` selects afterwards, or `None` if the witness is gone.
async fn roll_back_to_witness<C: Connection>(
    lease: &mut Lease<C>,
    then: &str,
) -> Result<Option<super::backend::Rows>, C::Error> {
    if lease.session(|session| session.witness != Witness::Set) {
        return Ok(None);
    }
    match lease
        .grant_mut()
        .ask(&format!("{ROLL_BACK_TO_WITNESS}; {then}"))
        .await
    {
        Err(error) if !lease.session(|session| session.is_usable()) => Err(error),
        Err(_) => {
            lease.session(Session::miss_witness);
            Ok(None)
        }
        Ok(rows) => Ok(Some(rows)),
    }
}

async fn audit_rollback<C: Connection>(
    lease: &mut Lease<C>,
    audit: &Audit,
) -> Result<Proof, C::Error> {
    // The next statement clears what the one that was rolled back has left.
    let mut earlier = Warnings::default();
    if lease.session(|session| session.had_conflict) {
        earlier = (audit.read_warnings)(&lease.grant_mut().ask(audit.warnings).await?);
    }
    if let Some(rows) = roll_back_to_witness(lease, audit.warnings).await? {
        return Ok(Proof {
            is_unbroken: true,
            is_undoable: !(audit.read_warnings)(&rows).changes_remain,
        });
    }
    let is_vouched = lease.session(|session| session.sent <= Sent::Vouched);
    let mut is_unbroken = lease.session(|session| is_unbroken(session));
    if let Some(before) = lease
        .baseline
        .filter(|_| !is_unbroken && lease.holds_commits)
    {
        let after = (audit.read_counters)(&lease.grant_mut().ask(audit.counters).await?);
        is_unbroken = !after.may_have_committed_since(before);
    }
    let is_undoable = is_unbroken
        && !earlier.changes_remain
        && ((earlier.are_of_rollback && is_vouched)
            || lease
                .grant_mut()
                .ask(audit.lasting_tables)
                .await?
                .is_empty());
    Ok(Proof {
        is_unbroken,
        is_undoable,
    })
}

pub async fn rollback<C: Connection>(lease: &mut Lease<C>) -> Result<(), C::Error> {
    lease.session(Session::doom);
    lease.grant_mut().drain().await?;
    lease.grant_mut().rollback().await?;
    lease.session(|session| session.tx = Tx::RolledBack);
    Ok(())
}

/// Asks the server, on the control connection, about a transaction whose own connection cannot
/// tell, and notes the answer in `session`.
pub async fn settle<C: Connection>(
    pool: &Arc<Pool<C>>,
    dialect: &Dialect,
    session: &mut Session,
    receipt: Option<&[String]>,
    limit: Duration,
) {
    let ask = async |sql: &str| loop {
        match pool.ask_control(sql.to_owned()).await {
            Some(Ok(rows)) if value(&rows) != Some("in progress") => return Some(rows),
            Some(Err(_)) => return None,
            _ => sleep(SETTLE_GAP).await,
        }
    };
    let status = dialect
        .receipts
        .as_ref()
        .zip(receipt)
        .and_then(|(receipts, receipt)| (receipts.status)(receipt));
    let settled = async {
        match (session.tx, status, &dialect.audit) {
            (Tx::Committing, Some(status), _) => match value(&ask(&status).await?)? {
                "committed" => session.tx = Tx::Committed,
                "aborted" => session.tx = Tx::RolledBack,
                _ => {}
            },
            (Tx::Open | Tx::Shaken | Tx::Doomed, _, Some(audit)) if is_unbroken(session) => {
                session.proof.is_undoable = ask(audit.lasting_tables).await?.is_empty();
            }
            _ => {}
        }
        Some(())
    };
    let _ = timeout(limit, settled).await;
}

/// Says why the outcome of a transaction that did not commit as a whole is unknown.
pub fn torn(session: &Session) -> Cause {
    let trouble = session.trouble();
    if session.tx == Tx::Committing || trouble.kind() == CauseKind::ConnectionLost {
        return trouble;
    }
    Cause::new(
        CauseKind::Failed,
        format_args!("part of the transaction may have been applied: {trouble}"),
    )
}
