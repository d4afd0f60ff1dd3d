//! How long a caller waits at a circuit that is not closed, before it is rejected.

use super::{
    health::Outage,
    timing::{REFUSAL_LASTS, TRIAL_WAIT, VERDICT_WAIT},
};
use crate::{
    circuit::{Millis, millis},
    error::Code,
};

/// What the monitor has found.
#[derive(Clone, Copy, Debug)]
pub enum Outlook<'a> {
    /// It has found no outage, so something else has opened the circuit.
    Unexplained,
    Down(&'a Outage),
    /// The options for logins have been replaced since.
    Outdated(&'a Outage),
    /// The database has answered since.
    Recovering,
}

#[derive(Clone, Copy, Debug)]
pub struct Gate<'a> {
    pub outlook: Outlook<'a>,
    /// What the caller would be rejected with.
    pub code: Code,
    /// The monitor moves the circuit, and no operator holds it.
    pub is_automatic: bool,
    pub is_local: bool,
    pub ride_through: Option<Millis>,
    pub connect_timeout: Millis,
}

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    pub at: Millis,
    pub opens_pool: bool,
    pub waits_for_recovery: bool,
    pub found_monitor_stalled: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Patience {
    Until(Millis),
    /// This long from when it first finds the trials under way.
    ForTrials(Millis),
    ForRecovery,
}

impl Gate<'_> {
    fn outage(&self) -> Option<&Outage> {
        match self.outlook {
            Outlook::Down(outage) | Outlook::Outdated(outage) => Some(outage),
            Outlook::Unexplained | Outlook::Recovering => None,
        }
    }

    /// Whether the caller is to ask for a probe. A refused login is tried again only for callers.
    pub fn wants_probe(&self) -> bool {
        self.is_automatic && (self.outage()).is_some_and(|outage| outage.cause.kind().is_lasting())
    }

    /// Whether the latest probe is too old to reject this caller on. One who would be refused before
    /// the ride-through is over gets a try of its own, as with sqlx.
    fn is_verdict_stale(&self, arrival: Arrival) -> bool {
        self.outage().is_some_and(|outage| {
            let is_early = arrival.at < outage.since + self.ride_through.unwrap_or(0);
            let is_old = arrival.at > outage.probed_at + REFUSAL_LASTS;
            outage.probed_at < arrival.at
                && (arrival.found_monitor_stalled || (self.wants_probe() && (is_early || is_old)))
        })
    }

    /// `None` if the caller is to be rejected now.
    pub fn patience(&self, arrival: Arrival, now: Millis) -> Option<Patience> {
        let (is_down, is_lasting) = match self.outlook {
            Outlook::Down(outage) => (true, outage.cause.kind().is_lasting()),
            _ => (false, false),
        };
        // Whoever opens a pool wants to hear of a wrong password or a missing file at once.
        if arrival.opens_pool && (is_lasting || (is_down && self.is_local)) {
            return None;
        }
        if arrival.waits_for_recovery {
            return Some(Patience::ForRecovery);
        }
        if !self.is_automatic {
            return None;
        }
        let verdict_due = arrival.at + millis(VERDICT_WAIT);
        if now < verdict_due && self.is_verdict_stale(arrival) {
            return Some(Patience::Until(verdict_due));
        }
        let login_ends = arrival.at.saturating_add(self.connect_timeout);
        match (self.outlook, self.code) {
            // The probe of the new options ends this wait.
            (Outlook::Outdated(_), _) => Some(Patience::Until(login_ends)),
            (Outlook::Down(outage), Code::Open) if !is_lasting => {
                let end = outage.since + self.ride_through?;
                // The first callers of a database that was asleep wait for it to wake, as with sqlx.
                let is_first = outage.is_cold && arrival.at < end;
                Some(Patience::Until(if is_first { login_ends } else { end }))
            }
            // Trials that hang are new trouble, which is ridden out like any other.
            (Outlook::Recovering, _) | (Outlook::Unexplained, Code::TrialsTaken) => {
                let wait = self.ride_through.unwrap_or(0).max(TRIAL_WAIT);
                Some(Patience::ForTrials(wait))
            }
            _ => None,
        }
    }
}
