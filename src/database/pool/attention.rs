//! Keeps one monitor running for a pool that is in use.
//!
//! A task runs only while its runtime is driven, which a single-threaded one is not between calls of
//! `block_on`. So a caller on another runtime leaves a deputy there, which replaces a monitor that
//! has stalled.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::{
    runtime::{self, Handle},
    time::sleep,
};

use super::{
    Pool,
    state::{State, Step},
};
use crate::{
    breaker::lock,
    circuit::Millis,
    database::{
        backend::Connection,
        rules::timing::{MONITOR_STALLED, Wakeup},
    },
};

/// Tells a monitor from those that it has replaced.
pub type Term = u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Presence {
    #[default]
    Absent,
    Asleep,
    /// It last ran, or was woken, at this time.
    Awake(Millis),
}

#[derive(Debug, Default)]
pub struct Attention {
    presence: Presence,
    term: Term,
    runtime: Option<runtime::Id>,
    /// When a deputy last started or looked.
    deputy_at: Option<Millis>,
}

impl Attention {
    fn is_stalled(&self, now: Millis) -> bool {
        matches!(self.presence, Presence::Awake(at) if now >= at + MONITOR_STALLED)
    }
}

fn this_runtime() -> Option<runtime::Id> {
    Handle::try_current().ok().map(|runtime| runtime.id())
}

impl<C: Connection> State<C> {
    /// Makes sure that there is a monitor, and that it is awake.
    pub fn rouse(&mut self, pool: &Pool<C>, now: Millis, steps: &mut Vec<Step<C>>) {
        let attention = &mut self.attention;
        match attention.presence {
            Presence::Absent => {
                (attention.term, attention.runtime) = (attention.term + 1, this_runtime());
                steps.push(Step::StartMonitor(attention.term));
            }
            Presence::Asleep => pool.vitals.bell.notify_one(),
            Presence::Awake(_) => return,
        }
        attention.presence = Presence::Awake(now);
    }

    /// The same, for a caller who has to wait, and so depends on the monitor.
    pub fn rely_on_monitor(&mut self, pool: &Pool<C>, now: Millis, steps: &mut Vec<Step<C>>) {
        self.rouse(pool, now, steps);
        self.leave_deputy(now, steps);
    }

    /// Has a deputy look after a monitor that is on another runtime.
    pub fn leave_deputy(&mut self, now: Millis, steps: &mut Vec<Step<C>>) {
        let attention = &mut self.attention;
        let has_deputy = (attention.deputy_at).is_some_and(|at| now < at + 2 * MONITOR_STALLED);
        if !has_deputy && attention.runtime != this_runtime() {
            attention.deputy_at = Some(now);
            steps.push(Step::StartDeputy);
        }
    }
}

pub async fn deputize<C: Connection>(pool: Weak<Pool<C>>) {
    while pool.upgrade().is_some_and(|pool| pool.stand_by()) {
        sleep(Duration::from_millis(MONITOR_STALLED)).await;
    }
}

impl<C: Connection> Pool<C> {
    /// Makes sure that the monitor looks soon.
    pub fn rouse(self: &Arc<Self>) {
        let now = self.vitals.now();
        self.update(now, |state, steps| state.rely_on_monitor(self, now, steps));
    }

    /// Whether what the monitor last said may be out of date, because it has not been run.
    pub fn is_monitor_stalled(&self) -> bool {
        lock(&self.state).attention.is_stalled(self.vitals.now())
    }

    /// Replaces a monitor that has stalled or ended. Returns whether the deputy is still needed.
    fn stand_by(self: &Arc<Self>) -> bool {
        let now = self.vitals.now();
        self.update(now, |state, steps| {
            let is_elsewhere = state.attention.runtime != this_runtime();
            if is_elsewhere && state.attention.is_stalled(now) {
                state.attention.presence = Presence::Absent;
                // Otherwise the next ring would go to the monitor that is not listening.
                self.vitals.bell.notify_waiters();
            }
            if state.attention.presence == Presence::Absent {
                state.rouse(self, now, steps);
            }
            let attention = &mut state.attention;
            let is_needed =
                attention.runtime != this_runtime() && attention.presence != Presence::Asleep;
            attention.deputy_at = is_needed.then_some(now);
            is_needed
        })
    }

    /// Notes that a monitor is running, and returns whether it is still the pool's.
    pub fn note_turn(&self, term: Term) -> bool {
        let attention = &mut lock(&self.state).attention;
        if attention.term == term {
            attention.presence = Presence::Awake(self.vitals.now());
        }
        attention.term == term
    }

    /// Notes that a monitor's task has ended, as it does with its runtime.
    pub fn note_monitor_gone(&self, term: Term) {
        let attention = &mut lock(&self.state).attention;
        if attention.term == term {
            attention.presence = Presence::Absent;
        }
    }

    /// Lets the monitor sleep if the pool has not been used since `since`, and says whether it may.
    pub fn may_sleep(&self, since: Millis) -> bool {
        let mut state = lock(&self.state);
        let is_quiet = state.leases.is_empty()
            && state.queue.is_empty()
            && state.supply.openings().is_empty()
            && state.login_due.is_none()
            && state.used_at < Some(since);
        if is_quiet {
            state.attention.presence = Presence::Asleep;
        }
        is_quiet
    }

    /// Has the monitor wake for a login that is being held back.
    pub fn wake_for_login(&self, wakeup: &mut Wakeup) {
        if let Some(due) = lock(&self.state).login_due {
            wakeup.has_reached(due);
        }
    }
}
