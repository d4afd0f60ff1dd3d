//! The task that opens a lane, watches it, and gives its connection back. It does the bookkeeping
//! of all the lane's reads at once, so that they need not.

use std::{
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use deadpool_postgres::Client;
use tokio::time::{Instant, sleep};

use super::{
    super::{PgClient, TokioPostgres},
    lane::{Lane, Stoppage, Ticket},
    lanes::{Connections, Lanes, Post},
};
use crate::{
    database::{
        acquire::{Origin, acquire},
        backend::{Connection, Dialect},
        label::Label,
        rules::{
            kinds::Kind,
            session::{Sent, Wear, Wire},
            timing::{LANE_HELD_UP, LANE_LIFETIME, LANE_LINGER, LANE_ROUND, LANE_TURN},
        },
    },
    retry::{Attempts, CallOptions},
};

const KIND: &str = "pipelined reads";
const MAKE_READ_ONLY: &str = "SELECT setting, source FROM pg_settings \
    WHERE name = 'default_transaction_read_only'; SET default_transaction_read_only = on";
/// A value that was not the session's own must go on following the server's configuration.
const RESET: &str = "RESET default_transaction_read_only";
const SET_OFF: &str = "SET default_transaction_read_only = off";

pub async fn run(pool: Connections, mut post: Post) {
    let origin = Origin {
        kind: Kind::named(KIND),
        is_background: false,
        label: Label {
            method: KIND,
            ..Label::default()
        },
    };
    let mut attempts = Attempts::new(&pool.vitals.breaker, CallOptions::default());
    let Ok(mut lease) = acquire(&pool, &mut attempts, origin).await else {
        return;
    };
    // Each read reports for itself.
    if let Some(mut permit) = lease.report.permit.take() {
        permit.withdraw();
    }
    let tracker = lease.tracker().clone();
    let ready = tracker
        .unless_halted(pin!(set_up(&mut lease, &post.lanes)))
        .await;
    let Some(round_trip) = ready.flatten() else {
        return;
    };
    let lane = Lane::new(lease);
    post.open(&lane);
    let keeper = Keeper {
        pool,
        post,
        lane,
        kind: origin.kind,
        round_trip,
        answered: 0,
        idle_rounds: 0,
        wanted_rounds: 0,
    };
    keeper.keep().await;
}

/// Makes the session read-only, and returns the time of a round trip.
async fn set_up(lease: &mut PgClient, lanes: &Lanes) -> Option<Duration> {
    let (server, started) = (Dialect::POSTGRES.server.as_ref()?, Instant::now());
    let identity = lease.grant_mut().ask(&(server.identify)(false)).await;
    let first = started.elapsed();
    let is_direct = match identity {
        Ok(rows) => !rows.is_empty() && !(server.read_identity)(&rows).is_behind_pooler,
        Err(_) if !lease.session(|session| session.is_usable()) => return None,
        // A server that only speaks the protocol cannot show whose session this is.
        Err(_) => false,
    };
    if !is_direct {
        lanes.is_behind_pooler.store(true, Relaxed);
        return None;
    }
    // Until it is known what to put back, the connection is fit for nobody else.
    lease.session(|session| (session.sent, session.wear) = (Sent::Vouched, Wear::Stale));
    let rows = lease.grant_mut().ask(MAKE_READ_ONLY).await.ok()?;
    lease.undo = match &rows.first()?[..] {
        [setting, source] if source == "session" => (setting == "off").then_some(SET_OFF),
        _ => Some(RESET),
    };
    lease.session(|session| (session.is_read_only, session.wear) = (true, Wear::Altered));
    Some(first.min(started.elapsed() - first))
}

struct Keeper {
    pool: Connections,
    post: Post,
    lane: Arc<Lane>,
    kind: Kind,
    round_trip: Duration,
    answered: Ticket,
    idle_rounds: u32,
    /// For how long other callers have been waiting for a connection.
    wanted_rounds: u32,
}

impl Keeper {
    async fn keep(mut self) {
        while Arc::strong_count(&self.lane) > 1 {
            sleep(LANE_ROUND).await;
            let (answered, age, first) = {
                let mut line = self.lane.line();
                line.round += 1;
                let first = line.requests.front();
                (
                    line.answered,
                    LANE_ROUND * line.round,
                    first.map(|first| (first.caller, line.round - first.round - 1)),
                )
            };
            let has_moved = std::mem::replace(&mut self.answered, answered) != answered;
            if has_moved {
                self.pool.vitals.answered.note(self.pool.vitals.now());
            }
            let waited = first.map_or(Duration::ZERO, |(.., rounds)| LANE_ROUND * rounds);
            let delay = waited.saturating_sub(2 * self.round_trip);
            self.lane.is_backlogged.store(!delay.is_zero(), Relaxed);
            if let Some(((kind, site), _)) = first.filter(|_| delay >= LANE_HELD_UP) {
                self.post.lanes.slow.add(kind, self.round_trip);
                self.post.stop_feeding();
                self.lane.lease.grant().renew(kind);
                self.lane.lease.tracker().record().label.site = Some(site);
                let running = self.lane.line().running();
                self.lane.stop(Stoppage::HeldUp(running));
                if !self.wait_out().await {
                    return;
                }
            } else if self.lane.is_shut()
                || age >= LANE_LIFETIME
                || !self.is_worth_keeping(has_moved)
            {
                self.lane.shut();
                self.post.stop_feeding();
            }
        }
    }

    fn is_worth_keeping(&mut self, has_moved: bool) -> bool {
        let (lease, vitals) = (&self.lane.lease, &self.pool.vitals);
        let grant = lease.grant();
        if has_moved {
            grant.renew(self.kind);
        }
        let (is_oldest, is_opening) = self.post.standing();
        // The application may also use its pool directly.
        let unguarded =
            Client::pool(grant.pooled().connection.raw()).map_or(0, |pool| pool.status().waiting);
        let is_wanted = self.pool.demand().max(unguarded) > usize::from(is_opening);
        let is_idle = !has_moved && self.lane.riders() == 0;
        self.wanted_rounds = if is_wanted { self.wanted_rounds + 1 } else { 0 };
        self.idle_rounds = if is_idle { self.idle_rounds + 1 } else { 0 };
        let has_turn = is_oldest && !is_idle && LANE_ROUND * self.wanted_rounds < LANE_TURN;
        (!is_wanted || has_turn)
            && LANE_ROUND * self.idle_rounds < LANE_LINGER
            && grant.pooled().epoch == vitals.epoch()
            && grant.tracker.vetted == vitals.losses()
            && !self.pool.is_closed()
    }

    /// Waits behind the last request, where the monitor sees it. False if the connection is lost.
    async fn wait_out(&self) -> bool {
        let (lease, end) = (&self.lane.lease, {
            let line = self.lane.line();
            line.answered + line.requests.len() as u64
        });
        let (tracker, client) = (lease.tracker(), lease.grant().pooled().connection.raw());
        let ping = pin!(tracker.request::<TokioPostgres, _>(client.check_connection()));
        tracker.unless_halted(ping).await;
        let lost = tracker.session(|session| (!session.is_usable()).then(|| session.trouble()));
        match lost {
            Some(cause) => self.lane.stop(Stoppage::Lost(cause)),
            None => self.lane.line().note_answer(end.saturating_sub(1)),
        }
        tracker.session(|session| session.is_usable())
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        // The release then waits for what was abandoned.
        if !self.lane.line().requests.is_empty() {
            let lease = &self.lane.lease;
            lease.session(|session| session.wire = session.wire.max(Wire::Busy));
        }
    }
}
