//! Every time constant of the database core, with its reason.

use std::{ops::RangeInclusive, time::Duration};

use crate::circuit::Millis;

// The health monitor.

/// How often the monitor looks at a pool that is in use.
pub const TICK: Millis = 100;
/// A request that has waited this long, while nothing else was answered, starts a probe.
pub const SUSPICIOUS_QUIET: Millis = 300;
/// A database that answers nothing for this long is down. Slow logins and `probe_timeout` extend it.
pub const SILENCE: Millis = 2_000;
/// Silence counts only if a probe has had this long, so that a stalled process blames nobody.
pub const LEAST_PROBE_TIME: Millis = 1_000;
/// Once a probe has taken this long, the idle connections are asked too, and the control connection
/// is no longer relied on.
pub const PROBE_IS_LATE: Millis = 200;
/// A second probe joins one that hangs after this long, and is replaced this often.
pub const PROBE_REPLACED: Millis = 500;
/// The control connection is given up when it has not answered for this long.
pub const CONTROL_IS_MUTE: Millis = 1_500;
/// The pause between failed probes while callers may still be riding the trouble out.
pub const EARLY_PROBE_GAP: RangeInclusive<Millis> = 50..=100;
/// The pause after that. It keeps a fleet under three logins a second for each instance.
pub const LATE_PROBE_GAP: RangeInclusive<Millis> = 250..=450;
/// The pause between probes that fail while pooled connections serve, and between the logins that
/// look for a writable server.
pub const UNHURRIED_PROBE_GAP: RangeInclusive<Millis> = 400..=600;
/// The pause after a probe has passed, and so the least time that a circuit stays half-open.
pub const CONFIRMING_GAP: Millis = 100;
/// A database that has not been heard from for this long may have gone to sleep.
pub const ASLEEP_AFTER: Millis = 60_000;
/// The control connection is closed when it has not been used for this long.
pub const CONTROL_IDLE: Millis = 5_000;
/// While the control connection is used, the server is asked this often whether it is full.
pub const ROOM_GAP: Millis = 1_000;
/// After giving way on a full server, no control connection is kept for this long.
pub const CONTROL_YIELDS: Millis = 5_000;
/// How long after the last refused write the monitor keeps looking for a writable server.
pub const READ_ONLY_WATCH: Duration = Duration::from_secs(60);
/// How long a caller waits for the verdict of the trials ahead of it.
pub const TRIAL_WAIT: Millis = 1_000;
/// A monitor that is awake and has not run for this long is on a runtime that is not being driven.
pub const MONITOR_STALLED: Millis = 500;
/// The pause between probes while the login is refused and nobody calls. Each could bring the
/// account closer to being locked.
pub const REFUSED_LOGIN_GAP: Millis = 30_000;
/// The pause after the first refusal, which may have crossed a change of password.
pub const FIRST_REFUSAL_GAP: Millis = 1_000;
/// A refused login is reason to reject callers for this long. After that they wait for another.
pub const REFUSAL_LASTS: Millis = 600;
/// The longest that a caller waits for a probe, when the last one is out of date.
pub const VERDICT_WAIT: Duration = Duration::from_secs(1);

// Connections.

/// A timer that is long enough to make its runtime poll its sockets before it rings.
pub const IO_TURN: Duration = Duration::from_millis(5);
/// The default limit for a connect. It is sqlx's default for an acquire.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// The defaults for a connection's age, which are sqlx's.
pub const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);
pub const MAX_LIFETIME: Duration = Duration::from_secs(30 * 60);
/// A connection that has been idle for longer is checked before use.
pub const TRUSTED_IDLE: Millis = 500;
/// When one check has taken this long, the other idle connections are checked at once.
pub const CHECK_IS_SLOW: Millis = 100;
/// A check or a login that has taken this long is no longer counted on to serve a caller.
pub const OVERDUE: Millis = 500;
/// The first answer after a silence says nothing of the other connections, whose packets TCP has yet
/// to resend. They get this long, which is its shortest timeout, before they are called hung.
pub const RESENT: Millis = 200;
/// The pause after a failed login. It doubles from the first figure to the second.
pub const LOGIN_BACKOFF: RangeInclusive<Millis> = 20..=400;
/// How long a connection gets to say goodbye before its socket is dropped.
pub const GOODBYE: Duration = Duration::from_millis(250);
/// A lease is logged once it has lasted this many times `slow_call_threshold`.
pub const HELD_TOO_LONG: u64 = 60;
/// How long `close` waits for the connections in use that cannot commit.
pub const CLOSE_LIMIT: Duration = Duration::from_secs(5);
/// A breaker that is used with another pool lets go of one that has had no call for this long.
pub const FORMER_POOL_KEPT: Millis = 5_000;
/// Each question in the test for named statements that cross sessions gets this long.
pub const POOLER_TEST_LIMIT: Duration = Duration::from_secs(2);
/// That test is repeated at most this often.
pub const POOLER_TEST_GAP: Millis = 10_000;

// Statements.

/// A statement should have arrived this long after it was sent, and its reply this long after the
/// server went idle. It covers a few TCP retransmissions.
pub const IN_TRANSIT: Millis = 1_000;
/// The slowest upload that is allowed for, in bytes a millisecond.
pub const SLOWEST_UPLOAD: usize = 16;
/// The pause between lookups while the server shows no sign of some statement.
pub const URGENT_LOOKUP_GAP: Millis = 250;
/// This many of those in a row must miss it. They span `IN_TRANSIT` of a network that is shown to
/// work, which the clock alone cannot tell from a silence that has held the statement up.
pub const MISSES: u32 = 1 + (IN_TRANSIT / URGENT_LOOKUP_GAP) as u32;
/// The pause between lookups while it shows them all at work.
pub const LOOKUP_GAP: Millis = 1_000;
/// After logins have reached another server, connections to the last may live on for this long.
pub const FORMER_SERVER_REMEMBERED: Millis = 30 * 60_000;
/// An abandoned statement that may be cancelled gets this long to end by itself.
pub const CANCEL_GRACE: Duration = Duration::from_millis(100);
/// How long an abandoned statement on a host that the pool has left is still drained.
pub const STRANDED_LIMIT: Millis = 10 * 60_000;
/// The longest that a caller waits to learn what became of a transaction.
pub const SETTLE_LIMIT: Duration = Duration::from_secs(2);
/// The time for that when the deadline has passed already.
pub const SETTLE_GRACE: Duration = Duration::from_millis(500);
/// The pause between questions about a transaction that is still in progress.
pub const SETTLE_GAP: Duration = Duration::from_millis(50);

// The queue.

/// The queue stays in overload for at least this long after a caller has given up.
pub const OVERLOAD_LASTS: Millis = 1_000;
/// The longest time between tries of the usual order, unless callers are more patient than this.
pub const LONGEST_SPELL: Millis = 16_000;
/// A caller who leaves the queue sooner than this may have had reasons of its own, so it raises no alarm.
pub const LONG_QUEUE_WAIT: Millis = 100;
/// A caller with this much time left is never shed. Calls that take longer vary too much to predict.
pub const WORTH_A_TRY: Millis = 3_000;
/// While it waits, background work gets a connection at least this often.
pub const BACKGROUND_TURN: Millis = 1_000;
/// A kind that usually ends this soon loses little by waiting to see whether it still does.
pub const QUICK_KIND: Millis = 125;
/// What a kind that has never finished is expected to take.
pub const UNKNOWN_KIND: Millis = 50;
/// No lease is called stuck before this.
pub const STUCK_AFTER: Millis = 250;
/// Callers whose kind is at its share wait this long, which shows whether more are piling up behind them.
pub const HELD_TO_SEE: Millis = 500;
/// The same, behind calls that wait for rows. More of them are likely to want the same rows.
pub const HELD_BEHIND_ROWS: Millis = 5_000;
/// A kind is in use for this long after a call of it arrived.
pub const KIND_IN_USE: Millis = 5_000;

// Connections that pipelined reads share.

#[cfg(feature = "deadpool-postgres")]
pub use self::lanes::*;
#[cfg(feature = "deadpool-postgres")]
mod lanes {
    use super::{Duration, Millis};

    /// How often a lane is looked at. A request that outlasts a round is waiting for the server.
    pub const LANE_ROUND: Duration = Duration::from_millis(10);
    /// A lane whose first request has waited this long, beyond its round trips, is held up.
    pub const LANE_HELD_UP: Duration = Duration::from_millis(80);
    /// A lane with no readers is kept this long, which spares the next its set-up.
    pub const LANE_LINGER: Duration = Duration::from_millis(100);
    /// The last lane is kept this long while other callers wait, so that its set-up pays.
    pub const LANE_TURN: Duration = Duration::from_millis(50);
    /// A busy lane goes back after this long, so that its pool's recycling rules still apply.
    pub const LANE_LIFETIME: Duration = Duration::from_secs(30);
    /// The longest that a read waits for a lane before it queues for a connection of its own.
    pub const LANE_WAIT: Duration = Duration::from_secs(1);
    /// A statement that takes the server less than this is fit to share a lane.
    pub const QUICK_ON_LANE: Millis = 5;
}

// Several hosts.

/// The longest that a host which does not answer holds up the choice of another.
pub const HOST_WINDOW: Millis = 1_000;
/// The connection of a slow question to a host is kept this long, in case the pool moves there.
pub const INQUIRY_KEPT: Duration = Duration::from_millis(250);
/// The pause between questions to the other hosts while the present one is in trouble.
pub const URGENT_SURVEY_GAP: Millis = 200;
/// The pause while it is serving, which bounds how long a superseded host keeps the writes.
pub const SURVEY_GAP: Millis = 10_000;
/// A host that has turned writable counts as promoted for this long. If the present one is still
/// serving by then, it was no failover.
pub const PROMOTION_LASTS: Millis = 30_000;
/// What a host said of itself is acted on for this long.
pub const ROLE_LASTS: Millis = 3_000;
/// The longest pause between samples of a replica's position.
pub const LONGEST_SAMPLE_GAP: Duration = Duration::from_secs(1);
/// A replica that has not ended a read in this long is asked for its position. If it does not give
/// that in as long again, the next replica is tried too.
pub const REPLICA_PATIENCE: Duration = Duration::from_millis(150);
/// The shortest pause between samples, however many readers ask for one.
pub const SHORTEST_SAMPLE_GAP: Duration = Duration::from_millis(20);

// Credentials, and the `sqlx::Pool` that accompanies a built-in one.

#[cfg(feature = "_sqlx")]
pub use self::logins::*;
#[cfg(feature = "_sqlx")]
mod logins {
    use super::Duration;

    /// A login waits this long for the callback before it tries what that gave before. It leaves a
    /// quick probe half of its time.
    pub const CREDENTIALS_PATIENCE: Duration = Duration::from_millis(250);
    /// Logins share a run of the callback that is under way, unless it has taken this long.
    pub const CREDENTIALS_SHARED: Duration = Duration::from_secs(2);
    /// How often the present host is probed on the companion's behalf, if there are others.
    pub const COMPANION_PROBE_GAP: Duration = Duration::from_secs(1);
    /// How often the companion's credentials are renewed, and the other hosts asked what they are.
    pub const COMPANION_RENEWAL_GAP: Duration = Duration::from_secs(5);
}

/// The time at which a rule next wants to be asked.
#[derive(Clone, Copy, Debug)]
pub struct Wakeup {
    pub now: Millis,
    pub at: Option<Millis>,
}

impl Wakeup {
    pub fn new(now: Millis) -> Self {
        Self { now, at: None }
    }

    /// Whether `time` has come. If it has not, it becomes a time to wake up.
    pub fn has_reached(&mut self, time: Millis) -> bool {
        if time > self.now {
            self.at = Some(self.at.map_or(time, |at| at.min(time)));
        }
        time <= self.now
    }
}
