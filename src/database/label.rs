//! What a call is called in the pool view, in logs and in its span. A call only copies a few bytes
//! here. They become text when somebody looks.

use std::panic::Location;

use tracing::Span;

use super::rules::redact::redact;
use crate::breaker::CircuitBreaker;

/// A place in the application's source.
pub type Site = &'static Location<'static>;

pub type Name = Excerpt<47>;

/// The first `N` bytes of a text, where `N` is under 256.
#[derive(Clone, Copy, Debug)]
pub struct Excerpt<const N: usize> {
    bytes: [u8; N],
    len: u8,
}

impl<const N: usize> Excerpt<N> {
    #[inline]
    pub fn of(text: &str) -> Self {
        let (mut bytes, len) = ([0; N], text.floor_char_boundary(N));
        bytes[..len].copy_from_slice(&text.as_bytes()[..len]);
        Self {
            bytes,
            len: len as u8,
        }
    }

    fn as_str(&self) -> &str {
        str::from_utf8(&self.bytes[..self.len.into()]).unwrap_or_default()
    }
}

/// The start of a statement, literals and all. It has no `Debug`, so that they cannot be printed.
#[derive(Clone, Copy)]
pub struct Sql {
    start: Excerpt<200>,
    is_whole: bool,
    is_postgres: bool,
}

impl Sql {
    #[inline]
    pub fn new(text: &str, is_postgres: bool) -> Self {
        let text = text.trim_ascii_start();
        let start = Excerpt::of(text);
        Self {
            is_whole: usize::from(start.len) == text.len(),
            start,
            is_postgres,
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Label {
    /// The method that was called.
    pub method: &'static str,
    /// The name that the handle was given.
    pub name: Option<Name>,
    pub site: Option<Site>,
}

impl Label {
    pub fn kind(&self, sql: Option<&Sql>) -> String {
        match (&self.name, sql) {
            (Some(name), _) => name.as_str().to_owned(),
            (None, Some(sql)) => {
                let shown = redact(sql.start.as_str(), sql.is_postgres);
                let is_marked = sql.is_whole || shown.ends_with('…');
                shown + if is_marked { "" } else { "…" }
            }
            (None, None) => self.method.to_owned(),
        }
    }

    pub fn site(&self) -> Option<String> {
        self.site.map(ToString::to_string)
    }

    #[inline]
    pub fn span(&self, breaker: &CircuitBreaker) -> Span {
        tracing::debug_span!(
            target: "db_circuit_breaker",
            "database call",
            service = breaker.name(),
            kind = self.name.as_ref().map_or(self.method, Name::as_str),
            site = self.site.map(tracing::field::display),
            statement = tracing::field::Empty,
        )
    }

    #[cold]
    pub fn note_unknown_outcome(&self, breaker: &CircuitBreaker, sql: Option<&Sql>) {
        breaker.note_unknown_outcome(&self.kind(sql), &self.site().unwrap_or_default());
    }
}

/// Adds a statement to its call's span, if anybody wants that.
#[inline]
pub fn record_statement(span: &Span, sql: &Sql) {
    if !span.is_disabled() {
        span.record("statement", Label::default().kind(Some(sql)));
    }
}
