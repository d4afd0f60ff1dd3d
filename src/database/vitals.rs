//! What every part of one pool shares, whatever its driver. A successful call touches only atomics.

use std::{
    error::Error as StdError,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use tokio::{sync::Notify, time::Instant};

use super::rules::timing::READ_ONLY_WATCH;
use crate::{
    breaker::{CircuitBreaker, Degradation},
    circuit::{Millis, Outcome, millis},
};

pub type Classifier = Box<dyn Fn(&(dyn StdError + 'static)) -> Option<Outcome> + Send + Sync>;

/// What the application has said about a database, for all of its pools.
#[derive(Default)]
pub struct Overrides {
    pub classifier: ArcSwapOption<Classifier>,
    pub is_replica: AtomicBool,
}

/// A time that only moves forward, and is written only when it does.
#[derive(Default)]
pub struct Latest(AtomicU64);

impl Latest {
    #[inline]
    pub fn note(&self, now: Millis) {
        if self.0.load(Relaxed) < now {
            self.0.fetch_max(now, Relaxed);
        }
    }

    pub fn get(&self) -> Option<Millis> {
        Some(self.0.load(Relaxed)).filter(|&at| at != 0)
    }
}

pub struct Vitals {
    pub breaker: CircuitBreaker,
    pub overrides: Arc<Overrides>,
    origin: Instant,
    pub answered: Latest,
    pub written: Latest,
    /// When probes were last failing or hanging.
    pub troubled: Latest,
    /// Counts lost connections. One that was last vetted at a lower count is checked before use.
    losses: AtomicU64,
    /// Counts changes of host. A connection from an earlier one is closed.
    epoch: AtomicU64,
    is_suspected: AtomicBool,
    /// Nothing has been answered for so long that a fallback is the better answer.
    pub is_unanswering: AtomicBool,
    /// Named statements are shown to cross the sessions of a pooler.
    pub names_cross: AtomicBool,
    /// There is reason to test that again.
    pub doubts_names: AtomicBool,
    /// Wakes the monitor.
    pub bell: Notify,
}

impl Vitals {
    pub fn new(breaker: CircuitBreaker, overrides: Arc<Overrides>) -> Arc<Self> {
        Arc::new(Self {
            breaker,
            overrides,
            origin: Instant::now(),
            answered: Latest::default(),
            written: Latest::default(),
            troubled: Latest::default(),
            losses: 0.into(),
            epoch: 0.into(),
            is_suspected: false.into(),
            is_unanswering: false.into(),
            names_cross: false.into(),
            doubts_names: false.into(),
            bell: Notify::new(),
        })
    }

    /// The one clock of the database core. It is Tokio's, so that a simulation can drive it, and it
    /// starts at one, so that zero can mean "never".
    #[inline]
    pub fn now(&self) -> Millis {
        self.time_of(Instant::now())
    }

    #[inline]
    pub fn time_of(&self, instant: Instant) -> Millis {
        millis(instant.saturating_duration_since(self.origin)).saturating_add(1)
    }

    pub fn instant_of(&self, time: Millis) -> Instant {
        self.origin + Duration::from_millis(time.saturating_sub(1))
    }

    /// Whether this pool's monitor moves the circuit. Otherwise failed calls do, as configured.
    pub fn judges(&self) -> bool {
        self.breaker
            .is_monitored_by(std::ptr::from_ref(self).addr())
    }

    pub fn is_replica(&self) -> bool {
        self.overrides.is_replica.load(Relaxed)
    }

    pub fn classify(&self, error: &(dyn StdError + 'static)) -> Option<Outcome> {
        self.overrides.classifier.load().as_ref()?(error)
    }

    pub fn suspect(&self) {
        self.is_suspected.store(true, Relaxed);
        self.bell.notify_one();
    }

    pub fn take_suspicion(&self) -> bool {
        self.is_suspected.swap(false, Relaxed)
    }

    #[inline]
    pub fn losses(&self) -> u64 {
        self.losses.load(Relaxed)
    }

    /// Has the other connections checked. False if they were in doubt already when this one was
    /// vetted, which makes its loss part of the same event.
    pub fn note_loss(&self, vetted: u64) -> bool {
        let is_first = self.losses.fetch_add(1, Relaxed) == vetted;
        self.suspect();
        is_first
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        self.epoch.load(Relaxed)
    }

    pub fn end_epoch(&self) {
        self.epoch.fetch_add(1, Relaxed);
        self.bell.notify_one();
    }

    #[inline]
    pub fn note_write(&self, now: Millis) {
        self.written.note(now);
        self.breaker.end_degradation(Degradation::WritesFailing);
    }

    pub fn note_failing_writes(&self) {
        if !self.is_replica() {
            self.breaker
                .degrade(Degradation::WritesFailing, self.breaker.settings().window);
        }
    }

    /// The server has confirmed that it takes no writes.
    pub fn note_read_only(&self) {
        if !self.is_replica() {
            self.breaker.degrade(Degradation::ReadOnly, READ_ONLY_WATCH);
            self.bell.notify_one();
        }
    }
}

/// Runs `work` off the caller's path. With no runtime it is dropped, and with it its connection.
pub fn spawn(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}
