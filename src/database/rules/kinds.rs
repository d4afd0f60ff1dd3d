//! Each kind's share of the pool.
//!
//! Statements behind a lock can fill a pool sooner than any timer could call them stuck, and cannot
//! be taken back. So a lease of a quick kind is *unproven* until some lease of that kind finishes, and
//! counts as stuck meanwhile. A kind that is finishing normally has next to no unproven leases.
//!
//! A timer cannot tell a blocked statement from a slow one, so the server is asked. More calls behind
//! a table's lock would only wait for it too, whereas more calls of a slow kind would get their work done.

use std::{hash::Hasher, panic::Location};

use rustc_hash::{FxHashMap, FxHasher};

use super::{
    lookup::Sight,
    timing::{KIND_IN_USE, QUICK_KIND, STUCK_AFTER, TICK, UNKNOWN_KIND},
};
use crate::circuit::Millis;

const MAX_KINDS: usize = 4_096;
/// Only this much of a statement's text goes into its kind.
const MAX_HASHED_BYTES: usize = 4_096;
/// A kind is cheap beside leases that last this many times as long.
const CHEAP_RATIO: Millis = 4;

/// Calls that tend to be stuck together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Statement(u64),
    /// A call site, or a name that a handle was given. It may carry several statements.
    Site(u64),
    /// All statements that are seen for the first time, so that text made anew for each call is one kind.
    New,
    /// The pool's first connect, which must not make a second kind look as if it were in use. Also a
    /// call that is not to be held back.
    Nobody,
}

impl Kind {
    /// Numbers and quoted strings are left out, so that inlined values make no new kinds.
    pub fn of_statement(sql: &str) -> Self {
        let (mut hash, mut is_quoted, mut is_in_name) = (0_u64, false, false);
        for &byte in sql.as_bytes().iter().take(MAX_HASHED_BYTES) {
            is_quoted ^= byte == b'\'';
            is_in_name =
                byte.is_ascii_alphabetic() || byte == b'_' || (is_in_name && byte.is_ascii_digit());
            if !is_quoted && (is_in_name || !byte.is_ascii_digit()) {
                hash = hash.wrapping_mul(31).wrapping_add(byte.into());
            }
        }
        Self::Statement(hash)
    }

    pub fn of_site(site: &'static Location<'static>) -> Self {
        let position = u64::from(site.line()) << 44 ^ u64::from(site.column()) << 32;
        Self::Site(position ^ site.file().as_ptr().addr() as u64)
    }

    pub fn named(name: &str) -> Self {
        let mut hasher = FxHasher::default();
        hasher.write(name.as_bytes());
        Self::Site(hasher.finish())
    }
}

#[derive(Debug, Default)]
struct Record {
    /// How long a lease usually lasts.
    typical: Option<Millis>,
    /// How long its quicker leases last, apart from those that were seen waiting for a lock.
    quickest: Option<Millis>,
    /// How long its slow leases take while they keep succeeding, and until when that holds.
    longest: (Millis, Millis),
    slow_success_at: Option<Millis>,
    leases: usize,
    unproven: usize,
    unproven_since: Millis,
    overdue: usize,
    /// The overdue leases that the server is shown to be working on, and those that wait for rows.
    working: usize,
    contended: usize,
    /// Leases that have finished on time.
    proofs: u64,
    /// When the youngest lease that has succeeded began.
    succeeded_since: Millis,
    /// When the youngest lease that has been overdue began.
    overdue_since: Millis,
}

impl Record {
    /// What most of its overdue leases are doing. They count as blocked until shown otherwise.
    fn sight(&self) -> Sight {
        if 2 * self.working > self.overdue {
            Sight::Working
        } else if 2 * (self.working + self.contended) > self.overdue {
            Sight::Contended
        } else {
            Sight::Blocked
        }
    }

    /// Whether it has served a call that came after all of its stuck ones.
    fn is_mixed(&self) -> bool {
        self.overdue > 0 && self.succeeded_since > self.overdue_since
    }

    /// How many of the `reserve` its stuck leases may take. A stuck call site or new text may have
    /// healthy work too, and a statement other rows. They get one to show it, and then all but the last.
    fn share_of_reserve(&self, kind: Kind, reserve: usize) -> usize {
        let may_be_mixed =
            matches!(kind, Kind::Site(_) | Kind::New) || self.sight() != Sight::Blocked;
        let wanted = if self.is_mixed() {
            reserve
        } else {
            may_be_mixed.into()
        };
        wanted.min(reserve - 1)
    }

    /// Calls that waited for one lock end together. Those that are merely slow overlap, and end apart.
    fn note_slow_success(&mut self, since: Millis, now: Millis) {
        let previous = self.slow_success_at.replace(now);
        let is_steady = previous.is_some_and(|at| since < at && now >= at + TICK);
        let (took, (longest, until)) = (now - since, self.longest);
        if is_steady && (took >= longest / 2 || now >= until) {
            self.longest = (took, now + took);
        }
    }

    /// How long a wait may last before it is overdue. A kind may be quick as a rule, and yet have
    /// slow calls that keep succeeding.
    fn allowance(&self, now: Millis) -> Millis {
        let (longest, until) = self.longest;
        let longest = if now < until { longest } else { 0 };
        STUCK_AFTER.max(2 * longest.max(self.typical.unwrap_or(0)))
    }
}

/// A call that shows its kind to be in use.
#[derive(Clone, Copy, Debug)]
struct Arrival {
    counted_as: Kind,
    /// It differs for a statement's first call, which counts as `New`.
    kind: Kind,
    at: Millis,
}

impl Arrival {
    fn is_of(&self, kind: Kind) -> bool {
        self.counted_as == kind || self.kind == kind
    }
}

/// One lease, as its kind counts it.
#[derive(Debug)]
pub struct Claim {
    kind: Kind,
    pub since: Millis,
    /// How long its kind usually took when it began.
    expected: Millis,
    has_met_lock: bool,
    standing: Standing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Standing {
    /// Unproven for as long as the kind's count of proofs is this.
    Unproven(u64),
    OnTime,
    Overdue(Option<Sight>),
}

#[derive(Debug, Default)]
pub struct Kinds {
    records: FxHashMap<Kind, Record>,
    /// Unproven and overdue leases of all kinds.
    stuck: usize,
    leases: usize,
    /// The sum of the leases' expected times.
    expected: Millis,
    /// The last two kinds that arrived while they had no overdue lease, and when.
    in_use: [Option<Arrival>; 2],
}

impl Kinds {
    /// Notes a call, and returns the kind that it counts as.
    pub fn arrive(&mut self, kind: Kind, now: Millis) -> Kind {
        let is_new = matches!(kind, Kind::Statement(_)) && !self.records.contains_key(&kind);
        if is_new {
            self.record(kind);
        }
        let counted_as = if is_new { Kind::New } else { kind };
        let record = self.records.get(&counted_as);
        if kind != Kind::Nobody && record.is_none_or(|record| record.overdue == 0) {
            if self.in_use[0].is_some_and(|latest| !latest.is_of(counted_as)) {
                self.in_use[1] = self.in_use[0];
            }
            self.in_use[0] = Some(Arrival {
                counted_as,
                kind,
                at: now,
            });
        }
        counted_as
    }

    fn record(&mut self, kind: Kind) -> &mut Record {
        // A pool may have more leases than the table has room, and a sweep must free half of it.
        if self.records.len() >= MAX_KINDS && self.records.len() == self.records.capacity() {
            let mut room = MAX_KINDS / 2;
            self.records.retain(|_, record| {
                let has_history = record.proofs > 1 && room > 0;
                room -= usize::from(has_history);
                record.leases > 0 || has_history
            });
        }
        self.records.entry(kind).or_default()
    }

    /// Whether `kind` may take one more connection of a pool of `size`.
    pub fn admits(&self, kind: Kind, size: usize, now: Millis) -> bool {
        let reserve = if size < 3 { 0 } else { (size + 2) / 5 };
        let can_be_held = reserve > 0 && kind != Kind::Nobody;
        let Some(record) = self.records.get(&kind).filter(|_| can_be_held) else {
            return true;
        };
        // Whatever holds up one lease of a kind is likely to hold up its younger ones.
        let younger = match record.overdue > 0 && kind != Kind::New {
            true => record.leases - record.overdue - record.unproven,
            false => 0,
        };
        let has_room =
            self.stuck + younger < size - reserve + record.share_of_reserve(kind, reserve);
        let is_other = |other: &Arrival| !other.is_of(kind) && now < other.at + KIND_IN_USE;
        if has_room || !self.in_use.iter().flatten().any(is_other) {
            return true;
        }
        if kind == Kind::New {
            // One stuck statement was new once too, and says nothing of the others.
            return record.unproven + record.overdue < size.div_ceil(2);
        }
        // A kind with a few slow calls is not what has filled the pool, and may try one more at a time.
        if record.sight() != Sight::Blocked && record.overdue <= reserve {
            return record.leases == record.overdue;
        }
        let usual = record
            .typical
            .map_or(UNKNOWN_KIND, |typical| 2 * typical + 2);
        let is_late = record.unproven > 0 && now > record.unproven_since + usual;
        record.overdue == 0 && !is_late && record.unproven < reserve
    }

    pub fn quickest(&self, kind: Kind) -> Option<Millis> {
        self.records.get(&kind)?.quickest
    }

    /// How long the present leases are expected to last.
    fn mean_lease(&self) -> Millis {
        self.expected / self.leases.max(1) as Millis
    }

    pub fn leases(&self) -> usize {
        self.leases
    }

    pub fn is_mixed(&self, kind: Kind) -> bool {
        self.records.get(&kind).is_some_and(Record::is_mixed)
    }

    pub fn sight(&self, kind: Kind) -> Sight {
        self.records
            .get(&kind)
            .map_or(Sight::Blocked, Record::sight)
    }

    /// How long a call of `kind` is expected to take. It is never zero.
    pub fn cost(&self, kind: Kind) -> Millis {
        self.typical(kind)
            .map_or(UNKNOWN_KIND, |typical| typical + 1)
    }

    fn typical(&self, kind: Kind) -> Option<Millis> {
        self.records.get(&kind)?.typical
    }

    /// Whether its calls take far less time than those that hold the pool now.
    pub fn is_cheap(&self, kind: Kind) -> bool {
        self.typical(kind)
            .is_some_and(|typical| CHEAP_RATIO * (typical + 1) <= self.mean_lease())
    }

    pub fn claim(&mut self, kind: Kind, now: Millis) -> Claim {
        let record = self.record(kind);
        record.leases += 1;
        let expected = record.typical.unwrap_or(0);
        let mut standing = Standing::OnTime;
        if expected <= QUICK_KIND {
            if record.unproven == 0 {
                record.unproven_since = now;
            }
            record.unproven += 1;
            standing = Standing::Unproven(record.proofs);
            self.stuck += 1;
        }
        self.leases += 1;
        self.expected += expected;
        Claim {
            kind,
            since: now,
            expected,
            has_met_lock: false,
            standing,
        }
    }

    /// Judges a lease by how long it has been waiting for the server, if it is, and by what the
    /// server has shown of that wait. One that is only held, or whose statements keep finishing, is
    /// not stuck however old it is. Nor is a slow one whose kind has served later calls.
    pub fn review(
        &mut self,
        claim: &mut Claim,
        waiting_since: Option<Millis>,
        sight: Option<Sight>,
        now: Millis,
    ) {
        let record = &self.records[&claim.kind];
        let is_working = sight == Some(Sight::Working);
        claim.has_met_lock |= sight >= Some(Sight::Contended);
        let is_cleared =
            sight == Some(Sight::Idle) || (is_working && claim.since < record.succeeded_since);
        let waiting_since = waiting_since.filter(|_| !is_cleared);
        let is_too_early_to_tell = waiting_since.unwrap_or(now) < claim.since + STUCK_AFTER;
        if waiting_since.is_some_and(|since| now >= since + record.allowance(now)) {
            self.mark_overdue(claim, sight);
        } else if !(is_too_early_to_tell && matches!(claim.standing, Standing::Unproven(_))) {
            self.uncount(claim);
            claim.standing = Standing::OnTime;
        }
    }

    /// Notes a lease that may have ended only because it was stopped, which proves nothing of its kind.
    pub fn note_cut_off(&mut self, claim: &mut Claim) {
        self.mark_overdue(claim, None);
    }

    fn mark_overdue(&mut self, claim: &mut Claim, sight: Option<Sight>) {
        let record = self.uncount(claim);
        record.overdue += 1;
        record.overdue_since = record.overdue_since.max(claim.since);
        record.working += usize::from(sight == Some(Sight::Working));
        record.contended += usize::from(sight == Some(Sight::Contended));
        self.stuck += 1;
        claim.standing = Standing::Overdue(sight);
    }

    /// Ends a lease. `is_typical` unless it was cut short, or ended in an error.
    pub fn release(&mut self, claim: &Claim, is_typical: bool, now: Millis) {
        let took = now.saturating_sub(claim.since);
        self.leases -= 1;
        self.expected -= claim.expected;
        let record = self.uncount(claim);
        record.leases -= 1;
        if is_typical {
            if took >= STUCK_AFTER {
                record.note_slow_success(claim.since, now);
            }
            if !claim.has_met_lock {
                let least = record.quickest.map_or(took, |least| least.min(took));
                record.quickest = Some(least + (took - least).min(least + 1).div_ceil(8));
            }
            record.typical = Some(match record.typical {
                None => took,
                // One long lock wait must not make the next look normal.
                Some(usual) if took > usual => usual + (took - usual).min(usual + 1).div_ceil(4),
                Some(usual) => usual.midpoint(took),
            });
        }
        if !matches!(claim.standing, Standing::Overdue(_)) {
            if is_typical {
                record.succeeded_since = record.succeeded_since.max(claim.since);
            }
            record.proofs += 1;
            self.stuck -= std::mem::take(&mut record.unproven);
        }
    }

    /// Takes a lease out of the counts of stuck ones.
    fn uncount(&mut self, claim: &Claim) -> &mut Record {
        let record = self
            .records
            .get_mut(&claim.kind)
            .expect("a kind with a lease is never swept");
        let count = match claim.standing {
            Standing::Unproven(proofs) if proofs == record.proofs => &mut record.unproven,
            Standing::Overdue(sight) => {
                record.working -= usize::from(sight == Some(Sight::Working));
                record.contended -= usize::from(sight == Some(Sight::Contended));
                &mut record.overdue
            }
            _ => return record,
        };
        *count -= 1;
        self.stuck -= 1;
        record
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOCKED: Kind = Kind::Statement(1);
    const OTHER: Kind = Kind::Statement(2);

    /// Takes as many connections of a pool of 10 as `next` is allowed, with none finishing.
    fn pile_up(kinds: &mut Kinds, mut next: impl FnMut() -> Kind) -> Vec<Claim> {
        let take = |_| {
            let kind = kinds.arrive(next(), 0);
            kinds.admits(kind, 10, 0).then(|| kinds.claim(kind, 0))
        };
        (0..10).map_while(take).collect()
    }

    fn with_other_in_use() -> Kinds {
        let mut kinds = Kinds::default();
        kinds.arrive(OTHER, 0);
        kinds.arrive(OTHER, 0);
        kinds
    }

    #[test]
    fn a_stuck_kind_leaves_a_fifth_until_one_of_its_leases_finishes() {
        let mut kinds = with_other_in_use();
        let claims = pile_up(&mut kinds, || LOCKED);
        assert_eq!(claims.len(), 8);
        assert!(kinds.admits(OTHER, 10, 1));
        assert!(
            kinds.admits(LOCKED, 10, KIND_IN_USE),
            "nothing is reserved for nobody"
        );
        kinds.release(&claims[3], true, 1);
        assert!(kinds.admits(LOCKED, 10, 1));
    }

    #[test]
    fn a_slower_kind_leaves_a_fifth_too() {
        for (typical, gap) in [(120, 10), (400, 150)] {
            let mut kinds = with_other_in_use();
            let first = kinds.claim(LOCKED, 0);
            kinds.release(&first, true, typical);
            let mut claims = Vec::new();
            for now in (0..20).map(|call| typical + call * gap) {
                claims
                    .iter_mut()
                    .for_each(|claim| kinds.review(claim, Some(claim.since), None, now));
                if kinds.admits(LOCKED, 10, now) {
                    claims.push(kinds.claim(LOCKED, now));
                }
            }
            assert_eq!(claims.len(), 8, "{typical} ms");
        }
    }

    #[test]
    fn leases_that_are_not_waiting_for_the_server_are_not_stuck() {
        let mut kinds = with_other_in_use();
        let mut claims = pile_up(&mut kinds, || LOCKED);
        for (waiting_since, now, is_admitted) in [
            (None, 100, false),
            (None, 300, true),
            (Some(990), 1_000, true),
            (Some(990), 2_000, false),
            (None, 2_100, true),
        ] {
            (claims.iter_mut()).for_each(|claim| kinds.review(claim, waiting_since, None, now));
            assert_eq!(kinds.admits(LOCKED, 10, now), is_admitted, "at {now}");
        }
    }

    #[test]
    fn slow_calls_are_not_stuck_while_others_keep_succeeding_but_one_lock_excuses_no_other() {
        for (second_end, now, is_admitted) in [
            (2_200, 2_900, true),
            (2_200, 5_000, false),
            (2_001, 2_900, false),
        ] {
            let mut kinds = with_other_in_use();
            let slow = [0, 200].map(|since| kinds.claim(LOCKED, since));
            let mut claims = Vec::from_iter((0..9).map(|_| kinds.claim(LOCKED, 1_000)));
            let quick = kinds.claim(LOCKED, 1_000);
            kinds.release(&quick, true, 1_002);
            kinds.release(&slow[0], true, 2_000);
            kinds.release(&slow[1], true, second_end);
            kinds.arrive(OTHER, now);
            (claims.iter_mut()).for_each(|claim| kinds.review(claim, Some(1_000), None, now));
            assert_eq!(
                kinds.admits(LOCKED, 10, now),
                is_admitted,
                "{second_end}, {now}"
            );
        }
    }

    #[test]
    fn a_stuck_kind_that_serves_other_calls_may_use_all_but_the_last_connection() {
        let mut kinds = with_other_in_use();
        let mut stuck = Vec::from_iter((0..16).map(|_| kinds.claim(LOCKED, 1)));
        (stuck.iter_mut()).for_each(|it| kinds.review(it, Some(1), Some(Sight::Contended), 500));
        let trial = kinds.claim(LOCKED, 500);
        assert!(!kinds.admits(LOCKED, 20, 500));
        kinds.release(&trial, true, 510);
        let take = |_| {
            kinds
                .admits(LOCKED, 20, 510)
                .then(|| kinds.claim(LOCKED, 510))
        };
        assert_eq!((0..4).map_while(take).count(), 3);
    }

    #[test]
    fn one_slow_call_does_not_stop_its_kind_while_another_is_stuck() {
        let mut kinds = with_other_in_use();
        kinds.arrive(Kind::Site(3), 0);
        for (kind, count, sight) in [(LOCKED, 8, Sight::Blocked), (OTHER, 1, Sight::Working)] {
            for _ in 0..count {
                let mut claim = kinds.claim(kind, 1);
                kinds.review(&mut claim, Some(1), Some(sight), 500);
            }
        }
        assert!(kinds.admits(OTHER, 10, 500) && !kinds.admits(LOCKED, 10, 500));
    }

    #[test]
    fn a_statement_s_own_first_call_is_no_other_kind() {
        assert_eq!(pile_up(&mut Kinds::default(), || LOCKED).len(), 10);
    }

    #[test]
    fn text_that_is_new_each_time_is_one_kind_and_the_table_is_bounded() {
        let (mut kinds, mut count) = (with_other_in_use(), 2);
        let mut unique = || {
            count += 1;
            Kind::Statement(count)
        };
        assert_eq!(pile_up(&mut kinds, &mut unique).len(), 9);
        for _ in 0..100_000 {
            kinds.arrive(unique(), 0);
        }
        assert!(kinds.records.len() <= 2 * MAX_KINDS);
        let of = Kind::of_statement;
        assert_eq!(
            of("SELECT 1 FROM t WHERE a = 'x'"),
            of("SELECT 22 FROM t WHERE a = 'yy'")
        );
        assert_ne!(of("SELECT 1 FROM t_1"), of("SELECT 1 FROM t_2"));
    }
}
