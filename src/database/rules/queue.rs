//! Who gets the next connection.
//!
//! Callers wait in lines, each with [its own order](super::order). Calls that cost the pool little
//! have one of their own, and go ahead of an overloaded line for up to half of the pool's time.

use std::collections::BTreeMap;

use super::{
    kinds::{Claim, Kind, Kinds},
    lookup::Sight,
    order::{Backlog, Order},
    timing::{BACKGROUND_TURN, HELD_BEHIND_ROWS, HELD_TO_SEE, WORTH_A_TRY},
};
use crate::circuit::Millis;

/// A caller is at the front of a line with no more than this many ahead of it.
const FRONT: usize = 1;

/// What a caller asks for.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub kind: Kind,
    pub deadline: Option<Millis>,
    pub is_background: bool,
}

/// A caller's place. Later arrivals have higher ones.
pub type Ticket = u64;

#[derive(Debug)]
struct Waiter<W> {
    request: Request,
    since: Millis,
    cost: Millis,
    reply: W,
}

#[derive(Debug)]
pub enum Turn<W> {
    Serve(W, Claim),
    /// It has too little time left to finish.
    Shed(W),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Ordinary,
    Cheap,
    /// Their kind was found at its share.
    Held(Kind),
}

/// Waiters who are treated alike.
#[derive(Debug)]
struct Line<W> {
    is_background: bool,
    class: Class,
    waiters: BTreeMap<Ticket, Waiter<W>>,
    /// The sum of their costs.
    work: Millis,
    order: Order,
    /// When the usual order returned, those ahead of this one had too little time left for it.
    resumes_at: Ticket,
}

impl<W> Line<W> {
    fn is_held(&self) -> bool {
        matches!(self.class, Class::Held(_))
    }

    /// When the caller who has waited longest arrived.
    fn oldest(&self) -> Option<Millis> {
        self.waiters.values().next().map(|waiter| waiter.since)
    }

    /// Who is to be served next, and whether that is out of turn.
    fn front(&self, now: Millis) -> Option<(Ticket, bool)> {
        let (&oldest, waiter) = self.waiters.first_key_value()?;
        if self.order.is_patient(waiter.since, now) {
            Some((oldest, false))
        } else if self.order.is_overloaded(now) {
            Some((*self.waiters.last_key_value()?.0, true))
        } else {
            let in_time = self.waiters.range(self.resumes_at..).next();
            Some((in_time.map_or(oldest, |(&ticket, _)| ticket), false))
        }
    }

    /// `ticket` is that of a caller who was still waiting.
    fn note_give_up(&mut self, ticket: Option<Ticket>, waited: Millis, now: Millis) {
        self.order.note_give_up(waited, now);
        // One who leaves from further back wastes nothing, and those ahead of it may all be in time.
        let is_at_front = |ticket| {
            ticket >= self.resumes_at
                && self
                    .waiters
                    .range(self.resumes_at..ticket)
                    .nth(FRONT)
                    .is_none()
        };
        if ticket.is_none_or(is_at_front) {
            self.order.note_strain(now);
        }
    }

    fn insert(&mut self, ticket: Ticket, waiter: Waiter<W>) {
        self.work += waiter.cost;
        self.waiters.insert(ticket, waiter);
    }

    fn remove(&mut self, ticket: Ticket) -> Option<Waiter<W>> {
        let waiter = self.waiters.remove(&ticket)?;
        self.work -= waiter.cost;
        Some(waiter)
    }

    fn note_served(&mut self, cost: Millis, now: Millis) {
        let left = Backlog {
            callers: self.waiters.len(),
            work: self.work,
        };
        if let Some(longest) = self.order.note_served(cost, left, now) {
            let late = (self.waiters.iter()).take_while(|(_, waiter)| now > waiter.since + longest);
            self.resumes_at = late.last().map_or(0, |(&ticket, _)| ticket + 1);
        }
    }
}

/// Lines are served in this order, and those of one rank by their callers' arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    StarvingBackground,
    /// It is overloaded, and cheap calls have had their half.
    CrowdedOut,
    Usual,
    Overloaded,
    Background,
}

/// `W` is how a waiter is told of its turn.
#[derive(Debug)]
pub struct Queue<W> {
    pub kinds: Kinds,
    /// The most connections that the pool may have.
    pub size: usize,
    /// Some lease is held without waiting for the server, and may have the lock that others wait for.
    pub has_idle_holder: bool,
    lines: Vec<Line<W>>,
    len: usize,
    tickets: Ticket,
    background_served_at: Millis,
    /// How much longer cheap calls may take, before they have had as long as the last ordinary one.
    cheap_credit: Millis,
}

impl<W> Queue<W> {
    pub fn new(size: usize) -> Self {
        Self {
            kinds: Kinds::default(),
            size,
            has_idle_holder: false,
            lines: Vec::new(),
            len: 0,
            tickets: 0,
            background_served_at: 0,
            cheap_credit: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// When the caller who has waited longest arrived.
    pub fn oldest(&self) -> Option<Millis> {
        self.lines.iter().filter_map(Line::oldest).min()
    }

    /// Whether `kind` is at its share.
    pub fn holds_back(&self, kind: Kind, now: Millis) -> bool {
        !self.kinds.admits(kind, self.size, now)
    }

    pub fn push(&mut self, request: Request, reply: W, now: Millis) -> Ticket {
        self.tickets += 1;
        self.len += 1;
        self.file(
            self.tickets,
            Waiter {
                request,
                since: now,
                cost: self.kinds.cost(request.kind),
                reply,
            },
            now,
        );
        self.tickets
    }

    fn file(&mut self, ticket: Ticket, waiter: Waiter<W>, now: Millis) {
        let Request {
            kind,
            is_background,
            ..
        } = waiter.request;
        let class = if self.holds_back(kind, now) {
            Class::Held(kind)
        } else if !is_background && self.kinds.is_cheap(kind) {
            Class::Cheap
        } else {
            Class::Ordinary
        };
        let is_its_own =
            |line: &Line<W>| (line.is_background, line.class) == (is_background, class);
        let index = self.lines.iter().position(is_its_own).unwrap_or_else(|| {
            self.lines
                .retain(|line| !line.is_held() || !line.waiters.is_empty());
            self.lines.push(Line {
                is_background,
                class,
                waiters: BTreeMap::new(),
                work: 0,
                order: Order::default(),
                resumes_at: 0,
            });
            self.lines.len() - 1
        });
        self.lines[index].insert(ticket, waiter);
    }

    /// Takes out a caller who has left or run out of time, if it is still waiting.
    pub fn give_up(&mut self, ticket: Ticket, now: Millis) -> Option<W> {
        self.lines.iter_mut().find_map(|line| {
            let waiter = line.remove(ticket)?;
            line.note_give_up(Some(ticket), now.saturating_sub(waiter.since), now);
            self.len -= 1;
            Some(waiter.reply)
        })
    }

    /// Notes a caller who left during its statement, having spent most of its time in the queue.
    pub fn note_late_give_up(&mut self, patience: Millis, now: Millis) {
        for line in self.lines.iter_mut().filter(|line| !line.is_held()) {
            line.note_give_up(None, patience, now);
        }
    }

    /// Takes everyone out, oldest first.
    pub fn clear(&mut self) -> impl Iterator<Item = W> + use<W> {
        self.len = 0;
        let all: BTreeMap<_, _> = self.lines.drain(..).flat_map(|line| line.waiters).collect();
        all.into_values().map(|waiter| waiter.reply)
    }

    /// Whether a caller has just given up after a long wait that only a lack of connections explains.
    pub fn is_losing_callers(&self, now: Millis) -> bool {
        let common = |line: &&Line<W>| !line.is_held() && !line.is_background;
        (self.lines.iter().filter(common)).any(|line| line.order.is_losing_callers(now))
    }

    fn is_moving(&self, line: &Line<W>, now: Millis) -> bool {
        let Class::Held(kind) = line.class else {
            return true;
        };
        // If all who have gathered would fit, this is no pile-up, and a bare pool would have served
        // them at once. Holding them costs them nothing only if they would wait for the same lock.
        let is_pile_up = self.len + self.kinds.leases() > self.size;
        let limit = || match self.kinds.sight(kind) {
            _ if self.has_idle_holder || kind == Kind::New || self.kinds.is_mixed(kind) => {
                Some(HELD_TO_SEE)
            }
            Sight::Idle | Sight::Working => Some(HELD_TO_SEE),
            Sight::Contended => Some(HELD_BEHIND_ROWS),
            Sight::Blocked => None,
        };
        let has_waited =
            || (line.oldest().zip(limit())).is_some_and(|(at, limit)| now >= at + limit);
        !self.holds_back(kind, now) || (!is_pile_up && has_waited())
    }

    /// How many waiters could use a connection now.
    pub fn demand(&self, now: Millis) -> usize {
        let moving = self
            .lines
            .iter()
            .filter(|line| !line.waiters.is_empty() && self.is_moving(line, now));
        moving.map(|line| line.waiters.len()).sum()
    }

    /// Whether some waiters could not, because their kind is at its share.
    pub fn is_holding_back(&self, now: Millis) -> bool {
        self.demand(now) < self.len
    }

    /// Says what to do with a free connection. After `Shed`, it is to be asked again.
    pub fn next(&mut self, now: Millis) -> Option<Turn<W>> {
        loop {
            let (index, ticket) = self.choose(now)?;
            let waiter = self.lines[index].remove(ticket)?;
            let Request {
                kind,
                deadline,
                is_background,
            } = waiter.request;
            if !self.lines[index].is_held() && self.holds_back(kind, now) {
                self.file(ticket, waiter, now);
                continue;
            }
            self.len -= 1;
            let line = &mut self.lines[index];
            let waited = now.saturating_sub(waiter.since);
            let left = deadline.map_or(Millis::MAX, |deadline| deadline.saturating_sub(now));
            let needs = || {
                self.kinds
                    .quickest(kind)
                    .map_or(0, |least| least + least / 8 + 1)
            };
            // One who has waited for less than it has left is always sent, so no estimate can latch.
            if left < waited.min(WORTH_A_TRY) && left <= needs() {
                line.note_give_up(Some(ticket), waited + left, now);
                return Some(Turn::Shed(waiter.reply));
            }
            line.note_served(waiter.cost, now);
            if is_background {
                self.background_served_at = now;
            }
            if line.class == Class::Cheap {
                self.cheap_credit = self.cheap_credit.saturating_sub(waiter.cost);
                let others = (self.lines.iter_mut()).filter(|line| line.class == Class::Ordinary);
                others.for_each(|line| line.order.note_overtaken(waiter.cost));
            } else {
                self.cheap_credit = waiter.cost;
            }
            return Some(Turn::Serve(waiter.reply, self.kinds.claim(kind, now)));
        }
    }

    fn choose(&self, now: Millis) -> Option<(usize, Ticket)> {
        let candidates = self.lines.iter().enumerate().filter_map(|(index, line)| {
            let oldest = line.oldest().filter(|_| self.is_moving(line, now))?;
            let (ticket, is_out_of_turn) = line.front(now)?;
            let starves = now >= oldest.max(self.background_served_at) + BACKGROUND_TURN;
            let rank = match line.class {
                _ if line.is_background && starves => Rank::StarvingBackground,
                _ if line.is_background => Rank::Background,
                Class::Ordinary if is_out_of_turn && self.cheap_credit == 0 => Rank::CrowdedOut,
                Class::Ordinary if is_out_of_turn => Rank::Overloaded,
                _ => Rank::Usual,
            };
            // A line that serves its newest would otherwise never come before one that does not.
            let place = match line.class {
                Class::Cheap | Class::Held(_) if is_out_of_turn => {
                    *line.waiters.first_key_value()?.0
                }
                _ => ticket,
            };
            Some((rank, place, index, ticket))
        });
        candidates.min().map(|(.., index, ticket)| (index, ticket))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KIND: Kind = Kind::Site(1);
    const PLAIN: Request = Request {
        kind: KIND,
        deadline: None,
        is_background: false,
    };

    fn served(queue: &mut Queue<&'static str>, now: Millis) -> &'static str {
        match queue.next(now) {
            Some(Turn::Serve(name, claim)) => {
                queue.kinds.release(&claim, true, now + 100);
                name
            }
            Some(Turn::Shed(_)) => "shed",
            None => "nobody",
        }
    }

    #[test]
    fn callers_are_served_in_order_until_several_give_up_and_the_patient_are_not_starved() {
        let mut queue = Queue::new(10);
        let names = ["first", "patient", "stray", "quitter", "quitter", "quitter"];
        let tickets = names.map(|name| queue.push(PLAIN, name, 0));
        queue.give_up(tickets[2], 900);
        assert_eq!(served(&mut queue, 900), "first");
        for &ticket in &tickets[3..] {
            queue.give_up(ticket, 1_000);
        }
        for name in ["older", "newest"] {
            queue.push(PLAIN, name, 1_000);
        }
        assert_eq!(served(&mut queue, 1_010), "newest");
        assert_eq!(served(&mut queue, 1_300), "patient");
    }

    #[test]
    fn a_waiter_with_too_little_time_is_shed_but_a_fresh_one_never_is() {
        let mut queue = Queue::new(10);
        queue.push(PLAIN, "teaches it 100 ms", 0);
        served(&mut queue, 0);
        let request = Request {
            deadline: Some(1_000),
            ..PLAIN
        };
        queue.push(request, "late", 0);
        assert_eq!(served(&mut queue, 950), "shed");
        queue.push(request, "fresh", 950);
        assert_eq!(served(&mut queue, 950), "fresh");
    }

    #[test]
    fn waves_of_long_calls_are_not_shed_while_they_can_finish() {
        for (took, now, verdict) in [
            (16_000, 16_000, "wave"),
            (1_500, 28_000, "wave"),
            (2_500, 28_000, "shed"),
        ] {
            let mut queue = Queue::new(10);
            let claim = queue.kinds.claim(KIND, 0);
            queue.kinds.release(&claim, true, took);
            let request = Request {
                deadline: Some(30_000),
                ..PLAIN
            };
            queue.push(request, "wave", 0);
            assert_eq!(served(&mut queue, now), verdict, "{took} ms");
        }
    }

    #[test]
    fn a_wait_for_a_lock_does_not_teach_it_to_shed() {
        let mut queue = Queue::new(10);
        let mut claim = queue.kinds.claim(KIND, 0);
        (queue.kinds).review(&mut claim, Some(0), Some(Sight::Contended), 1_000);
        queue.kinds.release(&claim, true, 20_000);
        queue.push(
            Request {
                deadline: Some(30_000),
                ..PLAIN
            },
            "backlog",
            0,
        );
        assert_eq!(served(&mut queue, 28_000), "backlog");
    }

    /// 80 callers in a loop on 10 connections wait 1.4 s for a call of 0.2 s, and leave after 2 s.
    #[test]
    fn callers_who_can_all_be_served_in_turn_recover_from_a_stall() {
        let mut queue = Queue::new(10);
        let (mut waiting, mut running, mut failed_at) = (BTreeMap::new(), Vec::new(), 0);
        let mut arriving = 80;
        for now in (1..30_000).step_by(5) {
            for (claim, since) in running.extract_if(.., |(claim, _): &mut (Claim, Millis)| {
                now >= claim.since + 200 && !(5_000..6_000).contains(&now)
            }) {
                queue.kinds.release(&claim, true, now);
                if now > since + 2_000 {
                    queue.note_late_give_up(2_000, now);
                    failed_at = now;
                }
                arriving += 1;
            }
            for (ticket, _) in waiting.extract_if(.., |_, since| now >= *since + 2_000) {
                if queue.give_up(ticket, now).is_some() {
                    (arriving, failed_at) = (arriving + 1, now);
                }
            }
            for _ in 0..std::mem::take(&mut arriving) {
                waiting.insert(queue.push(PLAIN, now, now), now);
            }
            while running.len() < 10
                && let Some(Turn::Serve(since, claim)) = queue.next(now)
            {
                running.push((claim, since));
            }
        }
        assert!((5_000..12_000).contains(&failed_at), "{failed_at}");
    }

    #[test]
    fn background_work_goes_last_and_still_gets_its_turn() {
        let mut queue = Queue::new(10);
        queue.push(
            Request {
                is_background: true,
                ..PLAIN
            },
            "job",
            0,
        );
        for name in ["one", "two"] {
            queue.push(PLAIN, name, 1);
        }
        assert_eq!(served(&mut queue, 10), "one");
        assert_eq!(served(&mut queue, BACKGROUND_TURN), "job");
    }
}
