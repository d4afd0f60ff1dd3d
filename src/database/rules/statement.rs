//! The little that SQL text is trusted for: the first word of what can only be one statement.

/// What a statement's first word says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// It selects, which does not rule out a write by a function or a `WITH`.
    Select,
    Write,
    /// It leaves the transaction alone, unless the engine commits implicitly.
    Utility,
    /// It begins or ends a transaction.
    Control,
    Unknown,
}

/// What the breaker is told of a statement that it watches.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Statement {
    pub(crate) verb: Verb,
    /// The server cannot take it for more than one statement.
    pub(crate) is_single: bool,
    pub(crate) is_named: bool,
    /// It may read what MySQL remembers of the previous statement, so nothing may come between them.
    pub(crate) looks_back: bool,
    pub(crate) size: usize,
}

impl Statement {
    /// Text that is sent as it is, and so may hold several statements if it has a semicolon anywhere.
    pub fn text(sql: &str) -> Self {
        let end = sql.trim_end_matches(|c: char| c == ';' || c.is_ascii_whitespace());
        let (statement, is_single) = (Self::prepared(sql), !end.contains(';'));
        Self {
            is_single,
            looks_back: statement.looks_back || (!is_single && looks_back(sql)),
            ..statement
        }
    }

    /// Text that the server prepares, and refuses if it is more than one statement.
    pub fn prepared(sql: &str) -> Self {
        let verb = verb(sql);
        Self {
            verb,
            // Nothing is ever sent ahead of the other two.
            looks_back: !matches!(verb, Verb::Select | Verb::Write) && looks_back(sql),
            is_single: true,
            is_named: false,
            size: sql.len(),
        }
    }

    /// A request that runs nothing, such as a prepare.
    pub fn inert() -> Self {
        Self::prepared("SELECT")
    }

    /// Says that the server keeps it under a name, which a pooler may mix up with another client's.
    #[must_use]
    pub fn named(self) -> Self {
        Self {
            is_named: true,
            ..self
        }
    }

    /// Adds the size of its arguments, so that a slow upload is not taken for a lost statement.
    #[must_use]
    pub fn with_arguments(self, bytes: usize) -> Self {
        Self {
            size: self.size.saturating_add(bytes),
            ..self
        }
    }

    /// Whether it can neither begin nor end a transaction.
    pub(crate) fn is_vouched(&self, commits_implicitly: bool) -> bool {
        self.is_single
            && match self.verb {
                Verb::Select | Verb::Write => true,
                Verb::Utility => !commits_implicitly,
                Verb::Control | Verb::Unknown => false,
            }
    }
}

/// A false match costs a round trip at the start of its call site's transactions.
fn looks_back(sql: &str) -> bool {
    const MOST_SEARCHED: usize = 4_096;
    let start = sql[..sql.floor_char_boundary(MOST_SEARCHED)].to_ascii_lowercase();
    let words = [
        "row_count",
        "found_rows",
        "warning_count",
        "error_count",
        "diagnostics",
    ];
    let mut names = start.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    names.any(|name| words.contains(&name))
}

fn verb(sql: &str) -> Verb {
    let (word, rest) = first_word(sql);
    let is = |words: &[&str]| words.iter().any(|known| known.eq_ignore_ascii_case(word));
    let names_savepoint = || {
        let (second, rest) = first_word(rest);
        [second, first_word(rest).0]
            .iter()
            .any(|word| word.eq_ignore_ascii_case("to"))
    };
    // MariaDB's `BEGIN NOT ATOMIC` starts a block.
    let starts_block = || first_word(rest).0.eq_ignore_ascii_case("not");
    if is(&["select", "with", "values", "table", "show", "explain"]) {
        Verb::Select
    } else if is(&["insert", "update", "delete", "merge", "replace"]) {
        Verb::Write
    } else if is(&[
        "set", "lock", "notify", "call", "do", "create", "alter", "drop", "truncate",
    ]) {
        Verb::Utility
    } else if is(&["begin", "start", "commit", "rollback", "end", "abort"])
        && !names_savepoint()
        && !starts_block()
    {
        Verb::Control
    } else {
        Verb::Unknown
    }
}

/// Splits off the first word. It is empty after a comment that the engines read differently.
pub fn first_word(mut sql: &str) -> (&str, &str) {
    loop {
        sql = sql.trim_start_matches(|c: char| c.is_ascii_whitespace() || c == '(');
        let after_comment = match sql.as_bytes() {
            // Only PostgreSQL ends a comment at a lone carriage return.
            [b'-', b'-', ..] => sql
                .split_once('\n')
                .filter(|(line, _)| !line.trim_end().contains('\r')),
            // MySQL runs what stands in `/*! */` and `/*M! */`.
            [b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..] => None,
            // Only PostgreSQL nests comments.
            [b'/', b'*', ..] => sql[2..]
                .split_once("*/")
                .filter(|(text, _)| !text.contains("/*") && !text.ends_with('/')),
            _ => {
                let in_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
                return sql.split_at(sql.bytes().take_while(in_word).count());
            }
        };
        sql = after_comment.map_or("", |(_, rest)| rest);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listed_first_word_of_a_single_statement_is_vouched_for() {
        for (sql, is_vouched) in [
            ("  -- why\r\n/* hint */ (SELECT 1);\n", true),
            ("Insert into t values (1)", true),
            ("INSERT INTO t VALUES ('a;b')", false),
            ("INSERT INTO t VALUES ($$it's$$); COMMIT", false),
            ("SET STATEMENT lock_wait_timeout = 5 FOR TRUNCATE s", false),
            ("/*! BEGIN */ SELECT 1", false),
            ("/* /* */ SELECT */ BEGIN", false),
            ("/* /*/ SELECT */ */ BEGIN", false),
            ("--\rBEGIN --\nSELECT", false),
            ("select_all: LOOP", false),
            ("é", false),
        ] {
            assert_eq!(Statement::text(sql).is_vouched(true), is_vouched, "{sql}");
        }
        assert!(Statement::prepared("INSERT INTO t VALUES ('a;b')").is_vouched(true));
        assert!(Statement::text("DROP TABLE t").is_vouched(false));
        for sql in ["ROLLBACK WORK /* why */ TO a", "rollback to\"a\""] {
            assert_eq!(verb(sql), Verb::Unknown, "{sql}");
        }
        assert_eq!(verb("start transaction"), Verb::Control);
    }
}
