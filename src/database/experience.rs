//! What a pool learns from its transactions, so that later ones take only the precautions they need.

use std::sync::{
    Mutex,
    atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
};

use rustc_hash::FxHashMap;

use super::{
    label::Site,
    rules::session::{Sent, Session, Witness},
};
use crate::breaker::lock;

const MOST_DECLINED_RECEIPTS: u32 = 20;

/// The most that a call site's transactions have done.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Habit {
    StaysWatched,
    /// They use the driver's own connection, or a statement that no precaution can go ahead of.
    GoesUnseen,
    /// They have also ended the transaction early, as DDL does.
    CommitsUnseen,
}

#[derive(Debug, Default)]
pub struct Experience {
    /// On MySQL some habits need precautions at a transaction's start, which are too slow to take for all.
    habits: Mutex<FxHashMap<Site, Habit>>,
    /// How many receipts in a row the server has declined to give.
    declined_receipts: AtomicU32,
    got_last_receipt: AtomicBool,
}

impl Experience {
    /// A server that lacks the functions declines every time. A cancel or a timeout does so once.
    pub fn expects_receipts(&self) -> bool {
        self.declined_receipts.load(Relaxed) < MOST_DECLINED_RECEIPTS
    }

    /// If so, the next needs no savepoint to fall back on.
    pub fn got_last_receipt(&self) -> bool {
        self.got_last_receipt.load(Relaxed)
    }

    pub fn note_receipt(&self, is_given: bool) {
        self.got_last_receipt.store(is_given, Relaxed);
        if is_given {
            self.declined_receipts.store(0, Relaxed);
        } else {
            self.declined_receipts.fetch_add(1, Relaxed);
        }
    }

    pub fn habit(&self, site: Site) -> Habit {
        let known = lock(&self.habits).get(site).copied();
        known.unwrap_or(Habit::CommitsUnseen)
    }

    pub fn note(&self, site: Site, session: &Session) {
        if !session.traits.commits_implicitly || session.sent == Sent::Nothing {
            return;
        }
        let habit = match session.witness {
            _ if session.sent != Sent::Unseen && !session.has_looked_back => Habit::StaysWatched,
            Witness::Absent => Habit::CommitsUnseen,
            Witness::Due | Witness::Set => Habit::GoesUnseen,
        };
        let mut habits = lock(&self.habits);
        let known = habits.entry(site).or_insert(habit);
        *known = habit.max(*known);
    }
}
