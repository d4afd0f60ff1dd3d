//! Whether what the server shows of a statement means that it will never be answered.

use super::{
    lookup::{Activity, HIDDEN, Lookup, ServerId, SessionId, Sessions},
    timing::{FORMER_SERVER_REMEMBERED, IN_TRANSIT, MISSES, SLOWEST_UPLOAD},
};
use crate::circuit::Millis;

/// The most of an upload that socket buffers can hide. The rest is seen leaving.
const BUFFERED_BYTES: usize = 16 << 20;

const MOST_SERVERS: usize = 64;

/// The servers that logins have reached. A failover leaves one behind, whereas a balancer comes back to it.
#[derive(Debug, Default)]
pub struct Servers {
    pub is_behind_pooler: bool,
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
    pub is_select: bool,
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
    mut wait: Wait,
    session: Option<&SessionId>,
    trail: &mut Trail,
    lookup: &Lookup,
    servers: &Servers,
) -> Finding {
    let server = &lookup.sessions.server;
    if servers.may_be_elsewhere(wait, session, lookup) {
        return Finding::Working;
    }
    // A server shows nothing of a statement that a pooler has queued, or that a proxy has sent to a
    // replica. So its caller keeps waiting, unless there has been an outage to explain the silence.
    let may_be_unseen =
        servers.is_behind_pooler || (wait.is_select && lookup.sessions.may_have_replicas);
    wait.is_certain &= !may_be_unseen || wait.has_seen_outage || wait.is_abandoned;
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
