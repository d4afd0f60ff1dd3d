//! The decisions. Nothing here does I/O, takes a lock or reads a clock: each rule is handed the time.

pub mod admission;
pub mod audit;
pub mod fate;
pub mod fault;
pub mod health;
pub mod hosts;
pub mod kinds;
pub mod lookup;
pub mod lost;
pub mod order;
pub mod queue;
#[cfg(test)]
mod recovery;
pub mod redact;
pub mod role;
pub mod session;
pub mod statement;
pub mod supply;
pub mod timing;
