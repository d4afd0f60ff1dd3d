//! Databases under a breaker. `docs/architecture.md` describes the layers, which are these modules
//! from the bottom up: `rules`, `engine`, `backend`, `label`, `vitals`, `tracker`, `pool`, `monitor`,
//! `release`, `watch`, `lease`, `vetting`, `acquire`, `experience`, `transaction`, `call`, `breaker`,
//! `guarded`, `replica`, `fallback_read`, `adapters`.
// Without an sqlx engine, the parts that only held connections need are unused.
#![cfg_attr(not(feature = "_sqlx"), allow(dead_code))]

mod acquire;
mod adapters;
pub mod backend;
mod breaker;
mod call;
mod call_error;
mod engine;
mod experience;
mod fallback_read;
mod guarded;
mod label;
mod lease;
mod monitor;
mod pool;
mod release;
mod replica;
mod rules;
mod tracker;
mod transaction;
mod vetting;
mod vitals;
mod watch;

#[cfg(feature = "diesel-postgres")]
pub use self::adapters::diesel::DieselConnection;
#[cfg(all(
    feature = "sea-orm",
    any(feature = "postgres", feature = "mysql", feature = "sqlite")
))]
pub use self::adapters::sea_orm::{SeaOrmConnection, SeaOrmEngine, SeaOrmTransaction};
#[cfg(all(feature = "store", any(feature = "postgres", feature = "sqlite")))]
pub(crate) use self::adapters::sqlx::parse_url;
#[cfg(feature = "_sqlx")]
pub use self::adapters::sqlx::{
    BuiltIn, CloseEvent, Conn, Engine, GuardedPool, GuardedPoolBuilder, NestedTransaction,
    PoolConnection, PoolOptions, RawConnection, Transaction,
};
#[cfg(feature = "deadpool-postgres")]
pub use self::adapters::tokio_postgres::{PgClient, Pipelined, PipelinedClient};
pub use self::{
    adapters::deadpool::{AdaptedConnection, AdaptedPool, DeadpoolAdapter},
    backend::{DatabasePool, PoolStatus},
    breaker::DatabaseCircuitBreaker,
    call_error::CallError,
    engine::Isolation,
    fallback_read::DatabaseRead,
    guarded::Guarded,
    lease::Lease,
    replica::Replica,
};
