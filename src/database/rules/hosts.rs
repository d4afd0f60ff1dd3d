//! Which of several hosts a pool uses.

use super::{
    role::{Role, Standing, Target},
    timing::{HOST_WINDOW, PROBE_REPLACED, PROMOTION_LASTS, ROLE_LASTS, Wakeup},
};
use crate::circuit::Millis;

/// How many second questions a host gets while it is silent, if it blocks a client that abandons logins.
const MOST_HEDGES: u32 = 20;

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
    /// How long its latest reply took.
    took: Millis,
    timeouts: u32,
    /// The second questions since its last reply, and when the latest was asked.
    hedges: (u32, Millis),
    /// What it was when it last told its role. It stands while the host is away.
    told: Option<Standing>,
    /// When it was seen to turn writable, unless the pool has used it since.
    promoted_at: Option<Millis>,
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

    fn note_standing(&mut self, standing: Standing, now: Millis) {
        self.promoted_at = match (self.told.replace(standing), standing) {
            _ if !standing.takes_writes() => None,
            (Some(before), _) if !before.takes_writes() => Some(now),
            // A promotion is complete only once replication has stopped, which may be much later.
            (Some(Standing::WritableReplica), Standing::Primary) => self.promoted_at.and(Some(now)),
            _ => self.promoted_at,
        };
    }

    fn note_timeline(&mut self, role: &Role) {
        let is_standby = role.standing == Standing::Replica;
        // A host that has been rebuilt as a standby of an earlier timeline has withdrawn its own.
        let replaces = match (&self.led, &role.timeline) {
            (_, None) => false,
            (Some(led), Some(its)) if led.0 == its.0 => (its.1 < led.1) == is_standby,
            _ => !is_standby,
        };
        if replaces {
            self.led.clone_from(&role.timeline);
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
    /// What the last host that it settled on said, though it may have left that since.
    primary: Option<Role>,
    /// Counts the times that the hosts' indexes have changed.
    pub layout: u64,
}

impl Hosts {
    pub fn new(count: usize, target: Target) -> Self {
        Self {
            hosts: vec![Host::default(); count],
            current: 0,
            target,
            accepted: None,
            trying_since: None,
            primary: None,
            layout: 0,
        }
    }

    /// Takes on a new list, given as the index that each host had before, if any. What is known of
    /// those still holds, and the pool starts anew only if its present host is not among them.
    pub fn rearrange(&mut self, former: &[Option<usize>]) {
        let is_same = former.iter().copied().eq((0..self.count()).map(Some));
        let carry_over = |former: &Option<usize>| {
            let known = former.and_then(|index| self.hosts.get(index));
            let mut host = known.cloned().unwrap_or_default();
            // A failure may have been the old options' fault.
            host.reply
                .take_if(|(reply, _)| !matches!(reply, Reply::Role(_)));
            host.asked_at.take_if(|_| !is_same);
            host
        };
        self.hosts = former.iter().map(carry_over).collect();
        self.layout += u64::from(!is_same);
        self.trying_since = None;
        match former.iter().position(|&index| index == Some(self.current)) {
            Some(index) => self.current = index,
            None => (self.current, self.accepted, self.primary) = (0, None, None),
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

    /// Returns the other hosts that are not being asked already, each with its run of timeouts. Once
    /// one has been promoted the present host is asked too, since reads would never show it demoted.
    pub fn survey(&mut self, now: Millis) -> Vec<(usize, u32)> {
        let has_rival = self.hosts.iter().any(|host| host.promoted_at.is_some());
        let hosts = self.hosts.iter_mut().enumerate();
        hosts
            .filter(|(index, host)| {
                (*index != self.current || has_rival) && host.asked_at.is_none()
            })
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
            host.note_standing(role.standing, now);
            host.note_timeline(role);
        }
        host.reply = Some((reply.unwrap_or(Reply::Unreachable), now));
        self.settle();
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

    /// Whether the pool has no primary to stay with: it is new, or its host has been made a read-only replica.
    fn is_unattached(&self) -> bool {
        self.primary.is_none() || self.hosts[self.current].standing() == Some(Standing::Replica)
    }

    /// A new pool's host that replicates is only a guess, until the first questions have ended.
    fn settle(&mut self) {
        let Some(accepted) = &self.accepted else {
            return;
        };
        let is_no_source =
            |host: &Host| host.reply.is_some() && host.standing() != Some(Standing::Primary);
        let is_guess = self.primary.is_none()
            && accepted.standing == Standing::WritableReplica
            && !self.hosts.iter().all(is_no_source);
        if !is_guess {
            self.primary = Some(accepted.clone());
        }
    }

    /// Whether writes may move to another host that suits. One that merely takes writes may be a
    /// replica, or a former primary that has been restarted.
    fn may_take_over(&self, index: usize, role: &Role, now: Millis) -> bool {
        let is_promoted =
            (self.hosts[index].promoted_at).is_some_and(|at| now < at + PROMOTION_LASTS);
        let has_the_data =
            (self.primary.as_ref()).is_some_and(|primary| role.shares_data_with(primary));
        let present = self.hosts[self.current].standing();
        match role.standing {
            _ if has_the_data => true,
            // A replica also turns writable when it is restarted. Only a pair that has swapped shows it.
            Standing::WritableReplica => present == Some(Standing::Replica),
            _ if is_promoted => true,
            // The one writable host among read-only ones is the primary.
            Standing::Writable => {
                self.is_unattached() && present.is_some_and(|it| !it.takes_writes())
            }
            _ => self.is_unattached(),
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
            // A host that is full is still there, unless it has gone silent since.
            Some((Reply::TurnedAway, at)) if self.target.is_for_writes() => down_at > Some(*at),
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
        let present = &self.hosts[self.current];
        let is_unsuitable =
            matches!(&present.reply, Some((Reply::Role(role), _)) if !self.suits(role));
        let is_gone = self.is_gone(down_at, wakeup);
        let must_move = is_unsuitable || is_gone || self.has_successor();
        let is_for_writes = self.target.is_for_writes();
        let is_guess = is_for_writes
            && self.primary.is_none()
            && present.standing() == Some(Standing::WritableReplica);
        let is_eligible = |index, role: &Role| {
            (must_move || (is_guess && role.standing == Standing::Primary))
                && self.suits(role)
                && (!is_for_writes || self.may_take_over(index, role, now))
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

    /// Judges a connection to the present host that was made at `since`, whose reply has been noted.
    pub fn judge(&mut self, role: &Role, since: Millis, wakeup: &mut Wakeup) -> Verdict {
        let suits = self.suits(role);
        let may_be_outdone = self.target.is_for_writes() || !suits;
        if self.is_news(role) && may_be_outdone && self.awaits_replies(since, wakeup) {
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
        self.settle();
        self.hosts[self.current].promoted_at = None;
        Verdict::Use
    }

    /// Whether another host was asked so shortly before `since` that its reply is worth waiting for.
    pub fn awaits_replies(&self, since: Millis, wakeup: &mut Wakeup) -> bool {
        let mut asked = self
            .hosts
            .iter()
            .filter(|host| !host.is_left)
            .filter_map(|host| host.asked_at);
        asked.any(|at| at <= since && !wakeup.has_reached(at + HOST_WINDOW))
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
        let mut hosts = Hosts::new(2, Target::Writer);
        hosts.note_reply(0, Some(Reply::Role(first.clone())), 0);
        assert_eq!(hosts.judge(first, 0, &mut Wakeup::new(0)), Verdict::Use);
        hosts.note_reply(1, Some(Reply::Role(second)), 0);
        hosts
    }

    #[test]
    fn writes_move_only_to_a_host_that_is_shown_to_be_the_primary() {
        use Standing::*;
        for (first, second, when_serving, when_down) in [
            (role(Primary, Some(1)), role(Primary, Some(2)), true, true),
            (role(Primary, Some(2)), role(Primary, Some(1)), false, false),
            (role(Primary, Some(1)), role(Primary, Some(1)), false, true),
            (role(Primary, None), role(Primary, None), false, false),
            (role(Primary, None), role(Replica, None), false, false),
            (role(Primary, None), role(ReadOnly, None), false, false),
            (role(Writable, None), role(Writable, None), false, false),
            (
                role(Primary, None),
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
    fn a_host_that_was_seen_promoted_is_believed_for_a_while() {
        for standing in [Standing::Writable, Standing::Primary] {
            for (now, moves) in [(2, true), (1 + PROMOTION_LASTS, false)] {
                let writable = role(standing, None);
                let mut hosts = settled_on_first(&writable, role(Standing::Replica, None));
                for at in [1, now] {
                    hosts.note_reply(1, Some(Reply::Role(writable.clone())), at);
                }
                assert_eq!(hosts.reconsider(Some(now), &mut Wakeup::new(now)), moves);
            }
        }
    }

    #[test]
    fn a_host_that_has_been_made_a_replica_is_left_for_the_one_that_takes_writes() {
        use Standing::*;
        for (later, moves) in [(Replica, true), (WritableReplica, false), (ReadOnly, false)] {
            let mut hosts = settled_on_first(&role(Primary, None), role(Primary, None));
            hosts.note_reply(0, Some(Reply::Role(role(later, None))), 1);
            assert_eq!(
                hosts.reconsider(None, &mut Wakeup::new(1)),
                moves,
                "{later:?}"
            );
        }
    }

    #[test]
    fn a_host_that_replicates_is_left_for_a_late_source_and_not_for_a_partner_that_stops() {
        let first = role(Standing::WritableReplica, None);
        let partner = Reply::Role(role(Standing::Replica, None));
        for earlier in [None, Some(partner), Some(Reply::Unreachable)] {
            let mut hosts = Hosts::new(2, Target::Writer);
            hosts.note_reply(0, Some(Reply::Role(first.clone())), 0);
            assert_eq!(hosts.judge(&first, 0, &mut Wakeup::new(0)), Verdict::Use);
            let is_first_reply = earlier.is_none();
            if !is_first_reply {
                hosts.note_reply(1, earlier, 1);
            }
            hosts.note_reply(1, Some(Reply::Role(role(Standing::Primary, None))), 2);
            assert_eq!(hosts.reconsider(None, &mut Wakeup::new(2)), is_first_reply);
        }
    }

    #[test]
    fn a_login_waits_only_for_the_questions_that_were_under_way() {
        let (mut hosts, first) = (
            Hosts::new(2, Target::Writer),
            role(Standing::Primary, Some(1)),
        );
        hosts.survey(0);
        assert_eq!(hosts.judge(&first, 10, &mut Wakeup::new(10)), Verdict::Wait);
        hosts.note_reply(1, Some(Reply::Role(role(Standing::Replica, Some(1)))), 500);
        hosts.survey(500);
        assert_eq!(hosts.judge(&first, 10, &mut Wakeup::new(500)), Verdict::Use);
    }

    #[test]
    fn a_survivor_takes_over_however_late_its_replication_is_stopped() {
        use Standing::*;
        let mut hosts = settled_on_first(&role(WritableReplica, None), role(Replica, None));
        for (standing, now) in [(WritableReplica, 1), (Primary, 2 * PROMOTION_LASTS)] {
            hosts.note_reply(1, Some(Reply::Role(role(standing, None))), now);
            let moves = hosts.reconsider(Some(now), &mut Wakeup::new(now));
            assert_eq!(moves, standing == Primary);
        }
    }

    #[test]
    fn a_host_that_was_full_is_left_only_once_it_has_gone_silent() {
        let primary = role(Standing::Primary, Some(1));
        for (probed_at, moves) in [(1, false), (3, true)] {
            let mut hosts = settled_on_first(&primary, primary.clone());
            hosts.note_reply(0, Some(Reply::TurnedAway), 2);
            assert_eq!(
                hosts.reconsider(Some(probed_at), &mut Wakeup::new(4)),
                moves
            );
        }
    }

    #[test]
    fn the_primary_of_another_cluster_does_not_take_over() {
        let mut other = role(Standing::Primary, None);
        other.timeline = Some(("a subscriber".to_owned(), 1));
        let mut hosts = settled_on_first(&role(Standing::Primary, Some(1)), other);
        assert!(!hosts.reconsider(Some(1), &mut Wakeup::new(1)));
    }
}
