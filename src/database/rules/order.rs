//! Whether a line of callers is served from its front or from its back.
//!
//! Callers are served in order until several give up as their turn comes. From then on the oldest are the least likely to
//! stay for their answer, so the newest go first, as in Envoy's adaptive LIFO. Like the CoDel in Ecto's
//! pool, this goes by how long callers wait and not by how many there are.
//!
//! Serving the newest makes the oldest give up, so it would last for ever among a fixed number of
//! callers who could all have been served in turn. That looks just like an overload, so the usual
//! order is tried again whenever the line is short enough for it.

use super::timing::{LONG_QUEUE_WAIT, LONGEST_SPELL, OVERLOAD_LASTS, TICK};
use crate::circuit::Millis;

/// It takes this many callers who are served to make up for one who gives up.
const GIVE_UP_WEIGHT: u32 = 10;
/// A stray caller who leaves early says nothing of the others.
const OVERLOAD_STRAIN: u32 = 3 * GIVE_UP_WEIGHT;

#[derive(Clone, Copy, Debug)]
struct GiveUps {
    latest_at: Millis,
    /// The longest wait among those who gave up lately, and when it ended.
    patience: Millis,
    patience_at: Millis,
}

/// A time during which the newest go first.
#[derive(Clone, Copy, Debug)]
struct Spell {
    since: Millis,
    /// It lasts at least this long while callers keep giving up.
    length: Millis,
    /// The work that has been served meanwhile.
    served: Millis,
    ended_at: Option<Millis>,
}

/// Those who wait in a line.
#[derive(Clone, Copy, Debug)]
pub struct Backlog {
    pub callers: usize,
    /// The sum of the times that their calls usually take.
    pub work: Millis,
}

#[derive(Debug, Default)]
pub struct Order {
    give_ups: Option<GiveUps>,
    strain: u32,
    spell: Option<Spell>,
}

impl Order {
    pub fn note_give_up(&mut self, waited: Millis, now: Millis) {
        if !self.has_recent_give_ups(now) {
            self.strain = 0;
            self.end_spell(self.give_ups.map_or(now, |known| known.latest_at));
        }
        let (patience, patience_at) = match self.give_ups {
            Some(known) if known.patience > waited && now < known.patience_at + OVERLOAD_LASTS => {
                (known.patience, known.patience_at)
            }
            _ => (waited, now),
        };
        self.give_ups = Some(GiveUps {
            latest_at: now,
            patience,
            patience_at,
        });
    }

    /// Notes that one who gave up was next in line or had been served, so that the usual order has failed it.
    pub fn note_strain(&mut self, now: Millis) {
        if self.is_overloaded(now) {
            return;
        }
        self.strain += GIVE_UP_WEIGHT;
        if self.strain >= OVERLOAD_STRAIN {
            let least = OVERLOAD_LASTS.max(self.give_ups.map_or(0, |it| it.patience));
            // If the usual order has failed again at once, it is tried less often. Otherwise this is new trouble.
            let has_just_ended =
                |last: &Spell| last.ended_at.is_some_and(|at| now < at + 2 * least);
            let length = (self.spell.filter(has_just_ended)).map_or(0, |last| 4 * last.length);
            self.spell = Some(Spell {
                since: now,
                length: length.min(LONGEST_SPELL).max(least),
                served: 0,
                ended_at: None,
            });
        }
    }

    /// Notes a caller who is served, whose call usually takes `cost`. If that ends a spell, it returns
    /// the longest that a caller can have waited and still be in time.
    pub fn note_served(&mut self, cost: Millis, left: Backlog, now: Millis) -> Option<Millis> {
        self.strain = self.strain.saturating_sub(1);
        let patience = self.give_ups.filter(|_| self.is_overloaded(now))?.patience;
        let spell = self.spell.as_mut()?;
        spell.served += cost;
        let lasted = now.saturating_sub(spell.since);
        // It goes by work and not by calls, since those who wait may be quicker than those served.
        let wait_in_order = left.work.saturating_mul(lasted) / spell.served;
        let work = left.work / left.callers.max(1) as Millis;
        let is_due = lasted >= spell.length;
        let longest_wait = (patience - patience / 20).saturating_sub(work + work / 4);
        (is_due && wait_in_order < longest_wait).then(|| {
            self.end_spell(now);
            // No connection may come free for a while, so some of the slack is kept.
            longest_wait.midpoint(wait_in_order)
        })
    }

    /// Notes work that went ahead of this line. Callers in a loop bring far less of it when they
    /// have to wait their turn, so in the usual order the line may have that time too.
    pub fn note_overtaken(&mut self, cost: Millis) {
        if let Some(spell) = &mut self.spell {
            spell.served += cost;
        }
    }

    fn end_spell(&mut self, at: Millis) {
        if let Some(spell) = &mut self.spell {
            spell.ended_at.get_or_insert(at);
            self.strain = 0;
        }
    }

    fn has_recent_give_ups(&self, now: Millis) -> bool {
        (self.give_ups).is_some_and(|it| now < it.latest_at + OVERLOAD_LASTS.max(it.patience))
    }

    pub fn is_overloaded(&self, now: Millis) -> bool {
        self.spell.is_some_and(|spell| spell.ended_at.is_none()) && self.has_recent_give_ups(now)
    }

    /// Whether a caller has stayed so much longer than those who give up that it is to be served next.
    pub fn is_patient(&self, since: Millis, now: Millis) -> bool {
        (self.give_ups).is_some_and(|it| now > since + it.patience + it.patience / 4)
    }

    /// Whether a caller has just given up after a long wait.
    pub fn is_losing_callers(&self, now: Millis) -> bool {
        (self.give_ups)
            .is_some_and(|it| it.patience >= LONG_QUEUE_WAIT && now <= it.latest_at + TICK)
    }
}
