//! What a server shows of its sessions.

use rustc_hash::FxHashMap;

use crate::circuit::Millis;

/// One run of one server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerId {
    pub address: String,
    /// Empty if the engine does not tell.
    pub started: String,
}

/// A session that belongs to one connection for as long as it lasts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SessionId {
    pub server: ServerId,
    pub id: u64,
    /// Empty if the engine does not tell.
    pub began: String,
    /// The name of a lock that it holds, on an engine that may hide it from its own user.
    pub mark: String,
    /// The SQL that cancels its statement from another connection, and can hit no other session.
    pub cancel: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// It has been idle for at least this long.
    Idle(Millis),
    /// Its statement has been running for at least this long.
    Active(Millis),
}

/// What a server said of the sessions that could be this pool's.
#[derive(Clone, Debug, Default)]
pub struct Sessions {
    pub server: ServerId,
    pub is_writable: bool,
    /// A proxy may then send a connection's reads to one of them.
    pub may_have_replicas: bool,
    pub all: Vec<(u64, Activity)>,
    /// The active ones that are not simply at work.
    pub waits: FxHashMap<u64, Sight>,
}

/// Stands for all the statements that are running where this user cannot see them.
pub const HIDDEN: u64 = 0;

/// What a lease's session was seen doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Sight {
    Idle,
    Working,
    /// It waits for a row or a named lock, which the next call may not need.
    Contended,
    /// It waits for a whole table or for a standby.
    Blocked,
}

impl Sessions {
    fn sight(&self, &(id, activity): &(u64, Activity)) -> Sight {
        match activity {
            Activity::Idle(_) => Sight::Idle,
            Activity::Active(_) => self.waits.get(&id).copied().unwrap_or(Sight::Working),
        }
    }

    pub fn sight_of(&self, session: &SessionId) -> Option<Sight> {
        let found = self.all.iter().find(|(id, _)| *id == session.id);
        found
            .filter(|_| session.server == self.server)
            .map(|it| self.sight(it))
    }

    /// The worst that half of this many leases could be doing, if their sessions are not identified.
    pub fn sight_of_any(&self, leases: usize) -> Option<Sight> {
        let mut sights: Vec<_> = self.all.iter().map(|it| self.sight(it)).collect();
        sights.sort_unstable();
        let middle = sights.len().saturating_sub(leases.div_ceil(2).max(1));
        sights.get(middle).copied()
    }
}

#[derive(Debug)]
pub struct Lookup {
    pub asked_at: Millis,
    pub answered_at: Millis,
    pub sessions: Sessions,
}
