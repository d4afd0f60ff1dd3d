//! What became of a call, and what happens to its connection.

use super::session::{Holder, Sent, Session, Tx, Wear, Wire};

/// What became of work that did not end in success.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Applied,
    NotApplied,
    Unknown,
}

/// The only place that says "not applied", which every rerun needs.
pub fn fate(session: &Session) -> Fate {
    // A batch can commit a read-only transaction, and write after it.
    let is_guarded =
        session.is_read_only && (session.traits.guards_session || !session.has_sent_batch);
    if session.sent == Sent::Nothing || is_guarded {
        return Fate::NotApplied;
    }
    match session.tx {
        Tx::Committed => Fate::Applied,
        Tx::None | Tx::Unchecked | Tx::Committing => Fate::Unknown,
        Tx::Open | Tx::Shaken | Tx::Doomed | Tx::RolledBack => {
            if is_unbroken(session) && is_undoable(session) {
                Fate::NotApplied
            } else {
                Fate::Unknown
            }
        }
    }
}

/// Whether no statement inside the managed transaction can have committed.
pub fn is_unbroken(session: &Session) -> bool {
    session.sent <= Sent::Vouched || session.proof.is_unbroken
}

fn is_undoable(session: &Session) -> bool {
    !session.traits.commits_implicitly || session.proof.is_undoable
}

/// What happens to a connection when its lease ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Disposition {
    Reuse,
    /// Let what is running end, undo any transaction, and then see to the session.
    Drain {
        may_cancel: bool,
        then: Aftercare,
    },
    Close,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aftercare {
    Keep,
    /// Put the session back as it was after its login, or else replace the connection.
    Reset,
    Replace,
}

/// What the pool can do with a connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct Means {
    pub can_cancel: bool,
    pub has_after_release: bool,
    /// Its driver may be giving each statement the reply to an earlier one.
    pub may_be_behind: bool,
}

pub fn disposition(session: &Session, means: Means) -> Disposition {
    if !session.is_usable() {
        return Disposition::Close;
    }
    let then = if session.wear == Wear::Stale {
        Aftercare::Replace
    } else if session.holder == Holder::Closure && session.sent != Sent::Nothing {
        Aftercare::Reset
    } else {
        Aftercare::Keep
    };
    // A hook that was cut off may never end, and was run for a caller who has got nothing. It is
    // cancelled where that can be done, and otherwise its connection is closed, as sqlx does.
    if session.is_cut_off() && session.sent == Sent::Nothing && then == Aftercare::Replace {
        return match means.can_cancel {
            true => Disposition::Drain {
                may_cancel: true,
                then,
            },
            false => Disposition::Close,
        };
    }
    let is_clean = session.wire == Wire::Idle
        && session.in_flight.is_none()
        && matches!(session.tx, Tx::None | Tx::Committed | Tx::RolledBack)
        && session.wear == Wear::None
        && !session.had_refused_write
        && !means.may_be_behind;
    if is_clean && then == Aftercare::Keep && !means.has_after_release {
        return Disposition::Reuse;
    }
    // Only work that the server cannot commit may be stopped.
    let may_cancel = session.is_in_transaction() && fate(session) == Fate::NotApplied;
    Disposition::Drain { may_cancel, then }
}

#[cfg(test)]
mod tests {
    use super::{
        super::{session::Traits, statement::Statement},
        *,
    };

    fn abandoned(commits_implicitly: bool, tx: Tx, sql: &str) -> Session {
        let mut session = Session::new(Traits {
            commits_implicitly,
            guards_session: false,
        });
        session.tx = tx;
        session.send(&Statement::text(sql), 0);
        session.abandon();
        session
    }

    #[test]
    fn only_what_cannot_commit_is_not_applied_and_may_be_cancelled() {
        for (session, cannot_commit) in [
            (abandoned(false, Tx::Open, "UPDATE t SET n = 1"), true),
            (abandoned(false, Tx::None, "SELECT f()"), false),
            (abandoned(false, Tx::Open, "SELECT 1; COMMIT"), false),
            (abandoned(false, Tx::Committing, "SELECT 1"), false),
            (abandoned(true, Tx::Open, "UPDATE t SET n = 1"), false),
        ] {
            assert_eq!(
                fate(&session) == Fate::NotApplied,
                cannot_commit,
                "{session:?}"
            );
            let expected = Disposition::Drain {
                may_cancel: cannot_commit,
                then: Aftercare::Keep,
            };
            assert_eq!(disposition(&session, Means::default()), expected);
        }
    }

    #[test]
    fn a_closure_that_was_cut_off_is_reset_even_between_statements() {
        let mut session = Session::default();
        session.send(
            &Statement::text("SELECT set_config('app.tenant', 'a', false)"),
            0,
        );
        session.finish();
        assert_eq!(disposition(&session, Means::default()), Disposition::Reuse);
        session.holder = Holder::Closure;
        assert!(matches!(
            disposition(&session, Means::default()),
            Disposition::Drain {
                then: Aftercare::Reset,
                ..
            }
        ));
    }
}
