//! Who gets the next connection.
//!
//! Callers are served in order until some give up. From then on the oldest are the least likely to
//! stay for their answer, so the newest go first, as in Envoy's adaptive LIFO. Like the CoDel in Ecto's
//! pool, the queue goes by how long callers wait and not by how many there are. Calls that cost the
//! pool little have a line of their own, since refusing them would make room for nobody.

use std::collections::BTreeMap;

use super::{
    kinds::{Claim, Kind, Kinds},
    timing::{BACKGROUND_TURN, HELD_TO_SEE, LONG_QUEUE_WAIT, OVERLOAD_LASTS, TICK},
};
use crate::circuit::Millis;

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
    give_ups: Option<GiveUps>,
}

#[derive(Clone, Copy, Debug)]
struct GiveUps {
    latest_at: Millis,
    /// The longest wait among those who gave up lately, and when it ended.
    longest: Millis,
    longest_at: Millis,
}

impl<W> Line<W> {
    fn note_give_up(&mut self, waited: Millis, now: Millis) {
        let (longest, longest_at) = match self.give_ups {
            Some(known) if known.longest > waited && now < known.longest_at + OVERLOAD_LASTS => {
                (known.longest, known.longest_at)
            }
            _ => (waited, now),
        };
        self.give_ups = Some(GiveUps {
            latest_at: now,
            longest,
            longest_at,
        });
    }

    fn is_held(&self) -> bool {
        matches!(self.class, Class::Held(_))
    }

    /// When the caller who has waited longest arrived.
    fn oldest(&self) -> Option<Millis> {
        self.waiters.values().next().map(|waiter| waiter.since)
    }

    fn prefers_newest(&self, now: Millis) -> bool {
        let (Some(give_ups), Some(oldest)) = (self.give_ups, self.oldest()) else {
            return false;
        };
        let has_outwaited_them = now > oldest + give_ups.longest + give_ups.longest / 4;
        now < give_ups.latest_at + OVERLOAD_LASTS.max(give_ups.longest) && !has_outwaited_them
    }
}

/// Lines are served in this order, and those of one rank by their callers' arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    StarvingBackground,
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
                give_ups: None,
            });
            self.lines.len() - 1
        });
        self.lines[index].waiters.insert(ticket, waiter);
    }

    /// Takes out a caller who has left or run out of time, if it is still waiting.
    pub fn give_up(&mut self, ticket: Ticket, now: Millis) -> Option<W> {
        self.lines.iter_mut().find_map(|line| {
            let waiter = line.waiters.remove(&ticket)?;
            line.note_give_up(now.saturating_sub(waiter.since), now);
            self.len -= 1;
            Some(waiter.reply)
        })
    }

    /// Notes a caller who left during its statement, having spent most of its time in the queue.
    pub fn note_late_give_up(&mut self, patience: Millis, now: Millis) {
        for line in self.lines.iter_mut().filter(|line| !line.is_held()) {
            line.note_give_up(patience, now);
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
        let mut give_ups = self
            .lines
            .iter()
            .filter(common)
            .flat_map(|line| line.give_ups);
        give_ups.any(|known| known.longest >= LONG_QUEUE_WAIT && now <= known.latest_at + TICK)
    }

    fn is_moving(&self, line: &Line<W>, now: Millis) -> bool {
        let Class::Held(kind) = line.class else {
            return true;
        };
        // If all who have gathered would fit, this is no pile-up, and a bare pool would have served
        // them at once. Holding them costs them nothing only behind a lock that is somebody else's.
        let is_pile_up = self.len + self.kinds.leases() > self.size;
        let has_waited = || line.oldest().is_some_and(|at| now >= at + HELD_TO_SEE);
        let is_harmed = || self.has_idle_holder || self.kinds.is_merely_slow(kind);
        !self.holds_back(kind, now) || (!is_pile_up && has_waited() && is_harmed())
    }

    /// How many waiters could use a connection now.
    pub fn demand(&self, now: Millis) -> usize {
        let moving = self
            .lines
            .iter()
            .filter(|line| !line.waiters.is_empty() && self.is_moving(line, now));
        moving.map(|line| line.waiters.len()).sum()
    }

    /// Says what to do with a free connection. After `Shed`, it is to be asked again.
    pub fn next(&mut self, now: Millis) -> Option<Turn<W>> {
        loop {
            let (index, ticket) = self.choose(now)?;
            let waiter = self.lines[index].waiters.remove(&ticket)?;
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
            // One who has waited for less than it has left is always sent, so no estimate can latch.
            let waited = now.saturating_sub(waiter.since);
            let needs = || {
                self.kinds
                    .typical(kind)
                    .map_or(0, |typical| 2 * typical + 1)
            };
            let left = deadline.map_or(Millis::MAX, |deadline| deadline.saturating_sub(now));
            if left < waited && left <= needs() {
                self.lines[index].note_give_up(waited + left, now);
                return Some(Turn::Shed(waiter.reply));
            }
            if is_background {
                self.background_served_at = now;
            }
            return Some(Turn::Serve(waiter.reply, self.kinds.claim(kind, now)));
        }
    }

    fn choose(&self, now: Millis) -> Option<(usize, Ticket)> {
        let candidates = self.lines.iter().enumerate().filter_map(|(index, line)| {
            let oldest = line.oldest().filter(|_| self.is_moving(line, now))?;
            let prefers_newest = line.prefers_newest(now);
            let (&ticket, _) = match prefers_newest {
                true => line.waiters.last_key_value()?,
                false => line.waiters.first_key_value()?,
            };
            let starves = now >= oldest.max(self.background_served_at) + BACKGROUND_TURN;
            let rank = match line.is_background {
                true if starves => Rank::StarvingBackground,
                true => Rank::Background,
                false if prefers_newest && line.class != Class::Cheap => Rank::Overloaded,
                false => Rank::Usual,
            };
            Some((rank, ticket, index))
        });
        candidates.min().map(|(_, ticket, index)| (index, ticket))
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
    fn callers_are_served_in_order_until_one_gives_up_and_the_patient_are_not_starved() {
        let mut queue = Queue::new(10);
        let tickets = ["first", "quitter", "patient"].map(|name| queue.push(PLAIN, name, 0));
        assert_eq!(served(&mut queue, 900), "first");
        queue.give_up(tickets[1], 1_000);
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
