//! Pools made with deadpool.

mod adapted;
mod lease;
#[cfg(feature = "deadpool-postgres")]
mod postgres;

pub use adapted::{AdaptedConnection, AdaptedPool, DeadpoolAdapter};
pub use lease::LastUsed;
#[cfg(feature = "deadpool-postgres")]
pub use postgres::PgClient;
