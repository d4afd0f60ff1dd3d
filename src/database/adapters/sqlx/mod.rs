//! sqlx connections, from the application's own pool or the built-in one.

mod builder;
mod built_in;
mod carrier;
mod close_event;
mod companion;
mod connection;
#[cfg(feature = "postgres")]
mod copy;
mod credentials;
mod driver;
mod drivers;
mod executor;
mod held;
mod hooks;
mod hosts;
mod lent;
mod nested;
mod options;
mod socket;
mod stand_in;
mod url;
mod user_pool;

#[cfg(all(feature = "store", any(feature = "postgres", feature = "sqlite")))]
pub use self::url::parse_url;
pub use builder::GuardedPoolBuilder;
pub use built_in::{BuiltIn, GuardedPool};
pub use close_event::CloseEvent;
#[cfg(all(
    feature = "sea-orm",
    any(feature = "postgres", feature = "mysql", feature = "sqlite")
))]
pub use connection::Sqlx;
pub use driver::Engine;
pub use executor::Conn;
pub use held::{PoolConnection, RawConnection, Transaction};
pub use nested::NestedTransaction;
pub use options::PoolOptions;
