//! The health monitor: one task for each pool, which owns the probes and the control connection, and
//! carries out what the health rules decide. It sleeps while the pool is idle, and ends with it.

mod check;
mod probe;

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Weak, atomic::Ordering::Relaxed},
    task::Poll,
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::time::sleep_until;

use self::probe::{Answer, Probed, Question};
use super::{
    backend::{Connection, is_local},
    pool::{Inspection, Pool, Term, Trouble, hang_up},
    rules::{
        health::{Action, Event, Evidence, Health, Lane, Limits, Need, ProbeResult, Via},
        timing::{
            CONTROL_IDLE, CONTROL_YIELDS, OVERDUE, ROOM_GAP, SURVEY_GAP, TICK, URGENT_SURVEY_GAP,
            Wakeup,
        },
    },
    vitals::{Vitals, spawn},
};
use crate::{
    breaker::Degradation,
    circuit::{CircuitState, Millis, Reason, millis},
};

/// Makes this pool's monitor the one that judges the database for its breaker.
pub fn install<C: Connection>(pool: &Arc<Pool<C>>) {
    let handle = Arc::new(check::Handle(Arc::downgrade(pool)));
    pool.vitals
        .breaker
        .install_monitor(Arc::as_ptr(&pool.vitals).addr(), handle);
}

pub fn start<C: Connection>(pool: &Arc<Pool<C>>, term: Term) {
    let now = pool.vitals.now();
    let monitor = Monitor {
        pool: Arc::downgrade(pool),
        term,
        vitals: pool.vitals.clone(),
        health: Health::default(),
        probes: [None, None],
        control: None,
        yields_until: 0,
        room_due: None,
        passed_at: None,
        epoch: pool.vitals.epoch(),
        revision: pool.connector.revision(),
        surveyed_at: now,
        looked_up_at: 0,
        turned_at: now,
    };
    spawn(monitor.run());
}

struct Monitor<C: Connection> {
    pool: Weak<Pool<C>>,
    term: Term,
    vitals: Arc<Vitals>,
    health: Health,
    probes: [Option<BoxFuture<'static, Probed<C>>>; 2],
    /// It answers questions with no new login, also while logins are slow or refused.
    control: Option<C>,
    yields_until: Millis,
    /// When to ask whether the control connection has the place that another client needs.
    room_due: Option<Millis>,
    passed_at: Option<Millis>,
    epoch: u64,
    revision: u64,
    surveyed_at: Millis,
    looked_up_at: Millis,
    turned_at: Millis,
}

impl<C: Connection> Drop for Monitor<C> {
    fn drop(&mut self) {
        self.close_control();
        self.pool
            .upgrade()
            .inspect(|pool| pool.note_monitor_gone(self.term));
    }
}

impl<C: Connection> Monitor<C> {
    async fn run(mut self) {
        let (vitals, mut probed) = (self.vitals.clone(), None);
        let mut timer = pin!(sleep_until(vitals.instant_of(0)));
        while let Some(pool) = self.pool.upgrade().filter(|pool| pool.note_turn(self.term)) {
            let wake_at = self.turn(&pool, probed.take());
            drop(pool);
            if let Some(at) = wake_at {
                timer.as_mut().reset(vitals.instant_of(at));
            }
            let any_probe = poll_fn(|cx| {
                for (lane, probe) in [Lane::Patient, Lane::Quick]
                    .into_iter()
                    .zip(&mut self.probes)
                {
                    if let Some(Poll::Ready(probed)) =
                        probe.as_mut().map(|probe| probe.poll_unpin(cx))
                    {
                        *probe = None;
                        return Poll::Ready((lane, probed));
                    }
                }
                Poll::Pending
            });
            tokio::select! {
                biased;
                ended = any_probe => probed = Some(ended),
                () = vitals.bell.notified() => {}
                () = &mut timer, if wake_at.is_some() => {}
            }
        }
    }

    /// One round. It returns when the next is due, if nothing happens before.
    fn turn(&mut self, pool: &Arc<Pool<C>>, probed: Option<(Lane, Probed<C>)>) -> Option<Millis> {
        let mut wakeup = Wakeup::new(self.vitals.now());
        let (now, mut events) = (wakeup.now, Vec::new());
        if std::mem::replace(&mut self.revision, pool.connector.revision()) != self.revision {
            events.push(Event::OptionsChanged);
        }
        if let Some((lane, probed)) =
            probed.filter(|(_, probed)| probed.epoch == self.vitals.epoch())
        {
            events.push(Event::Probed(lane, self.take_in(pool, probed, now)));
        }
        if std::mem::replace(&mut self.epoch, self.vitals.epoch()) != self.epoch {
            self.close_control();
            pool.leave_host(self.turned_at, now);
            events.push(Event::HostChanged);
        }
        let inspection = pool.inspect(self.passed_at.max(self.vitals.answered.get()), &mut wakeup);
        events.extend(std::iter::repeat_n(
            Event::LoginAbandoned,
            inspection.abandoned_logins,
        ));
        events.push(if self.vitals.take_suspicion() {
            Event::Suspicion
        } else {
            Event::Tick
        });
        self.mind_control(&inspection, &mut wakeup);
        for event in events {
            self.handle(pool, event, &inspection, &mut wakeup);
        }
        self.signal(pool, &inspection);
        self.mind_hosts(pool, &inspection, &mut wakeup);
        pool.connector.review_pooler(now);
        pool.report_long_holds(now);

        let previous = std::mem::replace(&mut self.turned_at, now);
        let is_settled = !self.health.is_in_doubt() && (inspection.is_closed || self.is_calm());
        if !(is_settled && pool.may_sleep(previous)) {
            pool.wake_for_login(&mut wakeup);
            wakeup.has_reached(now + TICK);
        }
        wakeup.at
    }

    fn is_calm(&self) -> bool {
        let breaker = &self.vitals.breaker;
        let is_closed = !self.vitals.judges() || breaker.circuit().state() == CircuitState::Closed;
        is_closed && !breaker.is_degraded(Degradation::ReadOnly)
    }

    /// Acts on what a probe has brought back.
    fn take_in(&mut self, pool: &Arc<Pool<C>>, probed: Probed<C>, now: Millis) -> ProbeResult {
        let Some((connection, asked_at, answer)) = probed.passed else {
            return match probed.result {
                ProbeResult::Failed(_) if probed.revision != self.revision => {
                    ProbeResult::Inconclusive
                }
                result => result,
            };
        };
        self.passed_at = Some(now);
        if probed.has_logged_in {
            pool.note_probe_login(probed.began, asked_at, now);
        }
        pool.note_passed_probe(asked_at, now);
        let mut is_kept = true;
        self.room_due.get_or_insert(now + ROOM_GAP);
        match answer {
            Answer::Sessions(lookup) => {
                let wants_second_opinion = pool.judge_waits(&lookup, probed.has_logged_in, now);
                is_kept = !wants_second_opinion || pool.login_time() >= OVERDUE;
            }
            Answer::Room { is_full } => {
                self.room_due = None;
                if is_full {
                    self.yields_until = now + CONTROL_YIELDS;
                }
            }
            // The old connections may lead to the server that has been demoted.
            Answer::IsWritable => {
                pool.retire();
                self.vitals.breaker.end_degradation(Degradation::ReadOnly);
            }
            Answer::Nothing => {}
        }
        let was_slow = probed.has_logged_in && asked_at >= probed.began + OVERDUE;
        if is_local::<C>() || !is_kept {
            spawn(hang_up(connection));
        } else if was_slow && !pool.connector.is_lender && !pool.has_connections() {
            pool.adopt(connection, now);
        } else {
            self.close_control();
            self.control = Some(connection);
        }
        probed.result
    }

    fn close_control(&mut self) {
        if let Some(control) = self.control.take() {
            spawn(hang_up(control));
        }
    }

    /// Keeps the control connection only while there are questions, and never at a caller's expense.
    fn mind_control(&mut self, inspection: &Inspection, wakeup: &mut Wakeup) {
        if inspection.is_crowded_out && self.control.is_some() {
            self.yields_until = wakeup.now + CONTROL_YIELDS;
        }
        let needed_at = self.passed_at.unwrap_or(0);
        let must_yield = inspection.is_closed || wakeup.now < self.yields_until;
        if self.control.is_some() && (must_yield || wakeup.has_reached(needed_at + CONTROL_IDLE)) {
            self.close_control();
        }
    }

    /// An idle pool asks nothing, and soon closes the control connection anyway.
    fn room_due(&self, inspection: &Inspection) -> Option<Millis> {
        let can_ask = C::DIALECT.is_some_and(|dialect| dialect.server.is_some());
        let is_in_use = !inspection.waits.is_empty() || inspection.used_at > self.passed_at;
        (self.room_due).filter(|_| can_ask && is_in_use && self.control.is_some())
    }

    fn handle(
        &mut self,
        pool: &Arc<Pool<C>>,
        event: Event,
        inspection: &Inspection,
        wakeup: &mut Wakeup,
    ) {
        let breaker = &self.vitals.breaker;
        let judges = self.vitals.judges() && !inspection.is_closed;
        let lookup_due = inspection.lookup_gap.map(|gap| self.looked_up_at + gap);
        let need = match lookup_due
            .into_iter()
            .chain(self.room_due(inspection))
            .min()
        {
            _ if inspection.has_errand => Need::Question(0),
            _ if breaker.is_degraded(Degradation::ReadOnly) && !inspection.is_closed => Need::Login,
            Some(due) => Need::Question(due),
            None => Need::Nothing,
        };
        let evidence = Evidence {
            circuit: judges.then(|| breaker.circuit().state()),
            answered_at: self.vitals.answered.get(),
            waits: &inspection.waits,
            connections: inspection.connections,
            idle: inspection.idle,
            has_statements: inspection.longest_wait > 0,
            is_out_of_sight: inspection.is_fully_leased && inspection.longest_wait == 0,
            has_control: self.control.is_some(),
            awaits_credentials: pool.connector.awaits_credentials(),
            need,
            limits: Limits {
                connect_timeout: millis(inspection.limits.connect_timeout),
                probe_timeout: breaker.settings().probe_timeout.map_or(0, millis),
                login_time: inspection.login_time,
                is_local: is_local::<C>(),
                blocks_hosts: C::DIALECT.is_some_and(|dialect| dialect.blocks_hosts),
            },
        };
        for action in self.health.handle(event, &evidence, wakeup) {
            let breaker = &self.vitals.breaker;
            match action {
                Action::StartProbe(lane, via) => {
                    self.start_probe(pool, lane, via, need, inspection, wakeup.now)
                }
                Action::StopProbe(lane) => self.probes[lane as usize] = None,
                Action::CheckIdle => pool.check_idle(wakeup.now),
                _ if !judges => {}
                Action::Report(result) => breaker.record_probe(&result),
                Action::Open(outage) => {
                    pool.set_trouble(|trouble| {
                        *trouble = Some(Trouble {
                            outage,
                            is_over: false,
                            revision: self.revision,
                        })
                    });
                    breaker.trip(breaker.circuit(), Reason::ProbesFailed);
                }
                Action::HalfOpen | Action::Close => {
                    pool.set_trouble(|trouble| {
                        trouble
                            .iter_mut()
                            .for_each(|trouble| trouble.is_over = true)
                    });
                    breaker.note_answering(action == Action::Close);
                }
            }
        }
    }

    fn start_probe(
        &mut self,
        pool: &Arc<Pool<C>>,
        lane: Lane,
        via: Via,
        need: Need,
        inspection: &Inspection,
        now: Millis,
    ) {
        let is_lookup_due = inspection
            .lookup_gap
            .is_some_and(|gap| now >= self.looked_up_at + gap || self.health.is_troubled());
        let question = if inspection.has_errand {
            Question::Errand(Arc::downgrade(pool))
        } else if is_lookup_due {
            self.looked_up_at = now;
            Question::Sessions(pool.leased_sessions())
        } else if need == Need::Login {
            Question::Role
        } else if self.room_due(inspection).is_some_and(|due| now >= due)
            && !self.health.is_troubled()
        {
            Question::Room
        } else {
            Question::Alive
        };
        let control = self.control.take_if(|_| via == Via::Control);
        self.probes[lane as usize] =
            Some(probe::run(pool.connector.clone(), control, question).boxed());
    }

    /// Tells callers and the breaker how things stand.
    fn signal(&self, pool: &Arc<Pool<C>>, inspection: &Inspection) {
        let breaker = &self.vitals.breaker;
        let (config, is_unanswering) = (breaker.settings(), self.health.is_unanswering());
        if self.vitals.is_unanswering.swap(is_unanswering, Relaxed) != is_unanswering {
            breaker.announce_change();
        }
        match breaker.circuit().state() {
            CircuitState::Open if breaker.is_rejecting() => pool.send_waiters_back(),
            CircuitState::Closed => pool.set_trouble(|trouble| *trouble = None),
            _ => {}
        }
        if self.health.is_troubled() {
            return self.vitals.troubled.note(self.vitals.now());
        }
        let is_stalled = inspection.longest_wait >= millis(config.slow_call_threshold)
            && self.vitals.answered.get()
                < Some(self.vitals.now().saturating_sub(inspection.longest_wait));
        if is_stalled || inspection.is_holding_back {
            breaker.degrade(Degradation::Slow, config.window);
        }
        if inspection.is_overloaded {
            breaker.degrade(Degradation::Overloaded, config.window);
        }
        if inspection.hanging_writes >= config.failure_threshold {
            self.vitals.note_failing_writes();
        }
    }

    /// Keeps the other hosts in view while the pool is in use, and closely while it is in trouble.
    fn mind_hosts(&mut self, pool: &Pool<C>, inspection: &Inspection, wakeup: &mut Wakeup) {
        let connector = &pool.connector;
        if !connector.has_several_hosts() || inspection.is_closed {
            return;
        }
        // A password that one host has refused would count against the account on the others too.
        let is_urgent =
            (self.health.is_troubled() || !self.is_calm()) && !self.health.is_resting(wakeup.now);
        let gap = if is_urgent {
            URGENT_SURVEY_GAP
        } else {
            SURVEY_GAP
        };
        if (is_urgent || inspection.used_at > Some(self.surveyed_at))
            && wakeup.has_reached(self.surveyed_at + gap)
        {
            self.surveyed_at = wakeup.now;
            connector.survey();
        }
        if self.health.is_troubled() {
            connector.hedge();
        }
        connector.reconsider(self.health.down_at(), wakeup);
    }
}
