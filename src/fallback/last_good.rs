use std::{
    collections::HashMap,
    fmt,
    hash::Hash,
    num::NonZeroUsize,
    sync::{Arc, Mutex},
    time::Duration,
};

use lru::LruCache;
use tokio::{sync::OwnedMutexGuard, time::Instant};

use crate::breaker::lock;

/// The last good value of each key, for when the dependency cannot answer. Clones share entries.
///
/// It never answers in place of a working primary. The key must hold everything that the value
/// depends on, such as the tenant.
pub struct LastGood<K, V>(Arc<Mutex<Entries<K, V>>>);

struct Entries<K, V> {
    values: LruCache<K, Stored<V>>,
    capacity: usize,
    max_age: Duration,
    /// Keys being read right now. Apart from `values`, so that misses push out nothing.
    loads: HashMap<K, Load>,
    /// Orders arrivals, loads and invalidations exactly, which a clock would not.
    sequence: u64,
}

struct Stored<V> {
    value: Arc<V>,
    as_of: Instant,
    /// When its load began, if that was on the primary.
    fresh_from: Option<u64>,
}

#[derive(Default)]
struct Load {
    turn: Arc<tokio::sync::Mutex<()>>,
    readers: usize,
    invalidated: u64,
}

impl<K: Hash + Eq + Clone, V> LastGood<K, V> {
    /// Keeps the `capacity` most recently used keys, and answers with none older than `max_age`.
    pub fn new(capacity: usize, max_age: Duration) -> Self {
        let mut values = LruCache::unbounded();
        // Made this way round, it allocates as it fills.
        values.resize(NonZeroUsize::new(capacity).unwrap_or(NonZeroUsize::MIN));
        Self(Arc::new(Mutex::new(Entries { values, capacity, max_age, loads: HashMap::new(), sequence: 0 })))
    }

    /// Forgets `key`, and discards what a read already under way brings back for it. Call it
    /// after a write that makes the old value wrong to serve.
    pub fn invalidate(&self, key: &K) {
        let mut entries = lock(&self.0);
        let now = entries.tick();
        entries.values.pop(key);
        if let Some(load) = entries.loads.get_mut(key) {
            load.invalidated = now;
        }
    }

    /// [Invalidates](Self::invalidate) every key.
    pub fn clear(&self) {
        let mut entries = lock(&self.0);
        let now = entries.tick();
        entries.values.clear();
        entries.loads.values_mut().for_each(|load| load.invalidated = now);
    }

    /// The number of values held, expired ones included.
    pub fn len(&self) -> usize {
        lock(&self.0).values.len()
    }

    /// Whether no value is held.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    pub(super) fn reader(&self, key: K) -> Reader<'_, K, V> {
        let mut entries = lock(&self.0);
        let arrived = entries.tick();
        let load = entries.loads.entry(key.clone()).or_default();
        load.readers += 1;
        Reader { cache: self, turn: load.turn.clone(), key, arrived }
    }
}

impl<K, V> Entries<K, V> {
    fn tick(&mut self) -> u64 {
        self.sequence += 1;
        self.sequence
    }
}

impl<K, V> Clone for LastGood<K, V> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<K, V> fmt::Debug for LastGood<K, V> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LastGood").finish_non_exhaustive()
    }
}

/// One read's use of one key.
pub(super) struct Reader<'a, K: Hash + Eq, V> {
    cache: &'a LastGood<K, V>,
    key: K,
    turn: Arc<tokio::sync::Mutex<()>>,
    arrived: u64,
}

/// The right to load a key.
pub(super) struct Turn {
    _held: OwnedMutexGuard<()>,
    began: u64,
    began_at: Instant,
}

impl<K: Hash + Eq + Clone, V> Reader<'_, K, V> {
    /// Waits for the turn to load, or for the value of someone else's load. Only a load that
    /// began after this read arrived is shared, so a caller always reads its own writes.
    pub async fn take_turn(&self) -> Result<Turn, Arc<V>> {
        let held = self.turn.clone().lock_owned().await;
        let mut entries = lock(&self.cache.0);
        match entries.values.peek(&self.key) {
            Some(stored) if stored.fresh_from > Some(self.arrived) => Err(stored.value.clone()),
            _ => Ok(Turn { _held: held, began: entries.tick(), began_at: Instant::now() }),
        }
    }

    pub fn store(&self, turn: &Turn, value: V) {
        let stored = Stored { value: Arc::new(value), as_of: turn.began_at, fresh_from: Some(turn.began) };
        let mut entries = lock(&self.cache.0);
        if entries.capacity > 0 && entries.loads[&self.key].invalidated < turn.began {
            let replaced = entries.values.push(self.key.clone(), stored);
            drop(entries);
            drop(replaced);
        }
    }

    /// Takes in a replica's answer if it is newer than the value held, which it then outdates.
    pub fn supersede(&self, value: Option<V>, age: Duration) {
        let mut entries = lock(&self.cache.0);
        let Some(stored) = entries.values.peek_mut(&self.key) else { return };
        match (value, Instant::now().checked_sub(age)) {
            (Some(value), Some(as_of)) if as_of > stored.as_of => {
                *stored = Stored { value: Arc::new(value), as_of, fresh_from: None };
            }
            (Some(_), _) => {}
            (None, _) => drop(entries.values.pop(&self.key)),
        }
    }

    pub fn forget(&self) {
        lock(&self.cache.0).values.pop(&self.key);
    }

    pub fn last_good(&self) -> Option<(Arc<V>, Duration)> {
        let mut entries = lock(&self.cache.0);
        let max_age = entries.max_age;
        let stored = entries.values.get(&self.key)?;
        let age = stored.as_of.elapsed();
        (age <= max_age).then(|| (stored.value.clone(), age))
    }
}

impl<K: Hash + Eq, V> Drop for Reader<'_, K, V> {
    fn drop(&mut self) {
        let loads = &mut lock(&self.cache.0).loads;
        if let Some(load) = loads.get_mut(&self.key) {
            load.readers -= 1;
            if load.readers == 0 {
                loads.remove(&self.key);
            }
        }
    }
}
