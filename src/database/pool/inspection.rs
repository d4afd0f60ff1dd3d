//! What the monitor does to the pool on each of its rounds.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::sync::oneshot;

use super::{
    Pool,
    opening::Source,
    state::{Busy, State, Step},
};
use crate::{
    breaker::lock,
    cause::{Cause, CauseKind},
    circuit::{Millis, millis},
    database::{
        backend::{Connection, Limits, Rows, is_local},
        rules::{
            lookup::{Lookup, Sight},
            lost::{Finding, Servers, Trail, Wait, judge},
            session::{Holder, Sent, Session, Wire},
            supply::Way,
            timing::{
                HELD_TO_SEE, IN_TRANSIT, LOOKUP_GAP, STRANDED_LIMIT, STUCK_AFTER,
                URGENT_LOOKUP_GAP, Wakeup,
            },
        },
        tracker::Tracker,
        vitals::spawn,
    },
};

/// SQL for the control connection, and where its result goes.
pub struct Errand {
    pub sql: String,
    pub reply: oneshot::Sender<Result<Rows, Cause>>,
}

/// What the monitor remembers of one lease.
#[derive(Default)]
pub struct Vigil {
    progress: u32,
    /// When that count was first seen.
    moved_at: Millis,
    /// The latest lookup found nothing that asking more often could settle.
    is_working: bool,
    /// Its wait is to be ended, unless a runtime that was blocked turns out to have the reply.
    is_presumed_lost: bool,
    trail: Trail,
    /// What the latest lookup showed of its session, and when that was asked.
    sight: Option<(Sight, Millis)>,
}

/// The pool as the monitor found it.
#[derive(Debug)]
pub struct Inspection {
    pub limits: Limits,
    /// When each request that is waiting for the database was made.
    pub waits: Vec<Millis>,
    /// How long the oldest statement has been waiting.
    pub longest_wait: Millis,
    /// Writes that have waited for longer than a slow call takes, with none succeeding meanwhile.
    pub hanging_writes: u32,
    /// Callers are waiting because their kind is stuck.
    pub is_holding_back: bool,
    /// Every slot is taken, and callers are giving up in the queue.
    pub is_overloaded: bool,
    pub is_fully_leased: bool,
    pub connections: usize,
    pub idle: usize,
    /// How soon after the last one the server is to be asked about its sessions, if at all.
    pub lookup_gap: Option<Millis>,
    pub has_errand: bool,
    /// A login may be failing for want of the place that the control connection takes.
    pub is_crowded_out: bool,
    pub abandoned_logins: usize,
    pub login_time: Millis,
    pub used_at: Option<Millis>,
    pub is_closed: bool,
}

impl Inspection {
    fn look_up_within(&mut self, gap: Millis) {
        self.lookup_gap = Some(self.lookup_gap.map_or(gap, |other| other.min(gap)));
    }
}

impl Busy {
    /// When its present statement began. One that cannot be seen, or that was left to drain, may be
    /// as old as the lease.
    fn waiting_since(&self) -> Option<Millis> {
        self.tracker.session(|session| {
            if self.is_abandoned || session.sent == Sent::Unseen || session.wire == Wire::Busy {
                return Some(self.since);
            }
            // A stream that is waiting for its reader is not waiting for the server.
            let request = session.in_flight.filter(|_| self.tracker.is_parked());
            request.map(|request| request.since)
        })
    }

    /// The same, if it has waited long enough to be called stuck.
    fn long_wait(&self, now: Millis) -> Option<Millis> {
        (self.waiting_since()).filter(|since| now >= since + STUCK_AFTER)
    }

    /// What is known of a wait that began at `since`.
    fn sight<C: Connection>(&self, since: Millis) -> Option<Sight> {
        if is_local::<C>() {
            // A file has one lock, and a reader that waits for it is no worse off than any other call.
            let only_reads = |it: &mut Session| it.sent != Sent::Nothing && !it.has_written;
            return self.tracker.session(only_reads).then_some(Sight::Working);
        }
        let (sight, asked_at) = self.vigil.sight?;
        (asked_at >= since + STUCK_AFTER).then_some(sight)
    }

    /// How it is waiting for the server, if it is, and whether for a write.
    fn wait(&mut self, now: Millis) -> Option<(Wait, bool)> {
        let (tracker, vigil) = (&self.tracker, &mut self.vigil);
        if std::mem::replace(&mut vigil.progress, tracker.progress()) != vigil.progress {
            (vigil.moved_at, vigil.is_working, vigil.is_presumed_lost) = (now, false, false);
        }
        let session = &tracker.record().session;
        let wait = |since: Millis, size, is_certain| Wait {
            leased_at: self.since,
            since: since.max(vigil.moved_at),
            size,
            is_certain,
            is_abandoned: self.is_abandoned,
            is_select: session.is_selecting,
            has_seen_outage: tracker.vitals.troubled.get() >= Some(since),
        };
        let wait = match session.in_flight {
            _ if !session.is_usable() => None,
            Some(request) if tracker.is_parked() => {
                Some(wait(request.since, request.size, !session.is_in_hook))
            }
            _ if session.sent == Sent::Unseen && session.holder == Holder::Closure => {
                Some(wait(self.since, 0, false))
            }
            _ => None,
        };
        Some((wait?, session.has_written))
    }
}

impl<C: Connection> Pool<C> {
    /// Sees to whatever is due by the clock, and describes the pool.
    pub fn inspect(self: &Arc<Self>, heard_at: Option<Millis>, wakeup: &mut Wakeup) -> Inspection {
        let now = wakeup.now;
        self.update(now, |state, steps| {
            let abandoned_logins = state.review_openings(self, heard_at, wakeup, steps);
            state.review_idle(self, wakeup, steps);
            let lender = self.connector.backend.status();
            // A lender can be resized.
            state.queue.size = lender.map_or(state.queue.size, |lender| lender.max_size);
            let is_full = state
                .login_failure
                .as_ref()
                .is_some_and(|(cause, _)| cause.kind() == CauseKind::TooManyConnections);
            // sqlx's pool retries a login to a full server in silence, and a pooler makes it wait.
            let hides_fullness = lender.is_some() || self.connector.pooler_test.has_found_pooler();
            let mut inspection = Inspection {
                limits: state.limits,
                waits: state
                    .supply
                    .openings()
                    .iter()
                    .map(|opening| opening.since)
                    .collect(),
                longest_wait: 0,
                hanging_writes: 0,
                is_holding_back: false,
                is_overloaded: state.held() >= state.queue.size
                    && state.queue.is_losing_callers(now),
                is_fully_leased: state.leases.len() - state.stranded >= state.queue.size,
                connections: state.connections(lender),
                idle: state.idle.len() + lender.map_or(0, |lender| lender.idle),
                lookup_gap: state
                    .supply
                    .is_overdue(Way::Check, now)
                    .then_some(URGENT_LOOKUP_GAP),
                has_errand: state.errands.iter().any(|errand| !errand.reply.is_closed()),
                is_crowded_out: !state.queue.is_empty()
                    && (is_full || (hides_fullness && state.supply.is_overdue(Way::Login, now))),
                abandoned_logins,
                login_time: state.supply.login_time(),
                used_at: state.used_at,
                is_closed: state.is_closed,
            };
            state.review_leases(self, now, &mut inspection);
            state.review_shares(now, &mut inspection);
            if is_local::<C>() {
                inspection.lookup_gap = None;
            }
            inspection
        })
    }

    /// Asks every idle connection whether the database answers.
    pub fn check_idle(self: &Arc<Self>, now: Millis) {
        self.update(now, |state, steps| {
            while let Some(pooled) = state.idle.pop() {
                state.open(Source::Idle(pooled), now, steps);
            }
            for _ in 0..state.lendable(self.connector.backend.status()) {
                state.open(
                    Source::Lender {
                        way: Way::Check,
                        must_check: true,
                        is_full: false,
                    },
                    now,
                    steps,
                );
            }
        });
    }

    pub fn take_errand(&self) -> Option<Errand> {
        let errands = &mut lock(&self.state).errands;
        std::iter::from_fn(|| errands.pop_front()).find(|errand| !errand.reply.is_closed())
    }

    /// Takes back an errand, and says whether that was before it could be sent.
    pub fn withdraw_errand(&self, sql: &str) -> bool {
        let errands = &mut lock(&self.state).errands;
        let before = errands.len();
        errands.retain(|errand| errand.sql != sql);
        errands.len() < before
    }

    /// Notes a probe that passed, which shows up the checks that began well before it.
    pub fn note_passed_probe(self: &Arc<Self>, asked_at: Millis, now: Millis) {
        if !is_local::<C>() {
            let mute = self.update(now, |state, _| state.supply.take_mute(asked_at, now));
            mute.iter().for_each(|check| check.handle.abort());
        }
    }

    /// Notes a probe's login, which shows up the earlier ones that hang.
    pub fn note_probe_login(self: &Arc<Self>, began: Millis, ended: Millis, now: Millis) {
        self.update(now, |state, _| state.supply.note_login(began, ended));
    }

    /// Takes in a probe's connection, to spare an empty pool a second slow login.
    pub fn adopt(self: &Arc<Self>, connection: C, now: Millis) {
        self.update(now, |state, steps| {
            state.open(Source::Login(Some(connection)), now, steps)
        });
    }

    /// Stops the logins to a host that the pool has left.
    pub fn leave_host(self: &Arc<Self>, left_at: Millis, now: Millis) {
        self.update(now, |state, _| {
            if !is_local::<C>() {
                state.stop_openings(|opening| opening.since < left_at);
            }
            state.errands.clear();
            *lock(&self.connector.servers) = Servers::default();
        });
    }

    /// Ends the waits that the server has shown to be in vain. Returns whether the next lookup should
    /// come from a new login.
    pub fn judge_waits(self: &Arc<Self>, lookup: &Lookup, is_new_login: bool, now: Millis) -> bool {
        let mut wants_second_opinion = false;
        let lost = self.update(now, |state, _| {
            let mut servers = lock(&self.connector.servers);
            servers.is_behind_pooler = self.connector.pooler_test.has_found_pooler();
            if is_new_login {
                servers.note_login(&lookup.sessions.server, lookup.asked_at, now);
            }
            let waiting = (state.leases.iter()).filter_map(|(_, busy)| busy.long_wait(now));
            let any_sight = lookup.sessions.sight_of_any(waiting.count());
            let (mut lost, mut stranded) = (Vec::new(), Vec::new());
            // A lookup speaks only for the host that the pool is on.
            for (index, busy) in state
                .leases
                .iter_mut()
                .filter(|(_, busy)| busy.epoch == self.vitals.epoch())
            {
                let sight =
                    (busy.session.as_deref()).map_or(any_sight, |it| lookup.sessions.sight_of(it));
                busy.vigil.sight = sight.map(|sight| (sight, lookup.asked_at));
                let Some((wait, _)) = busy.wait(now) else {
                    continue;
                };
                let (session, trail) = (busy.session.as_deref(), &mut busy.vigil.trail);
                let finding = judge(wait, session, trail, lookup, &servers);
                wants_second_opinion |= finding == Finding::Missing && trail.wants_second_opinion();
                busy.vigil.is_working = finding != Finding::Missing;
                match finding {
                    Finding::Lost if busy.vigil.is_presumed_lost => {}
                    Finding::Lost => {
                        busy.vigil.is_presumed_lost = true;
                        lost.push((busy.tracker.clone(), busy.vigil.progress));
                    }
                    Finding::Stranded => stranded.push(index),
                    Finding::Working | Finding::Missing => {}
                }
            }
            stranded
                .into_iter()
                .for_each(|index| state.strand(index, now));
            lost
        });
        if !lost.is_empty() {
            self.end_waits(lost);
        }
        wants_second_opinion
    }

    /// Each comes with the count of its progress when it was judged.
    fn end_waits(&self, lost: Vec<(Arc<Tracker>, u32)>) {
        let end_waits = move || {
            let unmoved = lost
                .iter()
                .filter(|(tracker, progress)| tracker.progress() == *progress);
            unmoved.for_each(|(tracker, _)| tracker.lose());
        };
        match self.connector.runtimes.caught_up() {
            Some(caught_up) => spawn(async move {
                caught_up.await;
                end_waits();
            }),
            None => end_waits(),
        }
    }
}

impl<C: Connection> State<C> {
    /// Returns how many logins it gave up on.
    fn review_openings(
        &mut self,
        pool: &Pool<C>,
        heard_at: Option<Millis>,
        wakeup: &mut Wakeup,
        steps: &mut Vec<Step<C>>,
    ) -> usize {
        let (now, limit) = (wakeup.now, millis(self.limits.connect_timeout));
        let oldest = self
            .supply
            .openings()
            .iter()
            .find(|opening| opening.way == Way::Login);
        // A second login beside one that hangs is worth trying only while the server is shown alive.
        let may_hedge = !pool.connector.is_lender
            && !is_local::<C>()
            && !self.queue.is_empty()
            && oldest.is_some_and(|oldest| heard_at > Some(oldest.since));
        // A lender's login runs hooks that a probe's does not, and is dropped once it is overtaken.
        // So only an outage is reason to think that it hangs.
        let suspect_until = match pool.connector.is_lender {
            true => pool.vitals.troubled.get().unwrap_or(0),
            false => now,
        };
        self.supply.overtake(may_hedge, suspect_until, now);
        // A lender's login holds one of its pool's slots for as long as it lasts.
        let overtaken = match pool.connector.is_lender && !is_local::<C>() {
            true => self.supply.take_overtaken(),
            false => Vec::new(),
        };
        // Dropping a local connection that is being checked might destroy an in-memory database.
        let may_drop_checks = !is_local::<C>();
        // Each login that is given up and made again brings a silent MySQL closer to blocking this host.
        let may_drop_logins = !(C::DIALECT.is_some_and(|dialect| dialect.blocks_hosts)
            && pool.vitals.is_unanswering.load(Relaxed));
        let expired = self.supply.take(|opening| {
            let may_drop = if opening.way == Way::Login {
                may_drop_logins
            } else {
                may_drop_checks
            };
            may_drop && wakeup.has_reached(opening.since + limit)
        });
        overtaken
            .iter()
            .chain(&expired)
            .for_each(|opening| opening.handle.abort());
        let logins = expired
            .iter()
            .filter(|opening| opening.way == Way::Login)
            .count();
        if logins > 0 && pool.vitals.answered.get() < Some(now.saturating_sub(limit)) {
            let cause = Cause::timed_out("connecting", Duration::from_millis(limit));
            self.note_failed_login(pool, cause, now, steps);
        }
        logins + overtaken.len()
    }

    /// Closes the connections that are too old, or have been idle for too long.
    fn review_idle(&mut self, pool: &Pool<C>, wakeup: &mut Wakeup, steps: &mut Vec<Step<C>>) {
        let mut surplus = self.held().saturating_sub(self.limits.min_size);
        let idle_timeout = self.limits.idle_timeout.map(millis);
        let is_kept = |pooled: &super::connector::Pooled<C>| {
            if pooled.is_in_memory {
                return true;
            }
            let is_old = pooled.expires != Millis::MAX && wakeup.has_reached(pooled.expires);
            let is_spare = surplus > 0
                && idle_timeout.is_some_and(|limit| wakeup.has_reached(pooled.used_at + limit));
            let is_kept = !is_old && !is_spare && pooled.is_usable(&pool.vitals, wakeup.now);
            surplus = surplus.saturating_sub((!is_kept).into());
            is_kept
        };
        self.close_idle_unless(is_kept, steps);
    }

    fn review_leases(&mut self, pool: &Pool<C>, now: Millis, inspection: &mut Inspection) {
        let slow = millis(pool.vitals.breaker.settings().slow_call_threshold);
        let mut left_behind = Vec::new();
        for (index, busy) in &mut self.leases {
            if busy.epoch != pool.vitals.epoch() {
                left_behind.push(index);
            }
            let Some((wait, is_write)) = busy.wait(now) else {
                continue;
            };
            if let Some(stranded_at) = busy.stranded_at {
                if wait.is_abandoned && now >= stranded_at + STRANDED_LIMIT {
                    busy.tracker.lose();
                }
                continue;
            }
            let waited = now.saturating_sub(wait.since);
            inspection.waits.push(wait.since);
            if wait.is_certain {
                inspection.longest_wait = inspection.longest_wait.max(waited);
                let is_hanging =
                    is_write && waited >= slow && pool.vitals.written.get() < Some(wait.since);
                inspection.hanging_writes += u32::from(is_hanging);
            }
            if waited >= IN_TRANSIT && (wait.is_certain || busy.session.is_some()) {
                let gap = if busy.vigil.is_working {
                    LOOKUP_GAP
                } else {
                    URGENT_LOOKUP_GAP
                };
                inspection.look_up_within(gap);
            }
        }
        inspection.is_holding_back =
            inspection.longest_wait >= slow && self.queue.is_holding_back(now);
        left_behind
            .into_iter()
            .for_each(|index| self.strand(index, now));
    }

    /// Tells the queue which leases are stuck, and has the server asked where that decides who waits.
    fn review_shares(&mut self, now: Millis, inspection: &mut Inspection) {
        let is_holding_back = self.queue.is_holding_back(now);
        let is_crowded = 2 * self.leases.len() > self.queue.size;
        self.queue.has_idle_holder = false;
        for (_, busy) in &mut self.leases {
            let waiting_since = busy.waiting_since();
            let long_wait = waiting_since.and_then(|_| busy.long_wait(now));
            let sight = long_wait.and_then(|since| busy.sight::<C>(since));
            match sight {
                None if is_holding_back && long_wait.is_some() => {
                    inspection.look_up_within(URGENT_LOOKUP_GAP)
                }
                Some(_) if is_crowded => inspection.look_up_within(LOOKUP_GAP),
                _ => {}
            }
            let is_idle = waiting_since.is_none() || sight == Some(Sight::Idle);
            self.queue.has_idle_holder |= is_idle && now >= busy.since + HELD_TO_SEE;
            if let Some(claim) = &mut busy.claim {
                self.queue.kinds.review(claim, waiting_since, sight, now);
            }
        }
    }

    /// Frees the slot of a lease on a host that the pool has left, up to twice the pool's size.
    fn strand(&mut self, index: usize, now: Millis) {
        let busy = &mut self.leases[index];
        if busy.stranded_at.is_none() && self.stranded < 2 * self.queue.size {
            busy.stranded_at = Some(now);
            self.stranded += 1;
            if let Some(claim) = busy.claim.take() {
                self.queue.kinds.release(&claim, false, now);
            }
        }
    }
}
