//! sqlx's three drivers, and the code that is the same for each but cannot be generic.

use std::{
    path::Path,
    task::{Context, Poll},
};

use futures_util::{StreamExt, TryStreamExt, future::BoxFuture, stream::BoxStream};
use self_cell::{MutBorrow, self_cell};
use sqlx::{AssertSqlSafe, Describe, Either, Executor, Row, SqlStr, error::DatabaseError};

use super::{
    driver::{Driver, Query, Running, Statements, Step},
    socket::Socket,
};
use crate::{
    cause::CauseKind,
    database::backend::{self, Dialect, FaultKind, Rows, Statement},
};

const NO_PATH: &str = "-\0";

macro_rules! statements {
    ($DB:ty, $Connection:ty) => {
        type Steps<'a> = BoxStream<'a, sqlx::Result<Step<$DB>>>;

        self_cell!(
            pub struct Owning {
                owner: MutBorrow<Box<Socket<$DB>>>,
                #[not_covariant]
                dependent: Steps,
            }
        );

        impl Running<$DB> for Owning {
            fn start(socket: Box<Socket<$DB>>, query: Query<$DB>) -> Self {
                Self::new(MutBorrow::new(socket), |socket| {
                    socket.borrow_mut().get_mut().fetch_many(query)
                })
            }

            fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<sqlx::Result<Step<$DB>>>> {
                self.with_dependent_mut(|_, steps| steps.poll_next_unpin(cx))
            }

            fn stop(self) -> Box<Socket<$DB>> {
                self.into_owner().into_inner()
            }
        }

        impl Statements for $DB {
            type Running = Owning;

            fn fetch_many(connection: &mut $Connection, query: Query<Self>) -> Steps<'_> {
                connection.fetch_many(query)
            }

            fn fetch_optional(
                connection: &mut $Connection,
                query: Query<Self>,
            ) -> BoxFuture<'_, sqlx::Result<Option<Self::Row>>> {
                connection.fetch_optional(query)
            }

            fn prepare<'e>(
                connection: &'e mut $Connection,
                sql: SqlStr,
                parameters: &'e [Self::TypeInfo],
            ) -> BoxFuture<'e, sqlx::Result<Self::Statement>> {
                connection.prepare_with(sql, parameters)
            }

            fn describe(
                connection: &mut $Connection,
                sql: SqlStr,
            ) -> BoxFuture<'_, sqlx::Result<Describe<Self>>> {
                connection.describe(sql)
            }

            fn ask<'e>(
                connection: &'e mut $Connection,
                sql: &str,
            ) -> BoxFuture<'e, sqlx::Result<Rows>> {
                // Unprepared results arrive as text, whatever their type.
                let texts = |row: Self::Row| {
                    let text = |index| row.try_get_unchecked(index).unwrap_or_default();
                    (0..row.len()).map(text).collect()
                };
                let rows = connection.fetch(AssertSqlSafe(sql.to_owned()));
                Box::pin(rows.map_ok(texts).try_collect())
            }
        }
    };
}

/// Implements `Driver::size`. The arguments show their buffer only to a value that is being
/// encoded, and take back one that fails.
#[cfg(any(feature = "postgres", feature = "mysql"))]
macro_rules! measure {
    ($DB:ty) => {
        struct Ruler<'a>(&'a std::cell::Cell<usize>);

        impl sqlx::Type<$DB> for Ruler<'_> {
            fn type_info() -> <$DB as sqlx::Database>::TypeInfo {
                <bool as sqlx::Type<$DB>>::type_info()
            }
        }

        impl sqlx::Encode<'_, $DB> for Ruler<'_> {
            fn encode_by_ref(
                &self,
                buffer: &mut <$DB as sqlx::Database>::ArgumentBuffer,
            ) -> Result<sqlx::encode::IsNull, sqlx::error::BoxDynError> {
                self.0.set(buffer.len());
                Err(Box::new(std::fmt::Error))
            }
        }

        fn measure(arguments: &mut <$DB as sqlx::Database>::Arguments) -> usize {
            let size = std::cell::Cell::new(0);
            let _ = sqlx::Arguments::add(arguments, Ruler(&size));
            size.get()
        }
    };
}

#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "postgres")]
mod postgres;
#[cfg(feature = "sqlite")]
mod sqlite;
