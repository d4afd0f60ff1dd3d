//! When to check an idle connection, and when to open a new one.
//!
//! Both run apart from any caller, and a caller takes whichever connection is ready first. So one
//! that hangs holds nobody up, and one whose caller has left is not wasted.

use std::ops::Range;

use super::timing::{CHECK_IS_SLOW, LOGIN_BACKOFF, OVERDUE, RESENT, Wakeup};
use crate::circuit::Millis;

/// Where a connection is to come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    /// An idle one is asked whether it still works.
    Check,
    Login,
}

pub type OpeningId = u64;

/// A connection on its way into the pool. `H` is the handle that stops it.
#[derive(Debug)]
pub struct Opening<H> {
    id: OpeningId,
    pub way: Way,
    pub since: Millis,
    /// It was asked of a lender that was full, so it waits for a connection that other code holds.
    pub is_queued: bool,
    /// A later login has succeeded, so this one has given up its slot.
    is_overtaken: bool,
    /// When a later login succeeded or, for a check, when a probe passed.
    passed_at: Option<Millis>,
    pub handle: H,
}

/// The pool, apart from its openings.
#[derive(Clone, Copy, Debug)]
pub struct Stock {
    /// Callers who could use a connection now.
    pub demand: usize,
    /// When the latest caller came, unless the database has stopped answering.
    pub called_at: Option<Millis>,
    pub idle: usize,
    /// Slots that hold neither a lease nor an idle connection.
    pub free: usize,
    /// How far the pool is below its least size.
    pub shortfall: usize,
}

#[derive(Debug)]
pub struct Supply<H> {
    openings: Vec<Opening<H>>,
    ids: OpeningId,
    /// The latest login that succeeded.
    latest_login: Option<Range<Millis>>,
    /// How long the one took that had ended before that began.
    earlier_login: Option<Millis>,
    /// When a probe last passed.
    probed_at: Millis,
    /// The pause after the latest login, if that failed, and when it ends.
    backoff: Option<(Millis, Millis)>,
}

impl<H> Default for Supply<H> {
    fn default() -> Self {
        Self {
            openings: Vec::new(),
            ids: 0,
            latest_login: None,
            earlier_login: None,
            probed_at: 0,
            backoff: None,
        }
    }
}

impl<H> Supply<H> {
    pub fn openings(&self) -> &[Opening<H>] {
        &self.openings
    }

    /// The openings of this sort that hold a slot.
    pub fn count(&self, way: Way) -> usize {
        self.counted(way).count()
    }

    /// The logins that a lender may count among its connections.
    pub fn lender_logins(&self) -> usize {
        self.counted(Way::Login)
            .filter(|login| !login.is_queued)
            .count()
    }

    fn counted(&self, way: Way) -> impl Iterator<Item = &Opening<H>> {
        self.openings
            .iter()
            .filter(move |opening| opening.way == way && !opening.is_overtaken)
    }

    /// How long a login is expected to take. A silence makes all that it catches slow, so it takes
    /// two in turn to raise this.
    pub fn login_time(&self) -> Millis {
        let latest = self
            .latest_login
            .as_ref()
            .map_or(0, |login| login.end - login.start);
        self.earlier_login
            .map_or(latest, |earlier| earlier.min(latest))
    }

    fn overdue_after(&self) -> Millis {
        OVERDUE.max(2 * self.login_time())
    }

    /// Whether an opening of this sort is taking long enough to need explaining.
    pub fn is_overdue(&self, way: Way, now: Millis) -> bool {
        let limit = if way == Way::Login {
            self.overdue_after()
        } else {
            OVERDUE
        };
        self.counted(way)
            .any(|opening| now >= opening.since + limit)
    }

    /// The opening to start now, if any. It is to be asked again after each.
    pub fn next(&self, stock: Stock, wakeup: &mut Wakeup) -> Option<Way> {
        let (mut checks, mut prompt, mut hopeful) = (0, 0, 0);
        for check in self.counted(Way::Check) {
            checks += 1;
            prompt += usize::from(wakeup.now < check.since + CHECK_IS_SLOW);
            hopeful += usize::from(wakeup.now < check.since + OVERDUE);
        }
        // Whatever has muted one idle connection has often muted the rest.
        if stock.idle > 0 && stock.demand > 0 && (stock.demand > prompt || prompt < checks) {
            return Some(Way::Check);
        }
        let logins = self.count(Way::Login);
        // Logins that hang are no reason to deny a newer caller its own, which it would get from sqlx.
        let is_passed_over = |login: &Opening<H>| {
            Some(login.since) < stock.called_at && wakeup.now >= login.since + self.overdue_after()
        };
        let awaited = if self.counted(Way::Login).all(is_passed_over) {
            0
        } else {
            logins
        };
        let is_wanted = stock.demand > hopeful + awaited || stock.shortfall > checks + logins;
        // While logins fail, they are tried one at a time. A failure of long ago shows no such thing.
        let is_due = |(_, until): (Millis, Millis)| {
            (awaited == 0 && wakeup.has_reached(until))
                || wakeup.has_reached(until + LOGIN_BACKOFF.end())
        };
        (is_wanted && checks + logins < stock.free && self.backoff.is_none_or(is_due))
            .then_some(Way::Login)
    }

    pub fn start(&mut self, way: Way, handle: H, is_queued: bool, now: Millis) -> OpeningId {
        self.ids += 1;
        self.openings.push(Opening {
            id: self.ids,
            way,
            since: now,
            is_queued,
            is_overtaken: false,
            passed_at: None,
            handle,
        });
        self.ids
    }

    /// `None` if it had been stopped.
    pub fn finish(&mut self, id: OpeningId) -> Option<Opening<H>> {
        let index = self.openings.iter().position(|opening| opening.id == id)?;
        Some(self.openings.remove(index))
    }

    pub fn note_login(&mut self, since: Millis, now: Millis) {
        let latest = self.latest_login.clone();
        if let Some(latest) = latest.as_ref().filter(|latest| latest.end <= since) {
            self.earlier_login = Some(latest.end - latest.start);
        }
        if latest.is_none_or(|latest| latest.start <= since) {
            self.latest_login = Some(since..now.max(since));
        }
        for opening in &mut self.openings {
            if opening.way == Way::Login && opening.since < since {
                opening.passed_at.get_or_insert(now);
            }
        }
        self.backoff = None;
    }

    pub fn note_failed_login(&mut self, now: Millis) {
        let (least, most) = LOGIN_BACKOFF.into_inner();
        let pause = self.backoff.map_or(least, |(pause, _)| most.min(2 * pause));
        self.backoff = Some((pause, now + fastrand::u64(pause / 2..=pause)));
    }

    /// Takes the slot from the oldest login, for a connection that is ready or to try another.
    pub fn overtake_one(&mut self) {
        let mut logins = self
            .openings
            .iter_mut()
            .filter(|opening| opening.way == Way::Login);
        if let Some(oldest) = logins.find(|login| !login.is_overtaken) {
            oldest.is_overtaken = true;
        }
    }

    /// Takes the slots from logins that hang although a later one has succeeded. With `may_hedge`,
    /// one is also replaced without such proof, so that there can be a later one. Those that began
    /// after `suspect_until` are left alone.
    pub fn overtake(&mut self, may_hedge: bool, suspect_until: Millis, now: Millis) {
        let limit = self.overdue_after();
        for login in self
            .openings
            .iter_mut()
            .filter(|opening| opening.way == Way::Login && opening.since <= suspect_until)
        {
            login.is_overtaken |=
                login.passed_at.is_some_and(|at| now >= at + RESENT) && now >= login.since + limit;
        }
        // A replacement may hang too. Each further one waits twice as long, so they stay few.
        let is_hedged = |login: &&Opening<H>| login.is_overtaken && login.passed_at.is_none();
        let hedges = self.openings.iter().filter(is_hedged).count();
        let starts = self.counted(Way::Login).map(|login| login.since);
        let since = if hedges == 0 {
            starts.min()
        } else {
            starts.max()
        };
        if may_hedge && since.is_some_and(|since| now >= since + (limit << hedges.min(16))) {
            self.overtake_one();
        }
    }

    /// Takes out the logins that have given up their slot.
    pub fn take_overtaken(&mut self) -> Vec<Opening<H>> {
        self.take(|opening| opening.is_overtaken)
    }

    /// Takes out the checks that a probe has shown to be mute: it was asked well after them and after
    /// another that passed. While logins fail, even a doubtful connection is better than none.
    pub fn take_mute(&mut self, probe_asked_at: Millis, now: Millis) -> Vec<Opening<H>> {
        // Another silence may lie between two probes that are far apart.
        let is_far_apart = probe_asked_at > std::mem::replace(&mut self.probed_at, now) + OVERDUE;
        for check in self
            .openings
            .iter_mut()
            .filter(|opening| opening.way == Way::Check)
        {
            check.passed_at.take_if(|_| is_far_apart);
            check.passed_at.get_or_insert(now);
        }
        let can_replace = self.backoff.is_none();
        self.take(|check| {
            can_replace
                && check.way == Way::Check
                && probe_asked_at >= check.since + OVERDUE
                && check
                    .passed_at
                    .is_some_and(|at| probe_asked_at >= at + RESENT)
        })
    }

    pub fn take(&mut self, mut is_taken: impl FnMut(&Opening<H>) -> bool) -> Vec<Opening<H>> {
        self.openings
            .extract_if(.., |opening| is_taken(opening))
            .collect()
    }
}
