//! Which of several hosts a pool uses.

use super::timing::{HOST_WINDOW, PROBE_REPLACED, ROLE_LASTS, Wakeup};
use crate::circuit::Millis;

/// How many second questions a host gets while it is silent, if it blocks a client that abandons logins.
const MOST_HEDGES: u32 = 20;

/// What a server says of itself to an ordinary account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    pub standing: Standing,
    /// Its cluster, and its timeline there, which each promotion raises.
    pub timeline: Option<(String, u32)>,
    /// When it started, if the engine tells.
    pub started: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Primary,
    /// It takes writes, and this account cannot see whether it also replicates.
    Writable,
    ReadOnly,
    Replica,
}

/// The sort of host that a pool wants. All but the first are values of libpq's `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The host that takes writes, which is kept if it turns read-only. A single host is not asked.
    Writer,
    ReadWrite,
    Primary,
    ReadOnly,
    Standby,
    PreferStandby,
    Any,
}

impl Target {
    /// What a pool wants whose URL does not say.
    pub fn usual(is_replica: bool) -> Self {
        if is_replica { Self::Any } else { Self::Writer }
    }

    pub fn expects_read_only(self) -> bool {
        matches!(self, Self::ReadOnly | Self::Standby | Self::PreferStandby)
    }

    fn is_for_writes(self) -> bool {
        matches!(self, Self::Writer | Self::ReadWrite | Self::Primary)
    }

    fn wants(self, standing: Standing) -> bool {
        let takes_writes = matches!(standing, Standing::Primary | Standing::Writable);
        match self {
            Self::Writer | Self::ReadWrite => takes_writes,
            Self::Primary => standing != Standing::Replica,
            Self::ReadOnly => !takes_writes,
            Self::Standby | Self::PreferStandby => standing == Standing::Replica,
            Self::Any => true,
        }
    }
}

/// What came of asking a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Role(Role),
    /// It is there, and is full or refuses the login.
    TurnedAway,
    Unreachable,
}

#[derive(Clone, Debug, Default)]
struct Host {
    reply: Option<(Reply, Millis)>,
    /// When the question that is under way was asked.
    asked_at: Option<Millis>,
    /// How long it took to reply to the last one.
    took: Millis,
    timeouts: u32,
    /// The second questions since its last reply, and when the latest was asked.
    hedges: (u32, Millis),
    was_read_only: bool,
    /// The timeline that it has led. It stands while the host is away.
    led: Option<(String, u32)>,
    /// The pool has left it, and does not wait to hear from it.
    is_left: bool,
}

/// Whether a new connection to the present host may be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Use,
    /// Another host may yet show that it has superseded this one.
    Wait,
    Refuse,
}

#[derive(Debug)]
pub struct Hosts {
    hosts: Vec<Host>,
    pub current: usize,
    pub target: Target,
    /// What the present host said when a connection to it was last accepted.
    accepted: Option<Role>,
    /// When the pool first tried the present host, until it has accepted it.
    trying_since: Option<Millis>,
    has_had_primary: bool,
}

impl Hosts {
    pub fn new(count: usize, current: usize, target: Target) -> Self {
        Self {
            hosts: vec![Host::default(); count],
            current: current % count,
            target,
            accepted: None,
            trying_since: None,
            has_had_primary: false,
        }
    }

    pub fn count(&self) -> usize {
        self.hosts.len()
    }

    /// Whether a host must say what it is before its connections are used.
    pub fn checks_roles(&self) -> bool {
        self.count() > 1 || !matches!(self.target, Target::Writer | Target::Any)
    }

    /// Notes a login to the present host. True if that has not been accepted yet.
    pub fn note_attempt(&mut self, now: Millis) -> bool {
        if self.accepted.is_none() {
            self.trying_since.get_or_insert(now);
        }
        self.accepted.is_none()
    }

    /// Whether the present host has restarted since it was accepted, or never was.
    pub fn is_news(&self, role: &Role) -> bool {
        self.accepted
            .as_ref()
            .is_none_or(|accepted| accepted.started != role.started)
    }

    /// Returns the other hosts that are not being asked already, each with its run of timeouts.
    pub fn survey(&mut self, now: Millis) -> Vec<(usize, u32)> {
        let others = self.hosts.iter_mut().enumerate();
        others
            .filter(|(index, host)| *index != self.current && host.asked_at.is_none())
            .map(|(index, host)| {
                host.asked_at = Some(now);
                (index, host.timeouts)
            })
            .collect()
    }

    /// Returns the other hosts whose question hangs, and which are due a second one beside it.
    pub fn hedge(&mut self, blocks_hosts: bool, now: Millis) -> Vec<usize> {
        let mut due = Vec::new();
        for (index, host) in self.hosts.iter_mut().enumerate() {
            let (count, latest) = host.hedges;
            let hangs = (host.asked_at).is_some_and(|at| now >= at.max(latest) + PROBE_REPLACED);
            // The probes of a host that was left may have used up what it allows.
            let is_safe = !blocks_hosts || (count < MOST_HEDGES && !host.is_left);
            if index != self.current && hangs && is_safe {
                host.hedges = (count.saturating_add(1), now);
                due.push(index);
            }
        }
        due
    }

    /// Notes the end of a question. `reply` is `None` if it ran out of time.
    pub fn note_reply(&mut self, index: usize, reply: Option<Reply>, now: Millis) {
        let Some(host) = self.hosts.get_mut(index) else {
            return;
        };
        let asked_at = host.asked_at.take();
        host.timeouts = if reply.is_none() {
            host.timeouts + 1
        } else {
            0
        };
        if let Some(Reply::Role(role)) = &reply {
            (host.is_left, host.hedges) = (false, (0, 0));
            host.took = asked_at.map_or(host.took, |at| now.saturating_sub(at));
            host.was_read_only |= matches!(role.standing, Standing::ReadOnly | Standing::Replica);
            // A host that has been rebuilt as a standby of an earlier timeline has withdrawn its own.
            let replaces = match (&host.led, &role.timeline) {
                (_, None) => false,
                (Some(led), Some(its)) if led.0 == its.0 => {
                    (its.1 < led.1) == (role.standing == Standing::Replica)
                }
                _ => role.standing != Standing::Replica,
            };
            if replaces {
                host.led.clone_from(&role.timeline);
            }
        }
        host.reply = Some((reply.unwrap_or(Reply::Unreachable), now));
    }

    fn is_superseded(&self, role: &Role) -> bool {
        role.timeline.as_ref().is_some_and(|(cluster, timeline)| {
            (self.hosts.iter().flat_map(|host| &host.led))
                .any(|(known, latest)| known == cluster && latest > timeline)
        })
    }

    fn suits(&self, role: &Role) -> bool {
        let must_be_latest = self.target.is_for_writes() && self.count() > 1;
        self.target.wants(role.standing) && !(must_be_latest && self.is_superseded(role))
    }

    /// The first other host that has lately told its role, and that `is_eligible`.
    fn find(&self, now: Millis, is_eligible: impl Fn(&Host, &Role) -> bool) -> Option<usize> {
        (0..self.count()).find(|&index| {
            let host = &self.hosts[index];
            matches!(&host.reply, Some((Reply::Role(role), at))
                if index != self.current && now < at + ROLE_LASTS && is_eligible(host, role))
        })
    }

    /// Whether the present host has stopped serving, or never began to.
    fn is_gone(&self, down_at: Option<Millis>, wakeup: &mut Wakeup) -> bool {
        let (host, is_untried) = (&self.hosts[self.current], self.accepted.is_none());
        match &host.reply {
            Some((Reply::Unreachable, _)) if is_untried => true,
            Some((Reply::TurnedAway, _)) if self.target.is_for_writes() => false,
            Some((Reply::Unreachable | Reply::TurnedAway, _)) => down_at.is_some(),
            // An outage that it has answered since is over, or was that of the host before.
            Some((Reply::Role(_), at)) if !is_untried => down_at > Some(*at),
            // The pool has just moved here. A login may wait a window for the other hosts' replies.
            Some((Reply::Role(_), at)) => (self.trying_since).is_some_and(|since| {
                wakeup.has_reached(since.max(*at) + 2 * HOST_WINDOW + host.took)
            }),
            None => (self.trying_since).is_some_and(|at| wakeup.has_reached(at + HOST_WINDOW)),
        }
    }

    /// Moves to another host if there is reason to, and says whether it did. While neither new
    /// connections nor pooled ones are answered, `down_at` is when that was last tried.
    pub fn reconsider(&mut self, down_at: Option<Millis>, wakeup: &mut Wakeup) -> bool {
        let now = wakeup.now;
        let reply = self.hosts[self.current]
            .reply
            .as_ref()
            .map(|(reply, _)| reply);
        let takes_no_writes = matches!(reply, Some(Reply::Role(role))
            if matches!(role.standing, Standing::ReadOnly | Standing::Replica));
        let is_unsuitable = matches!(reply, Some(Reply::Role(role)) if !self.suits(role));
        let is_gone = self.is_gone(down_at, wakeup);
        if !(is_unsuitable || is_gone || self.has_successor()) {
            return false;
        }
        // At start-up, the one writable host among read-only ones is the primary.
        let is_only_hope = takes_no_writes && !self.has_had_primary;
        let is_eligible = |host: &Host, role: &Role| {
            // A host that was seen read-only has been promoted. Any other may be a replica.
            let is_doubtful =
                role.standing == Standing::Writable && !host.was_read_only && !is_only_hope;
            self.suits(role) && !(is_doubtful && self.target.is_for_writes())
        };
        let takes_second_best = is_gone && self.target == Target::PreferStandby;
        let Some(target) =
            (self.find(now, is_eligible)).or_else(|| self.find(now, |_, _| takes_second_best))
        else {
            return false;
        };
        self.hosts[self.current].is_left = true;
        (self.current, self.accepted, self.trying_since) = (target, None, None);
        true
    }

    /// Whether the timeline that the pool last accepted has been superseded.
    fn has_successor(&self) -> bool {
        self.accepted
            .as_ref()
            .is_some_and(|role| self.target.is_for_writes() && self.is_superseded(role))
    }

    /// Judges a new connection to the present host, whose reply has been noted.
    pub fn judge(&mut self, role: &Role, wakeup: &mut Wakeup) -> Verdict {
        let suits = self.suits(role);
        let may_be_outdone = self.target.is_for_writes() || !suits;
        if self.is_news(role) && may_be_outdone && self.awaits_replies(wakeup) {
            return Verdict::Wait;
        }
        let will_do = match self.target {
            // The primary still has every write when it turns read-only. Another host may not.
            Target::Writer => role.standing == Standing::ReadOnly && self.accepted.is_some(),
            target => target == Target::PreferStandby,
        };
        if !suits && !will_do {
            return Verdict::Refuse;
        }
        self.accepted = Some(role.clone());
        self.has_had_primary = true;
        Verdict::Use
    }

    /// Whether another host has been asked so lately that its reply is worth waiting for.
    pub fn awaits_replies(&self, wakeup: &mut Wakeup) -> bool {
        let mut asked = self
            .hosts
            .iter()
            .filter(|host| !host.is_left)
            .filter_map(|host| host.asked_at);
        asked.any(|at| !wakeup.has_reached(at + HOST_WINDOW))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role(standing: Standing, timeline: Option<u32>) -> Role {
        Role {
            standing,
            timeline: timeline.map(|timeline| ("c".to_owned(), timeline)),
            started: String::new(),
        }
    }

    fn settled_on_first(first: &Role, second: Role) -> Hosts {
        let mut hosts = Hosts::new(2, 0, Target::Writer);
        hosts.note_reply(0, Some(Reply::Role(first.clone())), 0);
        assert_eq!(hosts.judge(first, &mut Wakeup::new(0)), Verdict::Use);
        hosts.note_reply(1, Some(Reply::Role(second)), 0);
        hosts
    }

    #[test]
    fn writes_move_only_to_a_host_that_is_shown_to_be_the_primary() {
        use Standing::*;
        for (first, second, when_serving, when_down) in [
            (role(Primary, Some(1)), role(Primary, Some(2)), true, true),
            (role(Primary, Some(2)), role(Primary, Some(1)), false, false),
            (role(Primary, None), role(Primary, None), false, true),
            (role(Primary, None), role(Replica, None), false, false),
            (role(Primary, None), role(ReadOnly, None), false, false),
            (role(Writable, None), role(Writable, None), false, false),
        ] {
            for (is_down, moves) in [(false, when_serving), (true, when_down)] {
                let mut hosts = settled_on_first(&first, second.clone());
                assert_eq!(
                    hosts.reconsider(is_down.then_some(1), &mut Wakeup::new(1)),
                    moves,
                    "{first:?} {second:?}"
                );
            }
        }
    }

    #[test]
    fn a_promotion_stands_until_its_host_follows_the_earlier_timeline_again() {
        let first = role(Standing::Primary, Some(1));
        for (later, moves_back) in [(None, false), (Some(2), false), (Some(1), true)] {
            let mut hosts = settled_on_first(&first, role(Standing::Primary, Some(2)));
            assert!(hosts.reconsider(None, &mut Wakeup::new(1)));
            hosts.note_reply(1, Some(Reply::Role(role(Standing::Replica, later))), 2);
            assert_eq!(hosts.reconsider(None, &mut Wakeup::new(2)), moves_back);
        }
    }

    #[test]
    fn a_host_that_cannot_show_its_role_is_believed_once_it_was_seen_promoted() {
        let writable = role(Standing::Writable, None);
        let mut hosts = settled_on_first(&writable, role(Standing::ReadOnly, None));
        hosts.note_reply(1, Some(Reply::Role(writable)), 1);
        assert!(hosts.reconsider(Some(1), &mut Wakeup::new(1)));
    }
}
