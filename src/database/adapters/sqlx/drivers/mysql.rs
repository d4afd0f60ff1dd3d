use sqlx::mysql::{
    MySql, MySqlArguments, MySqlConnectOptions, MySqlConnection, MySqlDatabaseError,
};

use super::*;

statements!(MySql, MySqlConnection);
measure!(MySql);

impl Driver for MySql {
    const DIALECT: &'static Dialect = Dialect::MYSQL;
    const NOTHING: Option<&'static str> = Some("DO 0");

    fn interpret(error: &dyn DatabaseError) -> Option<(FaultKind, CauseKind)> {
        let number = error.try_downcast_ref::<MySqlDatabaseError>()?.number();
        Some((backend::mysql_fault(number), backend::mysql_refusal(number)))
    }

    // The driver loses its place if it is dropped inside a packet or a prepare.
    fn must_finish(_: &Statement) -> bool {
        true
    }

    fn size(arguments: &mut MySqlArguments) -> usize {
        measure(arguments)
    }

    fn row_size(row: &Self::Row) -> usize {
        let bytes = |index| row.try_get_unchecked::<Option<&[u8]>, _>(index).ok()?;
        (0..row.len()).filter_map(bytes).map(<[u8]>::len).sum()
    }

    fn dead_end() -> MySqlConnectOptions {
        MySqlConnectOptions::new().socket(NO_PATH)
    }

    fn address(options: &MySqlConnectOptions) -> Either<&Path, (&str, u16)> {
        Either::Right((options.get_host(), options.get_port()))
    }
}
