//! Whether a transaction that ended early may commit, on an engine where DDL and procedures end one.

use super::session::{Failures, Sent, Session};

/// How many statements of each sort a session has run, and what the server may have done to them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// Those that commit on request or as a side effect, such as `BEGIN` and DDL.
    pub commits: u64,
    /// `SET` commits only when it turns autocommit back on.
    pub settings: u64,
    pub calls: u64,
    pub rollbacks: u64,
    /// Rollbacks of any sort, such as of one failed statement.
    pub undos: u64,
    /// Those on the whole server. Only MariaDB shows them to an ordinary account.
    pub deadlocks: u64,
    pub rolls_back_on_timeout: bool,
}

impl Counters {
    pub fn may_have_committed_since(self, before: Self) -> bool {
        (self.commits, self.settings) != (before.commits, before.settings)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clearance {
    /// Committing makes all of it committed.
    Whole,
    /// Part of it has committed, and it cannot be shown that none was rolled back.
    Doubtful,
    Refused,
}

/// With `needs_proof` it is whole only if that is shown. Otherwise it is whole, as with sqlx, if a
/// commit explains its end and nothing points to a rollback by the server.
pub fn clearance(
    baseline: Option<Counters>,
    after: Counters,
    session: &Session,
    needs_proof: bool,
) -> Clearance {
    let before = baseline.unwrap_or_default();
    let (has_undone, has_rolled_back) = (
        after.undos > before.undos,
        after.rollbacks > before.rollbacks,
    );
    // A statement that breaks a constraint is undone alone.
    let are_undos_explained =
        !has_undone || (session.failures == Failures::Constraints && session.sent < Sent::Unseen);
    let server_may_have_undone =
        has_undone && (after.deadlocks > before.deadlocks || after.rolls_back_on_timeout);
    // What a procedure rolls back after a commit of its own is its own business.
    let is_explained = after.commits > before.commits
        && !server_may_have_undone
        && (!has_rolled_back || after.calls > before.calls);
    match baseline {
        _ if session.had_conflict => Clearance::Refused,
        _ if are_undos_explained && !has_rolled_back => Clearance::Whole,
        Some(_) if !after.may_have_committed_since(before) => Clearance::Refused,
        Some(_) if is_explained && !needs_proof => Clearance::Whole,
        _ => Clearance::Doubtful,
    }
}
