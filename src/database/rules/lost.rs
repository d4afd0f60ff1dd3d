//! What the server shows of a statement, and whether that means it will never be answered.

use rustc_hash::FxHashMap;

use super::timing::{FORMER_SERVER_REMEMBERED, IN_TRANSIT, MISSES, SLOWEST_UPLOAD};
use crate::circuit::Millis;

/// The most of an upload that socket buffers can hide. The rest is seen leaving.
const BUFFERED_BYTES: usize = 16 << 20;

/// One run of one server.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServerId {
    pub address: String,
    /// Empty if the engine does not tell.
    pub started: String,
}

const MOST_SERVERS: usize = 64;

/// The servers that logins have reached. A failover leaves one behind, whereas a balancer comes back to it.
#[derive(Debug, Default)]
pub struct Servers {
    /// The latest is last.
    seen: Vec<ServerId>,
    changed_at: Millis,
    moved_at: Option<Millis>,
    alternated_at: Option<Millis>,
}

impl Servers {
    pub fn note_login(&mut self, server: &ServerId, asked_at: Millis, now: Millis) {
        // An answer that was held up says nothing of where logins go now.
        if self.seen.last() == Some(server) || asked_at < self.changed_at {
            return;
        }
        self.changed_at = now;
        if (self.seen.last()).is_some_and(|last| last.address != server.address) {
            self.moved_at = Some(now);
        }
        if let Some(index) = self.seen.iter().position(|seen| seen == server) {
            self.seen.remove(index);
            self.alternated_at = Some(now);
        } else if self.seen.len() == MOST_SERVERS {
            self.seen.remove(0);
        }
        self.seen.push(server.clone());
    }

    /// Whether a statement may be at work on another server than the one that was asked.
    fn may_be_elsewhere(&self, wait: Wait, session: Option<&SessionId>, lookup: &Lookup) -> bool {
        let is_recent = |at: Option<Millis>| {
            at.is_some_and(|at| lookup.answered_at < at + FORMER_SERVER_REMEMBERED)
        };
        let is_balanced = is_recent(self.alternated_at);
        match session {
            Some(session) => {
                is_balanced && session.server.address != lookup.sessions.server.address
            }
            // An address that has moved with no outage may have left its old server working.
            None => {
                is_balanced
                    || (is_recent(self.moved_at) && !wait.has_seen_outage && !wait.is_abandoned)
            }
        }
    }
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

/// A lease that is waiting for the server.
#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub leased_at: Millis,
    /// When anything last moved on the connection.
    pub since: Millis,
    pub size: usize,
    /// False for a hook, or a closure on the driver's own connection, which may be waiting for something else.
    pub is_certain: bool,
    pub is_abandoned: bool,
    /// Probes have failed or hung since it began.
    pub has_seen_outage: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finding {
    /// It is at work, or nothing can be learned by asking more often.
    Working,
    /// The server shows no sign of it, but it is too early to say.
    Missing,
    Lost,
    /// Another server has become the primary, and cannot speak for it.
    Stranded,
}

/// What earlier lookups showed of a statement.
#[derive(Debug, Default)]
pub struct Trail {
    wait_since: Millis,
    server: ServerId,
    /// The lookups in a row that have shown no sign of it.
    misses: u32,
    /// The sessions that could have been running it at the last lookup.
    candidates: Option<Vec<u64>>,
    seen_at: Millis,
}

impl Trail {
    /// Whether the lookups that are left should log in anew, which would show up a balancer.
    pub fn wants_second_opinion(&self) -> bool {
        self.candidates.is_some() && (2..MISSES).contains(&self.misses)
    }

    /// Notes a lookup that shows no sign of it. `is_overdue` if it should long have arrived.
    fn miss(&mut self, is_overdue: bool) -> Finding {
        self.misses += 1;
        match is_overdue && self.misses >= MISSES {
            true => Finding::Lost,
            false => Finding::Missing,
        }
    }
}

pub fn judge(
    wait: Wait,
    session: Option<&SessionId>,
    trail: &mut Trail,
    lookup: &Lookup,
    servers: &Servers,
) -> Finding {
    let server = &lookup.sessions.server;
    if servers.may_be_elsewhere(wait, session, lookup) {
        return Finding::Working;
    }
    if trail.wait_since != wait.since || trail.server != *server {
        *trail = Trail {
            wait_since: wait.since,
            server: server.clone(),
            ..Trail::default()
        };
    }
    let upload = (wait.size.min(BUFFERED_BYTES) / SLOWEST_UPLOAD) as Millis;
    let round_trip = lookup.answered_at - lookup.asked_at;
    let arrived_by = wait.since + IN_TRANSIT + upload + 2 * round_trip;
    match session {
        _ if lookup.asked_at < wait.since + IN_TRANSIT => Finding::Missing,
        Some(session) => judge_identified(wait, arrived_by, session, trail, lookup),
        // A read-only server may be one of several behind one address. Only a statement that
        // nobody waits for is given up on its word, since nothing can commit there.
        None if wait.is_certain && (lookup.sessions.is_writable || wait.is_abandoned) => {
            judge_anonymous(wait, arrived_by, trail, lookup)
        }
        None => Finding::Working,
    }
}

fn judge_identified(
    wait: Wait,
    arrived_by: Millis,
    session: &SessionId,
    trail: &mut Trail,
    lookup: &Lookup,
) -> Finding {
    let Sessions {
        server,
        is_writable,
        all,
        ..
    } = &lookup.sessions;
    if *server != session.server {
        return match is_writable {
            // It has restarted.
            true if server.address == session.server.address => Finding::Lost,
            true => Finding::Stranded,
            false => Finding::Working,
        };
    }
    match all.iter().find(|(id, _)| *id == session.id) {
        // The application may have released the lock by which a hidden session is found.
        None if all.iter().any(|(id, _)| *id == HIDDEN) => Finding::Working,
        None => Finding::Lost,
        Some(&(_, Activity::Idle(idle))) if wait.is_certain => {
            trail.miss(idle >= IN_TRANSIT && lookup.asked_at >= arrived_by)
        }
        Some(_) => {
            trail.misses = 0;
            Finding::Working
        }
    }
}

/// A statement that is merely slow keeps one session active from one lookup to the next.
fn judge_anonymous(wait: Wait, arrived_by: Millis, trail: &mut Trail, lookup: &Lookup) -> Finding {
    let oldest = lookup.answered_at - wait.leased_at + IN_TRANSIT;
    let could_be_it = |&(id, activity): &(u64, Activity)| {
        matches!(activity, Activity::Active(age) if age <= oldest).then_some(id)
    };
    let mut candidates: Vec<_> = lookup.sessions.all.iter().filter_map(could_be_it).collect();
    candidates.sort_unstable();
    let persists = trail
        .candidates
        .take()
        .map(|before| before.iter().any(|id| candidates.binary_search(id).is_ok()));
    trail.candidates = Some(candidates);
    match persists {
        Some(true) => {
            (trail.seen_at, trail.misses) = (lookup.answered_at, 0);
            Finding::Working
        }
        Some(false) | None => {
            trail.miss(lookup.asked_at >= arrived_by.max(trail.seen_at) + IN_TRANSIT)
        }
    }
}
