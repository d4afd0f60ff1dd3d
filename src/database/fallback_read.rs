//! Reads that fall back to a replica or a standby.

use std::{hash::Hash, panic::Location, pin::pin, sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{sleep, timeout};

use super::{
    backend::{Backend, DatabasePool},
    call::Intent,
    call_error::CallError,
    guarded::Guarded,
    label::Site,
    lease::Lease,
    replica::Replica,
    rules::timing::VERDICT_WAIT,
};
use crate::{
    error::Error,
    fallback::{Answer, Fallback, Unanswered},
};

/// The pools behind a database read with fallbacks.
#[derive(Debug)]
pub struct DatabaseRead<'a, P: Backend> {
    primary: &'a Guarded<P>,
    replicas: Vec<&'a Replica<P>>,
}

impl<P: DatabasePool> Guarded<P> {
    /// Starts a read that can be answered from elsewhere when the database is unavailable. Name the
    /// fallbacks on the result, and then call its `read`.
    ///
    /// ```
    /// # #[cfg(not(feature = "sqlite"))] fn main() {}
    /// # #[cfg(feature = "sqlite")] #[tokio::main] async fn main() -> anyhow::Result<()> {
    /// # let db = db_circuit_breaker::GuardedPool::<sqlx::Sqlite>::connect("sqlite::memory:").await?;
    /// # sqlx::query("CREATE TABLE product AS SELECT 5 AS stock").execute(&db).await?;
    /// use db_circuit_breaker::{Mode, Source};
    ///
    /// let query = || sqlx::query_scalar::<_, i64>("SELECT stock FROM product");
    /// let stock = async || db.fallback().or(0).read(async |c| query().fetch_one(c).await).await;
    /// assert_eq!(stock().await?.value, 5);
    ///
    /// db.breaker().set_mode(Mode::HoldOpen, None); // stands in for an outage
    /// let answer = stock().await?;
    /// assert_eq!((answer.value, answer.source), (0, Source::Default));
    /// # Ok(()) }
    /// ```
    pub fn fallback<V>(&self) -> Fallback<'_, DatabaseRead<'_, P>, V> {
        Fallback::new(DatabaseRead {
            primary: self,
            replicas: Vec::new(),
        })
    }
}

impl<'a, P: DatabasePool, V: Clone, Key: Hash + Eq + Clone>
    Fallback<'a, DatabaseRead<'a, P>, V, Key>
{
    /// Falls back to `replica` first. Call it again to name more, in order of preference: one that
    /// is down, silent or beyond its lag limit is passed over.
    pub fn replica(mut self, replica: &'a Replica<P>) -> Self {
        self.primary.replicas.push(replica);
        self
    }

    /// Runs `work` as [`Guarded::read`] does, and falls back if the database cannot answer.
    ///
    /// # Errors
    /// The closure's own error, or the primary's if no fallback has an answer.
    #[track_caller]
    pub fn read<E: CallError<K>, K>(
        self,
        work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<V, E> + Clone,
    ) -> impl Future<Output = Result<Answer<V>, Error<E>>> {
        let (DatabaseRead { primary, replicas }, site) = (self.primary, Location::caller());
        let again = work.clone();
        let from_primary = move |options| async move {
            let read = primary
                .call(site, options)
                .run(Intent::Read, move || work.clone());
            read.await.map_err(|error| match error {
                Error::Breaker(_) => Unanswered::Unavailable(error),
                Error::Call(_) => Unanswered::Definite(error),
            })
        };
        let pool = primary.connections();
        let has_standby = replicas.is_empty() && pool.connector.has_several_hosts();
        // A standby stands in for the primary, and so gets no more time than that does.
        let limit = has_standby.then(|| self.plan.patience()).flatten();
        let from_replica = async move {
            // Whoever names a replica has set a lag limit, which a standby must not get around.
            if !(has_standby && pool.vitals.is_unanswering.load(Relaxed)) {
                return Box::pin(read_any(replicas, site, again)).await;
            }
            let read = Box::pin(read_unless_unanswering(primary.standby(), site, again));
            let result = timeout(limit.unwrap_or(Duration::MAX), read).await.ok()??;
            Some((result, None))
        };
        let outage = until_unanswering(primary);
        self.plan.resolve(
            primary.breaker(),
            primary.options,
            from_primary,
            outage,
            from_replica,
        )
    }
}

/// Tries the replicas in turn, and returns the first answer with its age. If a replica stops
/// reporting its position, its read continues while the next is tried, since it may still be the
/// only one to answer.
async fn read_any<P: DatabasePool, V, E: CallError<K>, K>(
    mut replicas: Vec<&Replica<P>>,
    site: Site,
    work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<V, E> + Clone,
) -> Option<(Result<V, E>, Option<Duration>)> {
    replicas.sort_by_cached_key(|replica| replica.is_in_doubt());
    let mut reads = FuturesUnordered::new();
    for (index, replica) in replicas.into_iter().enumerate() {
        let work = work.clone();
        reads.push(async move {
            let read = async move {
                let as_of = replica.current_as_of()?;
                let result = read_unless_unanswering(replica.pool(), site, work).await?;
                Some((result, Some(as_of.elapsed())))
            };
            (index, read.await)
        });
        let mut doubt = pin!(replica.until_in_doubt());
        loop {
            tokio::select! {
                biased;
                ended = reads.next() => match ended {
                    Some((_, Some(answer))) => return Some(answer),
                    Some((earlier, None)) if earlier < index => {}
                    _ => break,
                },
                () = &mut doubt => break,
            }
        }
    }
    loop {
        if let (_, Some(answer)) = reads.next().await? {
            return Some(answer);
        }
    }
}

async fn read_unless_unanswering<P: DatabasePool, V, E: CallError<K>, K>(
    db: &Guarded<P>,
    site: Site,
    work: impl AsyncFnOnce(&mut Lease<P::Connection>) -> Result<V, E> + Clone,
) -> Option<Result<V, E>> {
    tokio::select! {
        biased;
        result = db.call(site, db.options).run(Intent::Read, move || work.clone()) => match result {
            Ok(value) => Some(Ok(value)),
            Err(Error::Call(error)) => Some(Err(error)),
            Err(Error::Breaker(_)) => None,
        },
        () = until_unanswering(db) => None,
    }
}

/// Ends once a read that has a fallback should wait for the database no longer.
async fn until_unanswering<P: DatabasePool>(db: &Guarded<P>) {
    let vitals = &db.connections().vitals;
    let is_down = || vitals.is_unanswering.load(Relaxed) || vitals.breaker.is_rejecting();
    // Otherwise a runtime that runs only during calls would never learn of a recovery.
    if is_down() && db.connections().is_monitor_stalled() {
        sleep(VERDICT_WAIT).await;
    }
    loop {
        let changed = vitals.breaker.changed();
        if is_down() {
            return;
        }
        changed.await;
    }
}
