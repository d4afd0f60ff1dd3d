//! The levels of one transaction. SeaORM's nested transactions do not borrow the one around them, so
//! they can end in any order.

/// One transaction, or one that is nested in it. No two have the same number, so a rollback cannot
/// meet a savepoint that an earlier one has left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(u64);

impl Level {
    pub const OUTERMOST: Self = Self(0);

    pub fn savepoint(self) -> String {
        format!("SAVEPOINT sea_orm_{}", self.0)
    }
}

/// A level whose savepoint is on the server.
#[derive(Debug)]
struct Entry {
    level: Level,
    parent: Option<Level>,
    /// It waits to be released until the levels that were begun after it have ended.
    is_committed: bool,
    /// A level beside it has run a statement since, which a rollback would undo too.
    covers_others: bool,
}

impl Entry {
    fn new(level: Level, parent: Option<Level>) -> Self {
        Self {
            level,
            parent,
            is_committed: false,
            covers_others: false,
        }
    }
}

#[derive(Debug)]
pub struct Savepoints {
    /// Oldest first.
    open: Vec<Entry>,
    /// The outermost level that was given up and is not yet rolled back on the server.
    to_undo: Option<Level>,
    latest: Level,
}

impl Savepoints {
    pub fn new() -> Self {
        Self {
            open: vec![Entry::new(Level::OUTERMOST, None)],
            to_undo: None,
            latest: Level::OUTERMOST,
        }
    }

    pub fn new_level(&mut self) -> Level {
        self.latest.0 += 1;
        self.latest
    }

    /// Notes that the server has set the level's savepoint.
    pub fn enter(&mut self, level: Level, parent: Level) {
        self.open.push(Entry::new(level, Some(parent)));
    }

    fn position(&self, level: Level) -> Option<usize> {
        (self.open.iter()).rposition(|entry| entry.level == level && !entry.is_committed)
    }

    /// Notes a statement at this level, and says whether the level is still open.
    pub fn use_level(&mut self, level: Level) -> bool {
        let Some(index) = self.position(level) else {
            return false;
        };
        let (earlier, later) = self.open.split_at_mut(index + 1);
        let mut ancestor = Some(level);
        for entry in earlier.iter_mut().rev() {
            match ancestor == Some(entry.level) {
                true => ancestor = entry.parent,
                false => entry.covers_others = true,
            }
        }
        let mut descendants = Vec::new();
        for entry in later {
            let is_family = |parent| parent == level || descendants.contains(&parent);
            match entry.parent.is_some_and(is_family) {
                true => descendants.push(entry.level),
                false => entry.covers_others = true,
            }
        }
        true
    }

    pub fn has_open_child(&self, level: Level) -> bool {
        (self.open.iter()).any(|entry| entry.parent == Some(level) && !entry.is_committed)
    }

    /// The savepoint that committing this level releases, unless a later level is still open.
    pub fn to_release(&self, level: Level) -> Option<Level> {
        let has_ended = |entry: &&Entry| entry.is_committed || entry.level == level;
        let ended = self.open.iter().rev().take_while(has_ended);
        ended.last().map(|entry| entry.level)
    }

    pub fn note_committed(&mut self, level: Level) {
        if let Some(index) = self.position(level) {
            self.open[index].is_committed = true;
        }
        while self.open.pop_if(|entry| entry.is_committed).is_some() {}
    }

    /// Ends the level and those after it, and has their work rolled back ahead of the next statement.
    /// If that would take a part of another level's work with it, the whole transaction goes.
    pub fn give_up(&mut self, level: Level) {
        if let Some(index) = self.position(level) {
            let index = if self.open[index].covers_others {
                0
            } else {
                index
            };
            self.to_undo = Some(self.open[index].level);
            self.open.truncate(index);
        }
    }

    pub fn to_undo(&self) -> Option<Level> {
        self.to_undo
    }

    pub fn note_undone(&mut self, level: Level) {
        self.to_undo.take_if(|pending| *pending == level);
    }
}
