use std::{
    cell::Cell,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
    },
};

use arc_swap::ArcSwap;
use crossbeam_utils::CachePadded;

use crate::{circuit::Tally, error::Outage};

/// Twice the cores, so that threads which run at the same time rarely share one.
static SHARDS: LazyLock<usize> = LazyLock::new(|| {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    (2 * cores).next_power_of_two().min(64)
});

#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub fn bump(&self) {
        self.0.fetch_add(1, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// What every call touches, kept apart per thread.
#[derive(Debug)]
pub(crate) struct Shard {
    pub successes: Counter,
    pub ignored: Counter,
    pub rejections: Counter,
    pub outage: ArcSwap<Outage>,
}

/// Totals since the breaker was made.
#[derive(Debug, Default)]
pub(crate) struct Counters {
    shards: Box<[CachePadded<Shard>]>,
    pub failures: Counter,
    pub slow: Counter,
    pub saturated: Counter,
    pub shadow_rejections: Counter,
    pub retries: Counter,
    pub fallbacks: Counter,
    pub opened: Counter,
    pub probes: Counter,
    pub failed_probes: Counter,
}

impl Counters {
    pub fn new(outage: Outage) -> Self {
        let outage = Arc::new(outage);
        let shard = |_| {
            CachePadded::new(Shard {
                successes: Counter::default(),
                ignored: Counter::default(),
                rejections: Counter::default(),
                outage: ArcSwap::new(outage.clone()),
            })
        };
        Self { shards: (0..*SHARDS).map(shard).collect(), ..Self::default() }
    }

    #[inline]
    pub fn local(&self) -> &Shard {
        static THREADS: AtomicUsize = AtomicUsize::new(1);
        thread_local!(static INDEX: Cell<usize> = const { Cell::new(0) });
        if INDEX.get() == 0 {
            INDEX.set(THREADS.fetch_add(1, Relaxed));
        }
        &self.shards[INDEX.get() & (self.shards.len() - 1)]
    }

    pub fn sum(&self, counter: fn(&Shard) -> &Counter) -> u64 {
        self.shards.iter().map(|shard| counter(shard).get()).sum()
    }

    pub fn successes(&self) -> u64 {
        self.sum(|shard| &shard.successes)
    }

    pub fn totals(&self) -> Tally {
        let failures = self.failures.get();
        Tally { calls: self.successes() + failures, failures, slow: self.slow.get() }
    }

    pub fn set_outage(&self, outage: &Outage) {
        for shard in &self.shards {
            shard.outage.store(Arc::new(outage.clone()));
        }
    }
}
