//! Reads that share connections.
//!
//! A shared connection, or lane, only ever makes a read faster. Whatever is out of the ordinary, such
//! as an open circuit, a pooler, a slow statement or a rerun, goes to the one call loop, on a
//! connection of its own.

mod client;
mod keeper;
mod lane;
mod lanes;
mod ride;
mod slow;

use std::{panic::Location, sync::Arc};

use deadpool_postgres::Pool;
use tracing::Instrument;

pub use self::client::PipelinedClient;
use self::{client::Route, lanes::Lanes, ride::Ending};
use super::PgClient;
use crate::{
    database::{
        acquire::Origin, call::Intent, call_error::CallError, guarded::Guarded, label::Site,
    },
    error::Error,
    retry::{Attempts, CallOptions, Setback},
};

/// A read that has been held up this often takes a connection of its own.
const MOST_RIDES: usize = 2;

/// A guarded deadpool-postgres pool whose reads share connections. See [`Guarded::pipelined`].
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Pipelined<'a>(&'a Guarded<Pool>);

impl Guarded<Pool> {
    /// A handle whose reads share a few connections, so that none waits for another's round trip.
    ///
    /// Choosing it declares that the reads change no session state, such as settings or advisory
    /// locks. The server refuses writes.
    pub fn pipelined(&self) -> Pipelined<'_> {
        Pipelined(self)
    }
}

impl Pipelined<'_> {
    /// As [`Guarded::read`]. `work` is also run again if another caller's statement holds it up.
    /// Its statements need not see the same snapshot.
    #[track_caller]
    pub fn read<T, E: CallError<K>, K>(
        self,
        work: impl AsyncFnOnce(PipelinedClient<'_>) -> Result<T, E> + Clone,
    ) -> impl Future<Output = Result<T, Error<E>>> {
        let (db, site) = (self.0, Location::caller());
        let origin = db.origin_at(site, "pipelined read");
        read(db, site, origin, work).instrument(origin.label.span(db.breaker()))
    }
}

async fn read<T, E: CallError<K>, K>(
    db: &Guarded<Pool>,
    site: Site,
    origin: Origin,
    work: impl AsyncFnOnce(PipelinedClient<'_>) -> Result<T, E> + Clone,
) -> Result<T, Error<E>> {
    let pool = db.connections();
    let lanes: &Arc<Lanes> = db.core().extension();
    let mut attempts = Attempts::new(&pool.vitals.breaker, db.options);
    let mut intent = Intent::Read;
    // A lane is held on everyone's behalf, so it cannot keep background work behind other calls.
    for _ in 0..if origin.is_background { 0 } else { MOST_RIDES } {
        let lane = match lanes.board(pool, origin.kind, attempts.began) {
            Ok(lane) => lane,
            Err(lanes::Miss::Opening) => {
                match Box::pin(lanes.wait(pool, origin.kind, &attempts)).await? {
                    Some(lane) => lane,
                    None => break,
                }
            }
            Err(lanes::Miss::Unshared) => break,
        };
        match ride::run(lane, (origin.kind, site), &attempts, work.clone()).await {
            Ending::Done(result) => return result,
            Ending::HeldUp => {}
            Ending::Unshared => break,
            Ending::Setback(setback, error) => {
                if !Box::pin(attempts.again(setback)).await {
                    return Err(error);
                }
                // A statement that takes its server down is sent twice at most.
                if setback == Setback::Loss {
                    intent = Intent::Once;
                }
                break;
            }
        }
    }
    let options = CallOptions {
        spent: db.options.spent + attempts.began.elapsed(),
        ..db.options
    };
    let mut call = db.call(site, options);
    (call.origin, call.is_read_only) = (origin, true);
    let (slow, kind) = (&lanes.slow, origin.kind);
    Box::pin(call.run_in_span(intent, move || {
        let work = work.clone();
        async move |client: &mut PgClient| {
            work(PipelinedClient(Route::Own(client, slow, kind))).await
        }
    }))
    .await
}
