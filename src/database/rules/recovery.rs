//! Random loads that a plain queue serves whole must be served whole again after a stall.

use std::{collections::BTreeMap, ops::Range};

use fastrand::Rng;

use super::{
    kinds::{Claim, Kind},
    lookup::Sight,
    queue::{Queue, Request, Ticket, Turn},
    timing::TICK,
};
use crate::circuit::Millis;

const SIZE: usize = 10;
const STEP: Millis = 4;
const STALL: Range<Millis> = 8_000..10_500;
const END: Millis = 40_000;

/// Callers of one kind.
#[derive(Clone, Copy, Debug)]
struct Group {
    takes: Millis,
    patience: Millis,
    source: Source,
    /// The share who leave at some earlier time, for reasons of their own.
    cancelling: f64,
}

#[derive(Clone, Copy, Debug)]
enum Source {
    /// This many call again as soon as their last call has ended.
    Loop(usize),
    /// One comes this often on average.
    Every(Millis),
}

fn group(takes: Millis, patience: Millis, source: Source) -> Group {
    Group {
        takes,
        patience,
        source,
        cancelling: 0.0,
    }
}

fn random_load(rng: &mut Rng) -> Vec<Group> {
    let mut load = Vec::from_iter((0..rng.usize(2..=3)).map(|_| {
        let takes = rng.choice([4, 12, 40, 100, 300, 600]).unwrap();
        let patience = rng.choice([500, 1_000, 2_000, 30_000]).unwrap();
        let source = match rng.bool() {
            true => Source::Loop(rng.usize(2..30)),
            false => Source::Every((takes * rng.u64(2..20) / 8).max(2 * STEP)),
        };
        group(takes, patience.max(3 * takes), source)
    }));
    let exports = rng.usize(0..8).saturating_sub(2);
    load.push(group(8_000, END, Source::Loop(exports)));
    load
}

#[derive(Clone, Copy, Debug)]
struct Call {
    group: usize,
    arrived: Millis,
    patience: Millis,
}

struct Lease {
    /// `None` once its caller has left.
    call: Option<Call>,
    claim: Claim,
    ends: Millis,
}

struct Model<'a> {
    load: &'a [Group],
    stalls: &'a [Range<Millis>],
    /// It is the control, which serves strictly in order.
    is_plain: bool,
    rng: Rng,
    queue: Queue<u64>,
    /// By the order of their arrival.
    waiting: BTreeMap<u64, (Ticket, Call)>,
    calls: u64,
    leases: Vec<Lease>,
    /// The group of each call that has just ended.
    ended: Vec<usize>,
    give_ups: Vec<Millis>,
}

impl Model<'_> {
    fn arrive(&mut self, group: usize, now: Millis) {
        let request = Request {
            kind: self.queue.kinds.arrive(Kind::Statement(group as u64), now),
            deadline: None,
            is_background: false,
        };
        self.calls += 1;
        let ticket = self.queue.push(request, self.calls, now);
        let Group {
            patience,
            cancelling,
            ..
        } = self.load[group];
        let cancels = cancelling > 0.0 && self.rng.f64() < cancelling;
        let call = Call {
            group,
            patience: if cancels {
                self.rng.u64(..patience)
            } else {
                patience
            },
            arrived: now,
        };
        self.waiting.insert(self.calls, (ticket, call));
    }

    fn leave(&mut self, now: Millis) {
        let is_late = |call: &Call| now >= call.arrived + call.patience;
        let mut leavers = Vec::new();
        for (_, (ticket, call)) in self.waiting.extract_if(.., |_, (_, call)| is_late(call)) {
            self.queue.give_up(ticket, now);
            leavers.push(call);
        }
        for lease in &mut self.leases {
            if let Some(call) = lease.call.take_if(|call| is_late(call)) {
                if lease.claim.since > call.arrived.midpoint(now) {
                    self.queue.note_late_give_up(now - call.arrived, now);
                }
                leavers.push(call);
            }
        }
        let has_stayed = |call: &&Call| call.patience == self.load[call.group].patience;
        self.give_ups
            .extend(leavers.iter().filter(has_stayed).map(|_| now));
        self.ended.extend(leavers.iter().map(|call| call.group));
    }

    fn next(&mut self, now: Millis) -> Option<(Call, Claim)> {
        if self.is_plain {
            let (_, (ticket, call)) = self.waiting.pop_first()?;
            self.queue.give_up(ticket, now);
            return Some((call, self.queue.kinds.claim(Kind::Nobody, now)));
        }
        let Turn::Serve(id, claim) = self.queue.next(now)? else {
            unreachable!("no call has a deadline")
        };
        Some((self.waiting.remove(&id)?.1, claim))
    }

    fn step(&mut self, now: Millis) {
        let returning = std::mem::take(&mut self.ended);
        for (group, &Group { source, .. }) in self.load.iter().enumerate() {
            let count = match source {
                Source::Loop(count) if now == STEP => count,
                Source::Loop(_) => returning.iter().filter(|&&it| it == group).count(),
                Source::Every(gap) => (self.rng.u64(..gap) < STEP).into(),
            };
            (0..count).for_each(|_| self.arrive(group, now));
        }
        self.leave(now);
        let is_stalled = self.stalls.iter().any(|stall| stall.contains(&now));
        let has_ended = |lease: &mut Lease| now >= lease.ends && !is_stalled;
        for lease in self.leases.extract_if(.., has_ended) {
            self.queue.kinds.release(&lease.claim, true, now);
            self.ended.extend(lease.call.map(|call| call.group));
        }
        for Lease { claim, .. } in self.leases.iter_mut().filter(|_| now.is_multiple_of(TICK)) {
            let sight = (now > claim.since + 400).then_some(Sight::Working);
            (self.queue.kinds).review(claim, Some(claim.since), sight, now);
        }
        while self.leases.len() < SIZE
            && let Some((call, claim)) = self.next(now)
        {
            let takes = self.load[call.group].takes;
            let ends = now + self.rng.u64(takes * 3 / 4..=takes * 5 / 4);
            self.leases.push(Lease {
                call: Some(call),
                claim,
                ends,
            });
        }
    }
}

/// When each caller timed out.
fn give_ups(load: &[Group], stalls: &[Range<Millis>], is_plain: bool, seed: u64) -> Vec<Millis> {
    let mut model = Model {
        load,
        stalls,
        is_plain,
        rng: Rng::with_seed(seed),
        queue: Queue::new(SIZE),
        waiting: BTreeMap::new(),
        calls: 0,
        leases: Vec::new(),
        ended: Vec::new(),
        give_ups: Vec::new(),
    };
    (1..END / STEP).for_each(|step| model.step(step * STEP));
    model.give_ups
}

#[test]
fn no_stall_leaves_the_queue_failing_a_load_that_a_plain_one_serves() {
    let mut compared = 0;
    // The last few mix quick and slow callers who loop, which is the hardest case.
    for seed in (0..50).chain([284, 460, 558, 580, 584]) {
        let load = random_load(&mut Rng::with_seed(seed));
        let is_near_stall = |at: &Millis| (STALL.start..STALL.end + 3_000).contains(at);
        if give_ups(&load, &[STALL], true, seed)
            .iter()
            .all(is_near_stall)
        {
            compared += 1;
            let last = give_ups(&load, &[STALL], false, seed).pop();
            assert!(
                last < Some(END - 5_000),
                "seed {seed}: {last:?} in {load:?}"
            );
        }
    }
    assert!(compared >= 30, "{compared}");
}

#[test]
fn neither_cheap_calls_nor_dear_ones_are_starved_by_workers_in_a_loop() {
    for (worker, visitor, gap, exports) in [
        (300, 4, 10, 0),
        (300, 4, 10, 3),
        (40, 400, 125, 1),
        (40, 400, 250, 6),
    ] {
        let load = [
            group(worker, END, Source::Loop(16)),
            group(visitor, 1_200, Source::Every(gap)),
            group(8_000, END, Source::Loop(exports)),
        ];
        let late = |is_plain| {
            let give_ups = give_ups(&load, &[STALL], is_plain, 0);
            give_ups.iter().filter(|&&at| at > END / 2).count()
        };
        assert!(late(false) <= late(true) + 5, "{} in {load:?}", late(false));
    }
}

#[test]
fn callers_who_cancel_do_not_make_the_others_time_out() {
    for (takes, patience, callers, cancelling) in [
        (200, 2_000, 60, 0.15),
        (300, 5_000, 100, 0.15),
        (400, 4_000, 50, 0.3),
    ] {
        let load = [Group {
            cancelling,
            ..group(takes, patience, Source::Loop(callers))
        }];
        let timeouts = |is_plain| give_ups(&load, &[], is_plain, 0).len();
        assert_eq!(timeouts(true), 0, "{load:?}");
        // A few who cancel together in their statements look like an overload for a moment.
        assert!(timeouts(false) < 10, "{} in {load:?}", timeouts(false));
    }
}

#[test]
fn a_run_of_stalls_takes_no_longer_to_get_over_than_one() {
    let stalls = [2_000, 12_000, 22_000].map(|start| start..start + 2_500);
    for load in [
        &[group(200, 2_000, Source::Loop(60))][..],
        &[
            group(400, 2_000, Source::Every(64)),
            group(40, END, Source::Loop(12)),
        ],
    ] {
        let last = give_ups(load, &stalls, false, 0).pop();
        assert!(last < Some(32_000), "{last:?} in {load:?}");
    }
}
