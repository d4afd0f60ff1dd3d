//! Whether the database is down. This is the only place that decides it.
//!
//! Trouble with a call only raises a *doubt*. Any answer ends the doubt, whether to a probe or to
//! another call. The database is down when a probe fails and no connection is left, or when nothing
//! at all is answered for two seconds.

use super::timing::{
    ASLEEP_AFTER, CONFIRMING_GAP, CONTROL_IS_MUTE, EARLY_PROBE_GAP, FIRST_REFUSAL_GAP,
    LATE_PROBE_GAP, LEAST_PROBE_TIME, PROBE_IS_LATE, PROBE_REPLACED, REFUSED_LOGIN_GAP, SILENCE,
    SUSPICIOUS_QUIET, UNHURRIED_PROBE_GAP, Wakeup,
};
use crate::{
    cause::{Cause, CauseKind},
    circuit::{CircuitState, Millis},
};

/// MySQL blocks a client's host after 100 abandoned handshakes in a row. Past this many, a login
/// is given twice as long for each further four.
const FREE_HANDSHAKES: u32 = 30;

/// Two probes may run at once, so that neither a slow login nor a mute one delays recovery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Its login gets the whole connect timeout.
    Patient,
    /// Its login is replaced when it hangs.
    Quick,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Control,
    Login,
}

#[derive(Clone, Debug)]
pub enum ProbeResult {
    Passed,
    /// It says nothing of the server: the control connection had ended, or the options were replaced.
    Inconclusive,
    Failed(Cause),
}

/// What the monitor needs the server for, apart from any doubt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    Nothing,
    /// A question, at this time.
    Question(Millis),
    /// A new login, which may reach another server than the pooled connections do.
    Login,
}

/// What the pool looks like now.
#[derive(Debug)]
pub struct Evidence<'a> {
    /// `None` if something else moves the circuit, as when the prober is off.
    pub circuit: Option<CircuitState>,
    /// When a call or a pooled connection was last answered.
    pub answered_at: Option<Millis>,
    /// When each request that is waiting for the database was made.
    pub waits: &'a [Millis],
    /// Connections that are open, whether or not they are in use.
    pub connections: usize,
    pub idle: usize,
    /// Some statement has been sent, and its connection has not been closed.
    pub has_statements: bool,
    /// Every slot is leased, and no lease is seen to be waiting for the server.
    pub is_out_of_sight: bool,
    pub has_control: bool,
    /// Every login that is under way is waiting for the application, and none for the server.
    pub awaits_credentials: bool,
    pub need: Need,
    pub limits: Limits,
}

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connect_timeout: Millis,
    pub probe_timeout: Millis,
    /// How long a login is expected to take.
    pub login_time: Millis,
    /// A file in this process cannot go silent.
    pub is_local: bool,
    pub blocks_hosts: bool,
}

#[derive(Clone, Debug)]
pub enum Event {
    Tick,
    /// A connection was lost, a login failed, or someone else has reason to ask.
    Suspicion,
    Probed(Lane, ProbeResult),
    /// A login of the pool's own was given up on.
    LoginAbandoned,
    HostChanged,
    /// The application has replaced the options for logins.
    OptionsChanged,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    StartProbe(Lane, Via),
    StopProbe(Lane),
    CheckIdle,
    Report(Result<(), Cause>),
    Open(Outage),
    HalfOpen,
    Close,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outage {
    /// When the first request that was not answered was made.
    pub since: Millis,
    /// The database may have been asleep then.
    pub is_cold: bool,
    /// When the latest probe that failed began.
    pub probed_at: Millis,
    pub cause: Cause,
}

#[derive(Debug)]
struct Doubt {
    since: Millis,
    raised_at: Millis,
    is_cold: bool,
    /// Why the latest probe failed.
    failure: Option<Cause>,
    /// When that probe began.
    failed_since: Millis,
    reach: Reach,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Reach {
    Unknown,
    /// It has been reported, and the circuit is left alone while it may be waking, logging in, or
    /// answering where that cannot be seen.
    Slow,
    Down,
}

#[derive(Debug, Default)]
pub struct Health {
    doubt: Option<Doubt>,
    /// When the server last answered a probe, if only to turn it away.
    probed_at: Option<Millis>,
    /// When each lane's probe began.
    probes: [Option<(Millis, Via)>; 2],
    /// The latest probe passed, so the next need not wait.
    has_passed: bool,
    next_probe_at: Millis,
    /// A login has been refused, so no probe logs in before this unless someone asks for one.
    rests_until: Millis,
    /// When a probe's login was first refused, if none has been taken since.
    refused_at: Option<Millis>,
    abandoned_logins: u32,
    turned_at: Millis,
}

impl Health {
    pub fn is_in_doubt(&self) -> bool {
        self.doubt.is_some()
    }

    /// When the latest probe that failed began, if it is down. One that may only be waking counts too,
    /// since that is no reason to wait when another host is ready.
    pub fn down_at(&self) -> Option<Millis> {
        let doubt = self.doubt.as_ref()?;
        let is_down = doubt.reach == Reach::Down || (doubt.reach == Reach::Slow && doubt.is_cold);
        is_down.then_some(doubt.failed_since)
    }

    /// Whether it has answered nothing for two seconds or is refusing, even if it may be waking.
    pub fn is_unanswering(&self) -> bool {
        self.doubt
            .as_ref()
            .is_some_and(|doubt| doubt.reach != Reach::Unknown)
    }

    /// Whether logins are being spared, because one has been refused.
    pub fn is_resting(&self, now: Millis) -> bool {
        now < self.rests_until
    }

    /// Whether probes have failed or hung since the last answer.
    pub fn is_troubled(&self) -> bool {
        self.doubt
            .as_ref()
            .is_some_and(|doubt| doubt.failure.is_some())
            || self.probes[1].is_some()
    }

    pub fn handle(
        &mut self,
        event: Event,
        evidence: &Evidence<'_>,
        wakeup: &mut Wakeup,
    ) -> Vec<Action> {
        let (now, mut actions) = (wakeup.now, Vec::new());
        if self
            .doubt
            .as_ref()
            .is_some_and(|doubt| evidence.answered_at > Some(doubt.since))
        {
            self.note_life(evidence, now, &mut actions);
        }
        let mut has_failed = false;
        match event {
            Event::Tick => {}
            Event::Suspicion => {
                self.rests_until = 0;
                self.raise_doubt(now, evidence, now);
            }
            Event::Probed(lane, result) => {
                has_failed = self.note_probe(lane, result, evidence, now, &mut actions)
            }
            Event::LoginAbandoned => self.abandoned_logins += 1,
            Event::HostChanged => {
                self.stop_both(&mut actions);
                (self.next_probe_at, self.abandoned_logins, self.rests_until) = (now, 0, 0);
            }
            Event::OptionsChanged => self.start_over(now, &mut actions),
        }
        let circuit_will_move = actions
            .iter()
            .any(|action| matches!(action, Action::HalfOpen | Action::Close));
        if !circuit_will_move {
            self.look_for_trouble(evidence, wakeup);
        }
        has_failed |= self.stop_hung_probes(evidence, wakeup, &mut actions);
        self.start_probe(evidence, wakeup, &mut actions);
        self.judge(has_failed, evidence, wakeup, &mut actions);
        self.turned_at = now;
        actions
    }

    /// Drops what failed logins have shown, and probes at once. Probes that are under way may still
    /// pass, so that options which are replaced all the time cannot keep the circuit open.
    fn start_over(&mut self, now: Millis, actions: &mut Vec<Action>) {
        if self.is_unanswering() {
            self.stop(Lane::Quick, actions);
        }
        if let Some(doubt) = &mut self.doubt {
            (doubt.since, doubt.raised_at, self.next_probe_at) = (now, now, now);
            (doubt.failure, doubt.reach) = (None, Reach::Unknown);
        }
        self.rests_until = 0;
    }

    fn heard_at(&self, evidence: &Evidence<'_>) -> Option<Millis> {
        self.probed_at.max(evidence.answered_at)
    }

    /// One answer makes an open circuit half-open, and the next closes it. Nothing is remembered.
    fn note_life(&mut self, evidence: &Evidence<'_>, now: Millis, actions: &mut Vec<Action>) {
        self.doubt = None;
        self.next_probe_at = self.next_probe_at.max(now + CONFIRMING_GAP);
        match evidence.circuit {
            _ if actions
                .iter()
                .any(|action| matches!(action, Action::HalfOpen | Action::Close)) => {}
            Some(CircuitState::Open) => actions.push(Action::HalfOpen),
            Some(CircuitState::HalfOpen) => actions.push(Action::Close),
            _ => {}
        }
    }

    fn raise_doubt(&mut self, since: Millis, evidence: &Evidence<'_>, now: Millis) -> &mut Doubt {
        let heard_at = self.heard_at(evidence);
        let unanswered = evidence
            .waits
            .iter()
            .copied()
            .filter(|&at| Some(at) >= heard_at);
        let since = unanswered.fold(since, Millis::min);
        self.doubt.get_or_insert(Doubt {
            since,
            raised_at: now,
            // A file does not sleep.
            is_cold: !evidence.limits.is_local
                && heard_at.is_none_or(|at| since > at + ASLEEP_AFTER),
            failure: None,
            failed_since: now,
            reach: Reach::Unknown,
        })
    }

    fn look_for_trouble(&mut self, evidence: &Evidence<'_>, wakeup: &mut Wakeup) {
        let now = wakeup.now;
        // With no probe to settle it, a doubt would end as silence.
        let cannot_probe = !evidence.has_control && self.is_resting(now);
        let is_closed = evidence
            .circuit
            .is_none_or(|circuit| circuit == CircuitState::Closed);
        if self.doubt.is_some() || (cannot_probe && is_closed) {
            return;
        }
        if !is_closed {
            self.raise_doubt(now, evidence, now);
            self.next_probe_at = now + CONFIRMING_GAP;
        } else if let Some(&oldest) = evidence
            .waits
            .iter()
            .min()
            .filter(|_| !evidence.limits.is_local)
        {
            let quiet_since = oldest.max(self.heard_at(evidence).unwrap_or(0));
            if wakeup.has_reached(quiet_since + SUSPICIOUS_QUIET) {
                self.raise_doubt(now, evidence, now);
            }
        }
    }

    /// Returns whether the probe failed with nothing else answered since it began.
    fn note_probe(
        &mut self,
        lane: Lane,
        result: ProbeResult,
        evidence: &Evidence<'_>,
        now: Millis,
        actions: &mut Vec<Action>,
    ) -> bool {
        let Some((began, via)) = self.probes[lane as usize].take() else {
            return false;
        };
        self.has_passed = !matches!(result, ProbeResult::Failed(_));
        let cause = match result {
            ProbeResult::Inconclusive => return false,
            ProbeResult::Passed => {
                actions.push(Action::Report(Ok(())));
                self.stop_both(actions);
                if via == Via::Login {
                    (self.abandoned_logins, self.refused_at) = (0, None);
                }
                self.probed_at = Some(now);
                self.note_life(evidence, now, actions);
                return false;
            }
            ProbeResult::Failed(cause) => cause,
        };
        actions.push(Action::Report(Err(cause.clone())));
        if cause.is_refused_login() {
            // Probes that overlap may have used the same password, so they count as one.
            let gap = match began > *self.refused_at.get_or_insert(now) {
                true => REFUSED_LOGIN_GAP,
                false => FIRST_REFUSAL_GAP,
            };
            self.rests_until = now + gap;
        }
        // A server that is full or refuses the login is there, and keeps serving whom it has let in.
        // So does one that is shutting down and has not ended the statements that it is running.
        // If it was the application that failed, the server has refused the last password or was not asked.
        let is_finishing = cause.kind() == CauseKind::NotAccepting && evidence.has_statements;
        let is_only_turned_away = is_finishing
            || cause.is_from_hook
            || (cause.kind().is_turned_away() && evidence.connections > 0);
        if is_only_turned_away {
            self.probed_at = Some(now);
            self.note_life(evidence, now, actions);
        }
        if is_only_turned_away || evidence.answered_at > Some(began) {
            self.next_probe_at = now + fastrand::u64(UNHURRIED_PROBE_GAP);
            return false;
        }
        let doubt = self.raise_doubt(began, evidence, now);
        (doubt.failure, doubt.failed_since) = (Some(cause), began);
        let is_early = now < doubt.since + SILENCE;
        self.next_probe_at = now
            + fastrand::u64(if is_early {
                EARLY_PROBE_GAP
            } else {
                LATE_PROBE_GAP
            });
        true
    }

    fn stop_both(&mut self, actions: &mut Vec<Action>) {
        self.stop(Lane::Patient, actions);
        self.stop(Lane::Quick, actions);
    }

    fn stop(&mut self, lane: Lane, actions: &mut Vec<Action>) {
        if let Some((_, via)) = self.probes[lane as usize].take() {
            self.abandoned_logins += u32::from(via == Via::Login);
            actions.push(Action::StopProbe(lane));
        }
    }

    /// Returns whether one was stopped in an outage, which counts as its failure.
    fn stop_hung_probes(
        &mut self,
        evidence: &Evidence<'_>,
        wakeup: &mut Wakeup,
        actions: &mut Vec<Action>,
    ) -> bool {
        let Limits {
            connect_timeout,
            probe_timeout,
            login_time,
            blocks_hosts,
            ..
        } = evidence.limits;
        let excess = self.abandoned_logins.saturating_sub(FREE_HANDSHAKES);
        let least_login = if blocks_hosts {
            PROBE_REPLACED << excess.div_ceil(4).min(20)
        } else {
            0
        };
        let mut has_failed = false;
        for lane in [Lane::Patient, Lane::Quick] {
            let Some((began, via)) = self.probes[lane as usize] else {
                continue;
            };
            let limit = match (lane, via) {
                (_, Via::Control) => CONTROL_IS_MUTE.max(2 * login_time),
                (Lane::Quick, _) => PROBE_REPLACED.max(2 * login_time).max(least_login),
                _ => connect_timeout.max(least_login),
            };
            if !wakeup.has_reached(began + limit.max(probe_timeout)) {
                continue;
            }
            self.stop(lane, actions);
            if let Some(doubt) = self
                .doubt
                .as_mut()
                .filter(|doubt| doubt.reach != Reach::Unknown)
            {
                actions.push(Action::Report(Err(doubt.failure.insert(silence()).clone())));
                doubt.failed_since = doubt.failed_since.max(began);
                has_failed = true;
            }
        }
        has_failed
    }

    fn start_probe(
        &mut self,
        evidence: &Evidence<'_>,
        wakeup: &mut Wakeup,
        actions: &mut Vec<Action>,
    ) {
        let after_last = |gap| {
            self.probed_at
                .map_or(0, |at| at + gap)
                .max(self.next_probe_at)
        };
        let due = match evidence.need {
            // Without a say over the circuit, only someone who is waiting is worth a probe.
            _ if self.is_in_doubt()
                && (evidence.circuit.is_some() || !evidence.waits.is_empty()) =>
            {
                self.next_probe_at
            }
            Need::Question(at) if self.has_passed => at,
            Need::Question(at) => at.max(self.next_probe_at),
            Need::Login => after_last(*UNHURRIED_PROBE_GAP.start()),
            Need::Nothing => {
                self.doubt = None;
                return;
            }
        };
        let (lane, due) = match self.probes {
            [None, _] => (Lane::Patient, due),
            // A question on the control connection should take less time than a login.
            [Some((began, Via::Control)), None] => {
                let patience = evidence
                    .limits
                    .login_time
                    .clamp(PROBE_IS_LATE, PROBE_REPLACED);
                (Lane::Quick, due.max(began + patience))
            }
            [Some((began, Via::Login)), None] => (
                Lane::Quick,
                due.max(began + PROBE_REPLACED.max(2 * evidence.limits.login_time)),
            ),
            _ => return,
        };
        let uses_control = evidence.has_control && evidence.need != Need::Login;
        if wakeup.has_reached(if uses_control {
            due
        } else {
            due.max(self.rests_until)
        }) {
            let via = if uses_control {
                Via::Control
            } else {
                Via::Login
            };
            self.probes[lane as usize] = Some((wakeup.now, via));
            actions.push(Action::StartProbe(lane, via));
            wakeup.has_reached(wakeup.now + PROBE_IS_LATE);
        }
    }

    fn judge(
        &mut self,
        has_failed: bool,
        evidence: &Evidence<'_>,
        wakeup: &mut Wakeup,
        actions: &mut Vec<Action>,
    ) {
        let Some(doubt) = &mut self.doubt else {
            return;
        };
        let limits = evidence.limits;
        if evidence.idle > 0
            && (doubt.failure.is_some() || wakeup.has_reached(doubt.raised_at + PROBE_IS_LATE))
        {
            actions.push(Action::CheckIdle);
        }
        // After a stall of this process, the answers may be waiting to be read.
        if wakeup.now > self.turned_at + LEAST_PROBE_TIME {
            doubt.raised_at = wakeup.now;
        }
        // A server that has not been asked is not silent.
        if evidence.awaits_credentials && doubt.failure.is_none() {
            doubt.since = wakeup.now;
        }
        let mut has_lasted = |limit: Millis| {
            !limits.is_local
                && wakeup.has_reached((doubt.since + limit).max(doubt.raised_at + LEAST_PROBE_TIME))
        };
        let usual = SILENCE.max(SUSPICIOUS_QUIET + limits.probe_timeout);
        let limit = match doubt.failure.as_ref().map(Cause::kind) {
            Some(kind) if kind != CauseKind::TimedOut => usual,
            _ if doubt.is_cold => usual.max(limits.connect_timeout),
            _ => usual.max(SUSPICIOUS_QUIET + 2 * limits.login_time),
        };
        let is_asking_control = self
            .probes
            .iter()
            .flatten()
            .any(|&(_, via)| via == Via::Control);
        let is_refused =
            (doubt.failure.as_ref()).is_some_and(|it| it.kind() != CauseKind::TimedOut);
        let is_refusing = is_refused && evidence.connections == 0 && !is_asking_control;
        // No caller needs the login, and a server that had ended would have reset those connections.
        let may_be_serving = is_refused && evidence.is_out_of_sight;
        let is_silent = !may_be_serving && has_lasted(limit);
        let reach = if doubt.reach == Reach::Down || is_refusing || is_silent {
            Reach::Down
        } else if doubt.reach == Reach::Slow || has_lasted(usual) {
            Reach::Slow
        } else {
            Reach::Unknown
        };
        let is_news = std::mem::replace(&mut doubt.reach, reach) != reach;
        if is_news && doubt.failure.is_none() {
            actions.push(Action::Report(Err(doubt.failure.insert(silence()).clone())));
        }
        if let (Reach::Down, true, Some(cause)) =
            (reach, is_news || has_failed, doubt.failure.clone())
        {
            actions.push(Action::Open(Outage {
                since: doubt.since,
                is_cold: doubt.is_cold,
                probed_at: doubt.failed_since,
                cause,
            }));
        }
    }
}

fn silence() -> Cause {
    Cause::new(CauseKind::TimedOut, "the database is silent")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_that_may_be_waking_keeps_its_circuit_closed_and_may_still_be_left() {
        let began = 2 * ASLEEP_AFTER;
        let evidence = Evidence {
            circuit: Some(CircuitState::Closed),
            answered_at: Some(1),
            waits: &[began],
            connections: 1,
            idle: 0,
            has_statements: false,
            is_out_of_sight: false,
            has_control: false,
            awaits_credentials: false,
            need: Need::Nothing,
            limits: Limits {
                connect_timeout: 30_000,
                probe_timeout: 0,
                login_time: 5,
                is_local: false,
                blocks_hosts: false,
            },
        };
        let mut health = Health::default();
        for now in (began..began + 3_000).step_by(100) {
            let actions = health.handle(Event::Tick, &evidence, &mut Wakeup::new(now));
            assert!(!actions.iter().any(|it| matches!(it, Action::Open(_))));
            assert_eq!(health.down_at().is_some(), now >= began + SILENCE, "{now}");
        }
    }
}
