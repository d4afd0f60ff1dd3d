//! The driver's connection, in whatever owns it.

use sqlx::{Database, pool::PoolConnection};

pub enum Socket<DB: Database> {
    Own(DB::Connection),
    Pooled(Detaching<DB>),
}

/// A connection of an `sqlx::Pool` that is closed on drop, and not returned.
pub struct Detaching<DB: Database>(Option<PoolConnection<DB>>);

impl<DB: Database> Drop for Detaching<DB> {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

const TAKEN: &str = "the connection is taken only with its socket";

impl<DB: Database> Socket<DB> {
    pub fn pooled(connection: PoolConnection<DB>) -> Self {
        Self::Pooled(Detaching(Some(connection)))
    }

    pub fn get(&self) -> &DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Pooled(pooled) => pooled.0.as_ref().expect(TAKEN),
        }
    }

    pub fn get_mut(&mut self) -> &mut DB::Connection {
        match self {
            Self::Own(connection) => connection,
            Self::Pooled(pooled) => pooled.0.as_mut().expect(TAKEN),
        }
    }

    pub fn into_pooled(self) -> Result<PoolConnection<DB>, DB::Connection> {
        match self {
            Self::Own(connection) => Err(connection),
            Self::Pooled(mut pooled) => Ok(pooled.0.take().expect(TAKEN)),
        }
    }
}
