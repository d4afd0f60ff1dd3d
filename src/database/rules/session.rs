//! What is known of one lease.

use super::{
    fault::{Fault, FaultKind},
    statement::{Statement, Verb},
};
use crate::{
    cause::{Cause, CauseKind},
    circuit::Millis,
};

/// A statement or a row that is this large has grown the buffers.
pub const BULKY_BYTES: usize = 1 << 20;

/// What the engine does with transactions, as far as the rules need to know.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traits {
    /// DDL and some other statements commit, and some tables ignore a rollback.
    pub commits_implicitly: bool,
    /// Writes are forbidden for a whole session, and not just for one transaction.
    pub guards_session: bool,
}

/// The state of the conversation with the server, apart from statements that are being awaited.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wire {
    #[default]
    Idle,
    /// A statement was abandoned, and may still be running.
    Busy,
    /// The driver cannot send another statement.
    OutOfStep,
    /// The connection ended before a statement had its verdict.
    Dead,
}

/// The least trustworthy thing that the caller has sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sent {
    #[default]
    Nothing,
    /// Only statements that can neither begin nor end a transaction.
    Vouched,
    Unvouched,
    /// The caller had the driver's own connection, so anything may have been sent.
    Unseen,
}

/// Who holds the lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Holder {
    /// The caller of `acquire` or `begin`, one statement, or a closure that has returned.
    #[default]
    Caller,
    /// A closure that has not returned. If it never does, it has had no chance to tidy up.
    Closure,
}

/// Where the session stands with transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Tx {
    #[default]
    None,
    /// The caller may have opened one of its own.
    Unchecked,
    /// A managed transaction is open.
    Open,
    /// One of its statements failed or was abandoned, so the server may have ended it.
    Shaken,
    /// It must not commit.
    Doomed,
    Committing,
    Committed,
    RolledBack,
}

/// A savepoint made ahead of the first unvouched statement. It exists for exactly as long as the
/// transaction that was begun does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Witness {
    #[default]
    Due,
    Set,
    /// It could not be set, or is not wanted.
    Absent,
}

/// What the server has shown of a managed transaction that did not commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Proof {
    /// None of its statements committed anything.
    pub is_unbroken: bool,
    /// It changed no table that ignores a rollback.
    pub is_undoable: bool,
}

/// The worst that the server has said of the caller's statements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Failures {
    #[default]
    None,
    Constraints,
    Others,
}

/// What the release has to see to, in order of cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Wear {
    #[default]
    None,
    /// The driver's buffers may have grown.
    Bulky,
    /// A setting may have to be put back, which also shows whether the connection works.
    Altered,
    /// The session cannot be trusted again.
    Stale,
}

/// The statements that are being awaited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InFlight {
    count: u32,
    pub since: Millis,
    pub size: usize,
}

#[derive(Clone, Debug, Default)]
pub struct Session {
    pub traits: Traits,
    pub holder: Holder,
    pub wire: Wire,
    pub sent: Sent,
    /// It was seen to send a statement that is not vouched for, whatever else it sent.
    pub has_sent_batch: bool,
    /// It sent a statement that nothing could go ahead of, not even what shows afterwards what it did.
    pub has_looked_back: bool,
    /// The latest statement's first word said that it reads.
    pub is_selecting: bool,
    pub tx: Tx,
    /// The server enforces that the managed transaction only reads.
    pub is_read_only: bool,
    /// The caller has said that the call only reads.
    pub is_declared_read: bool,
    pub witness: Witness,
    pub proof: Proof,
    pub wear: Wear,
    pub in_flight: Option<InFlight>,
    /// What is in flight is the application's hook, which may be waiting for something else.
    pub is_in_hook: bool,
    /// The size of the largest statement, which may still be on its way if it was abandoned.
    largest: usize,
    pub answered_at: Option<Millis>,
    /// A statement's first word said that it writes.
    pub has_written: bool,
    /// The latest error of the caller's statements, or the one that ended the session.
    pub fault: Option<Fault>,
    pub failures: Failures,
    pub had_conflict: bool,
    pub had_refused_write: bool,
}

impl Session {
    pub fn new(traits: Traits) -> Self {
        Self {
            traits,
            ..Self::default()
        }
    }

    /// Whether a managed transaction has begun and not yet ended.
    pub fn is_in_transaction(&self) -> bool {
        matches!(self.tx, Tx::Open | Tx::Shaken | Tx::Doomed | Tx::Committing)
    }

    pub fn is_usable(&self) -> bool {
        self.wire <= Wire::Busy
    }

    /// Whether its caller, who has left, did so in the middle of its work.
    pub fn is_cut_off(&self) -> bool {
        self.wire == Wire::Busy || self.holder == Holder::Closure
    }

    pub fn vouches_for(&self, statement: &Statement) -> bool {
        statement.is_vouched(self.traits.commits_implicitly)
    }

    /// Notes that one of the caller's statements is being sent.
    pub fn send(&mut self, statement: &Statement, now: Millis) {
        self.has_written |= statement.verb == Verb::Write;
        self.has_looked_back |= statement.looks_back;
        self.is_selecting = statement.verb == Verb::Select;
        // `SET` can make one transaction read-write, and it then has to be judged like any other.
        self.is_read_only &= self.traits.guards_session || statement.verb != Verb::Utility;
        if self.vouches_for(statement) {
            self.sent = self.sent.max(Sent::Vouched);
        } else {
            self.has_sent_batch = true;
            self.distrust(Sent::Unvouched);
        }
        self.largest = self.largest.max(statement.size);
        self.start(now);
    }

    /// Notes that the caller has the driver's own connection.
    pub fn expose(&mut self) {
        self.distrust(Sent::Unseen);
    }

    fn distrust(&mut self, sent: Sent) {
        self.sent = self.sent.max(sent);
        if self.tx == Tx::None {
            self.tx = Tx::Unchecked;
        }
        if self.witness == Witness::Due {
            self.witness = Witness::Absent;
        }
        // A table lock or `autocommit = 0` would swallow the next caller's writes.
        if self.traits.commits_implicitly {
            self.wear = self.wear.max(Wear::Altered);
        }
    }

    /// Notes that a request is being sent, the caller's or this crate's.
    pub fn start(&mut self, now: Millis) {
        let (count, since) = self
            .in_flight
            .map_or((0, now), |all| (all.count, all.since));
        self.in_flight = Some(InFlight {
            count: count + 1,
            since,
            size: self.largest,
        });
    }

    /// Notes the size of something that has passed through the driver's buffers.
    pub fn note_bulk(&mut self, bytes: usize) {
        if bytes >= BULKY_BYTES {
            self.wear = self.wear.max(Wear::Bulky);
        }
    }

    /// Notes that a request has had its whole reply.
    pub fn finish(&mut self) {
        self.is_in_hook = false;
        self.in_flight = self
            .in_flight
            .filter(|all| all.count > 1)
            .map(|all| InFlight {
                count: all.count - 1,
                ..all
            });
        self.note_bulk(self.largest);
        if self.in_flight.is_none() && self.wire == Wire::Idle {
            self.largest = 0;
        }
    }

    /// Notes that nobody is waiting for a request's reply any more.
    pub fn abandon(&mut self) {
        self.wire = self.wire.max(Wire::Busy);
        self.shake();
        self.finish();
    }

    /// Notes that every abandoned request has ended.
    pub fn drained(&mut self) {
        if self.wire == Wire::Busy {
            self.wire = Wire::Idle;
        }
    }

    pub fn fail(&mut self, fault: Fault) {
        if self.wire == Wire::Dead {
            return;
        }
        match fault.kind {
            FaultKind::Lost | FaultKind::SessionEnded => self.wire = Wire::Dead,
            FaultKind::OutOfStep => self.wire = Wire::OutOfStep,
            FaultKind::Stale => self.wear = Wear::Stale,
            FaultKind::Network => self.wear = self.wear.max(Wear::Altered),
            FaultKind::Conflict => self.had_conflict = true,
            FaultKind::ReadOnly => self.had_refused_write |= !self.is_read_only,
            _ => {}
        }
        self.failures = self.failures.max(match fault.kind {
            FaultKind::Client => Failures::None,
            FaultKind::Constraint => Failures::Constraints,
            _ => Failures::Others,
        });
        self.shake();
        self.fault = Some(fault);
    }

    pub fn shake(&mut self) {
        if self.tx == Tx::Open {
            self.tx = Tx::Shaken;
        }
    }

    /// Notes that the transaction that was begun has ended, and with it the guard against writes.
    pub fn miss_witness(&mut self) {
        (self.witness, self.is_read_only) = (Witness::Absent, false);
    }

    /// Rules out a commit, unless one has been sent.
    pub fn doom(&mut self) {
        if matches!(self.tx, Tx::Open | Tx::Shaken) {
            self.tx = Tx::Doomed;
        }
    }

    /// Why the transaction or the connection cannot go on.
    pub fn trouble(&self) -> Cause {
        match &self.fault {
            Some(fault) => fault.cause.clone(),
            None => Cause::new(
                CauseKind::Failed,
                "a statement in it ended the transaction, or was given up on",
            ),
        }
    }
}
