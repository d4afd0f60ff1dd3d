//! What the probes have shown of whether a connection can be replaced. While it cannot, closing
//! the pool's connections on suspicion would turn a small fault into an outage.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::circuit::Millis;

const LIFELINE_LASTS: Millis = 60_000;

#[derive(Debug, Default)]
pub struct Dials {
    is_in_doubt: AtomicBool,
    lifeline_until: AtomicU64,
}

impl Dials {
    pub fn note_started(&self) {
        self.is_in_doubt.store(true, Relaxed);
    }

    pub fn note_connected(&self) {
        self.is_in_doubt.store(false, Relaxed);
        self.lifeline_until.store(0, Relaxed);
    }

    pub fn note_failed(&self, pool_is_serving: bool, now: Millis) {
        self.lifeline_until.store(if pool_is_serving { now + LIFELINE_LASTS } else { 0 }, Relaxed);
    }

    /// The latest probe failed to connect, or has not yet.
    pub fn is_in_doubt(&self) -> bool {
        self.is_in_doubt.load(Relaxed)
    }

    /// A recent probe failed while the pool's connections worked.
    pub fn is_pool_a_lifeline(&self, now: Millis) -> bool {
        now < self.lifeline_until.load(Relaxed)
    }
}
