//! A cautious reading of SQL by each statement's first words. It never decides that something is
//! safe to repeat; a misreading costs an extra check of the connection.

bitflags::bitflags! {
    /// What a piece of SQL may do. Empty for a plain read.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Effects: u8 {
        const WRITES = 1;
        const BEGINS = 1 << 1;
        const ENDS = 1 << 2;
        /// Changes a setting or a savepoint.
        const SESSION = 1 << 3;
        /// Anything else, such as DDL or a procedure.
        const OTHER = 1 << 4;
        /// It looks like several statements. A semicolon in a string looks the same.
        const BATCH = 1 << 5;
    }
}

impl Effects {
    pub fn of(sql: &str) -> Self {
        let mut statements = sql.split(';').filter_map(|statement| {
            let (word, rest) = first_word(statement);
            (!word.is_empty() || !rest.is_empty()).then(|| Self::of_one(word, rest))
        });
        let first = statements.next().unwrap_or_default();
        statements.fold(first, |all, next| all | next | Self::BATCH)
    }

    fn of_one(word: &str, rest: &str) -> Self {
        let is = |words: &[&str]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
        let names_savepoint = || rest.split_ascii_whitespace().take(2).any(|w| w.eq_ignore_ascii_case("to"));
        if is(&["select", "with", "values", "table", "show", "explain"]) {
            Self::empty()
        } else if is(&["insert", "update", "delete", "merge", "replace"]) {
            Self::WRITES
        } else if is(&["set", "savepoint", "release"]) || (is(&["rollback"]) && names_savepoint()) {
            Self::SESSION
        } else if is(&["begin", "start"]) {
            Self::BEGINS
        } else if is(&["commit", "rollback", "end", "abort"]) {
            Self::ENDS
        } else {
            Self::OTHER
        }
    }

    /// Whether it cannot have opened a transaction.
    pub fn is_plain(self) -> bool {
        Self::WRITES.contains(self)
    }
}

/// Skips blanks, comments and opening brackets, and splits off the word that follows.
fn first_word(mut sql: &str) -> (&str, &str) {
    loop {
        sql = sql.trim_start_matches(|c: char| c.is_ascii_whitespace() || c == '(');
        let after_comment = match sql.as_bytes() {
            [b'-', b'-', ..] => sql.split_once('\n'),
            // MySQL runs what stands in `/*! */` and `/*M! */`.
            [b'/', b'*', next, ..] if !matches!(next, b'!' | b'M') => sql.split_once("*/"),
            _ => return sql.split_at(sql.bytes().take_while(u8::is_ascii_alphabetic).count()),
        };
        sql = after_comment.map_or("", |(_, rest)| rest);
    }
}

#[cfg(test)]
mod tests {
    use super::Effects as E;

    #[test]
    fn reads_what_each_statement_may_do() {
        for (sql, effects) in [
            ("  -- why\n/* hint */ (SELECT 1);\n", E::empty()),
            ("select 1; -- done", E::empty()),
            ("Insert into t values (1)", E::WRITES),
            ("start transaction", E::BEGINS),
            ("ROLLBACK WORK TO a", E::SESSION),
            ("ROLLBACK", E::ENDS),
            ("select 1; begin", E::BEGINS | E::BATCH),
            ("/*! BEGIN */", E::OTHER),
            ("CALL p()", E::OTHER),
            ("é", E::OTHER),
        ] {
            assert_eq!(E::of(sql), effects, "{sql}");
        }
    }
}
