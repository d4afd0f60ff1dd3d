use sqlx::postgres::{
    PgArguments, PgConnectOptions, PgConnection, PgDatabaseError, PgSeverity, Postgres,
};

use super::*;

statements!(Postgres, PgConnection);
measure!(Postgres);

impl Driver for Postgres {
    const DIALECT: &'static Dialect = Dialect::POSTGRES;
    // The driver takes an aborted transaction for none.
    const NOTHING: Option<&'static str> = None;
    const CAN_FALL_BEHIND: bool = true;

    fn interpret(error: &dyn DatabaseError) -> Option<(FaultKind, CauseKind)> {
        let error = error.try_downcast_ref::<PgDatabaseError>()?;
        let is_fatal = matches!(error.severity(), PgSeverity::Fatal | PgSeverity::Panic);
        Some((
            backend::postgres_fault(error.code(), is_fatal, error.routine().is_some()),
            backend::postgres_refusal(error.code(), error.message()),
        ))
    }

    fn must_finish(_: &Statement) -> bool {
        false
    }

    fn size(arguments: &mut PgArguments) -> usize {
        measure(arguments)
    }

    fn row_size(row: &Self::Row) -> usize {
        let value = |index| {
            row.try_get_raw(index)
                .ok()
                .filter(|value| !sqlx::ValueRef::is_null(value))
        };
        (0..row.len())
            .filter_map(|index| value(index)?.as_bytes().ok())
            .map(<[u8]>::len)
            .sum()
    }

    fn dead_end() -> PgConnectOptions {
        PgConnectOptions::new_without_pgpass().socket(NO_PATH)
    }

    fn address(options: &PgConnectOptions) -> Either<&Path, (&str, u16)> {
        Either::Right((options.get_host(), options.get_port()))
    }
}
