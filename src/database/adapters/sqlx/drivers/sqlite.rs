use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use sqlx::sqlite::{Sqlite, SqliteConnectOptions, SqliteConnection, SqliteError};

use super::{super::driver::Switches, *};

/// Virtual machine steps between looks at the stop switch: well under a millisecond.
const STEPS_PER_LOOK: i32 = 10_000;

statements!(Sqlite, SqliteConnection);

#[async_trait]
impl Driver for Sqlite {
    const DIALECT: &'static Dialect = Dialect::SQLITE;
    const NOTHING: Option<&'static str> = Some("");

    fn interpret(error: &dyn DatabaseError) -> Option<(FaultKind, CauseKind)> {
        let code = error
            .try_downcast_ref::<SqliteError>()?
            .code()?
            .parse()
            .ok()?;
        Some((backend::sqlite_fault(code), backend::sqlite_refusal(code)))
    }

    // The driver skips the rest of a batch once nobody reads its results.
    fn must_finish(statement: &Statement) -> bool {
        !statement.is_single
    }

    async fn install_switches(
        connection: &mut SqliteConnection,
    ) -> sqlx::Result<Option<Arc<Switches>>> {
        let (switches, mut handle) = (Arc::<Switches>::default(), connection.lock_handle().await?);
        let (for_progress, for_commits) = (switches.clone(), switches.clone());
        handle.set_progress_handler(STEPS_PER_LOOK, move || !for_progress.stop.load(Relaxed));
        handle.set_commit_hook(move || !for_commits.bar_commits.load(Relaxed));
        Ok(Some(switches))
    }

    fn probe_options(options: &SqliteConnectOptions) -> SqliteConnectOptions {
        options
            .clone()
            .create_if_missing(false)
            .busy_timeout(Duration::ZERO)
            .optimize_on_close(false, None)
    }

    fn dead_end() -> SqliteConnectOptions {
        SqliteConnectOptions::new().filename(NO_PATH)
    }

    fn address(options: &SqliteConnectOptions) -> Either<&Path, (&str, u16)> {
        Either::Left(options.get_filename())
    }
}
