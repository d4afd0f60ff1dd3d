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
    /// It is the same only for one server, and changes at a restart if the engine tells. It may be empty.
    pub server: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Primary,
    /// It takes writes and is not replicating, as is also true of a replica that has been stopped.
    Standalone,
    /// It takes writes, and this account cannot see whether it also replicates.
    Writable,
    /// It takes writes and replicates, as the primary does of a pair that follow each other.
    WritableReplica,
    ReadOnly,
    Replica,
}

impl Standing {
    pub fn takes_writes(self) -> bool {
        !matches!(self, Self::ReadOnly | Self::Replica)
    }

    fn replicates(self) -> bool {
        matches!(self, Self::Replica | Self::WritableReplica)
    }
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
        let takes_writes = standing.takes_writes() && !standing.replicates();
        match self {
            Self::Writer | Self::ReadWrite => takes_writes,
            Self::Primary => !standing.replicates(),
            Self::ReadOnly => !takes_writes,
            Self::Standby | Self::PreferStandby => standing.replicates(),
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
    /// It has been seen read-only since the pool last wrote to it.
    was_read_only: bool,
    /// The timeline that it has led. It stands while the host is away.
    led: Option<(String, u32)>,
    /// The pool has left it, and does not wait to hear from it.
    is_left: bool,
}

impl Host {
    fn standing(&self) -> Option<Standing> {
        match &self.reply {
            Some((Reply::Role(role), _)) => Some(role.standing),
            _ => None,
        }
    }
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
    /// The server that was last accepted, on whichever host.
    primary: Option<String>,
}

impl Hosts {
    pub fn new(count: usize, current: usize, target: Target) -> Self {
        Self {
            hosts: vec![Host::default(); count],
            current: current % count,
            target,
            accepted: None,
            trying_since: None,
            primary: None,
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

    /// Whether the present host has changed since it was accepted, or never was.
    pub fn is_news(&self, role: &Role) -> bool {
        self.accepted.as_ref().is_none_or(|accepted| {
            (&accepted.server, accepted.standing) != (&role.server, role.standing)
        })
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

    /// Returns the other hosts whose question hangs, each with the time that a second one gets.
    pub fn hedge(&mut self, blocks_hosts: bool, now: Millis) -> Vec<(usize, Millis)> {
        let mut due = Vec::new();
        for (index, host) in self.hosts.iter_mut().enumerate() {
            let (count, latest) = host.hedges;
            let patience = PROBE_REPLACED.max(2 * host.took);
            let hangs = (host.asked_at).is_some_and(|at| now >= at.max(latest) + patience);
            // The probes of a host that was left may have used up what it allows.
            let is_safe = !blocks_hosts || (count < MOST_HEDGES && !host.is_left);
            if index != self.current && hangs && is_safe {
                host.hedges = (count.saturating_add(1), now);
                due.push((index, 2 * patience));
            }
        }
        due
    }

    /// Notes how long a login and its question have taken.
    pub fn note_time(&mut self, index: usize, took: Millis) {
        if let Some(host) = self.hosts.get_mut(index) {
            host.took = took;
        }
    }

    /// Notes the end of a question. `reply` is `None` if it ran out of time.
    pub fn note_reply(&mut self, index: usize, reply: Option<Reply>, now: Millis) {
        let Some(host) = self.hosts.get_mut(index) else {
            return;
        };
        host.asked_at = None;
        host.timeouts = if reply.is_none() {
            host.timeouts + 1
        } else {
            0
        };
        if let Some(Reply::Role(role)) = &reply {
            (host.is_left, host.hedges) = (false, (0, 0));
            host.was_read_only |= !role.standing.takes_writes();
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

    /// Whether a host that takes writes is the primary although it replicates. It is if all the others
    /// replicate too, and it stays so until one of them takes writes without.
    fn heads_ring(&self, index: usize) -> bool {
        let others = self
            .hosts
            .iter()
            .enumerate()
            .filter(|(other, _)| *other != index);
        let mut others = others.map(|(_, host)| host);
        let accepted = self.accepted.as_ref().filter(|_| index == self.current);
        if accepted.is_some_and(|role| role.standing == Standing::WritableReplica) {
            let is_rival = |standing: Standing| standing.takes_writes() && !standing.replicates();
            return !others.any(|host| host.standing().is_some_and(is_rival));
        }
        others.all(|host| {
            host.asked_at.is_none() && host.standing().is_some_and(Standing::replicates)
        })
    }

    fn suits(&self, index: usize, role: &Role) -> bool {
        if !self.target.is_for_writes() {
            return self.target.wants(role.standing);
        }
        match role.standing {
            Standing::WritableReplica => self.heads_ring(index),
            standing => {
                self.target.wants(standing) && !(self.count() > 1 && self.is_superseded(role))
            }
        }
    }

    /// Whether writes may move to another host that suits. With no timeline to go by, one that merely
    /// takes writes may be a replica, or a former primary that has been restarted.
    fn may_take_over(&self, index: usize, role: &Role) -> bool {
        let is_promoted = self.hosts[index].was_read_only;
        let is_same_server = !role.server.is_empty() && self.primary.as_ref() == Some(&role.server);
        let is_start_up = self.primary.is_none();
        let present = self.hosts[self.current].standing();
        match role.standing {
            _ if is_promoted || is_same_server => true,
            Standing::Standalone => is_start_up,
            // The one writable host among read-only ones is the primary.
            Standing::Writable | Standing::WritableReplica => {
                is_start_up && present.is_some_and(|it| !it.takes_writes())
            }
            Standing::Primary | Standing::ReadOnly | Standing::Replica => true,
        }
    }

    /// The first other host that has lately told its role, and that `is_eligible`.
    fn find(&self, now: Millis, is_eligible: impl Fn(usize, &Role) -> bool) -> Option<usize> {
        (0..self.count()).find(|&index| {
            matches!(&self.hosts[index].reply, Some((Reply::Role(role), at))
                if index != self.current && now < at + ROLE_LASTS && is_eligible(index, role))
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
        let is_unsuitable =
            matches!(reply, Some(Reply::Role(role)) if !self.suits(self.current, role));
        let is_gone = self.is_gone(down_at, wakeup);
        if !(is_unsuitable || is_gone || self.has_successor()) {
            return false;
        }
        let is_eligible = |index, role: &Role| {
            self.suits(index, role)
                && (!self.target.is_for_writes() || self.may_take_over(index, role))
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
        let suits = self.suits(self.current, role);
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
        self.primary = Some(role.server.clone());
        self.hosts[self.current].was_read_only &= !role.standing.takes_writes();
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
            server: String::new(),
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
            (role(Standalone, None), role(Standalone, None), false, false),
            (
                role(Standalone, None),
                role(WritableReplica, None),
                false,
                false,
            ),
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
