//! Finds out whether a pooler lets one client run a statement that another has prepared.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use tokio::{sync::Mutex, time::timeout};

use super::connector::{Connector, hang_up};
use crate::{
    circuit::Millis,
    database::{
        backend::{Connection, FaultKind, Purpose},
        engine::Names,
        rules::timing::{POOLER_TEST_GAP, POOLER_TEST_LIMIT},
        vitals::spawn,
    },
};

/// A pooler may give each question to another session.
const LOOKS: usize = 4;

#[derive(Default)]
pub struct PoolerTest {
    is_done: AtomicBool,
    has_found_pooler: AtomicBool,
    /// When it last ran. It is locked while it runs.
    ran_at: Arc<Mutex<Option<Millis>>>,
}

impl PoolerTest {
    pub fn has_found_pooler(&self) -> bool {
        self.has_found_pooler.load(Relaxed)
    }

    /// Whether no connection has yet shown if there is a pooler.
    pub fn awaits_first_login<C: Connection>(&self) -> bool {
        C::DIALECT.is_some_and(|dialect| dialect.server.is_some()) && !self.is_done.load(Relaxed)
    }
}

fn names<C: Connection>() -> Option<&'static Names> {
    C::DIALECT?.server.as_ref()?.names.as_ref()
}

impl<C: Connection> Connector<C> {
    /// Runs the test ahead of the pool's first statement, if there is a pooler.
    pub(super) async fn examine_pooler_once(self: &Arc<Self>, is_behind_pooler: bool) {
        (self.pooler_test.has_found_pooler).store(is_behind_pooler, Relaxed);
        if is_behind_pooler && self.pooler_test.awaits_first_login::<C>() {
            let mut ran_at = self.pooler_test.ran_at.lock().await;
            if ran_at.is_none() {
                self.examine_pooler(&mut ran_at).await;
            }
        }
        self.pooler_test.is_done.store(true, Relaxed);
    }

    /// Runs it again in the background if a statement has given reason to, since a pooler can be
    /// reconfigured either way.
    pub fn review_pooler(self: &Arc<Self>, now: Millis) {
        if self.vitals.doubts_names.load(Relaxed)
            && let Ok(mut ran_at) = self.pooler_test.ran_at.clone().try_lock_owned()
            && ran_at.is_none_or(|at| now >= at + POOLER_TEST_GAP)
        {
            self.vitals.doubts_names.store(false, Relaxed);
            let connector = self.clone();
            spawn(async move { connector.examine_pooler(&mut ran_at).await });
        }
    }

    async fn examine_pooler(self: &Arc<Self>, ran_at: &mut Option<Millis>) {
        // A pooler with one session, which it never shares, leaves the second client waiting.
        if let Ok(Some(names_cross)) = timeout(POOLER_TEST_LIMIT, self.do_names_cross()).await {
            self.vitals.names_cross.store(names_cross, Relaxed);
        }
        *ran_at = Some(self.vitals.now());
    }

    /// One new client prepares a statement, and it and another then look for it. A busy pooler soon
    /// takes the first to a session that lacks it, and an idle one takes the second to the same session.
    async fn do_names_cross(self: &Arc<Self>) -> Option<bool> {
        let names = names::<C>()?;
        let mut writer = self.log_in(Purpose::Probe).await.ok()?;
        let mut reader = self.log_in(Purpose::Probe).await.ok()?;
        // A transaction stays on one session. A pooler that allows none closes the connection.
        let is_pinned = writer.ask("BEGIN").await.is_ok();
        if !is_pinned {
            writer = self.log_in(Purpose::Probe).await.ok()?;
        }
        let mut names_cross = match writer.prepare(names.marker).await {
            Err(error) if C::diagnose(&error) != Some(FaultKind::StatementName) => return None,
            prepared => prepared.is_err(),
        };
        let sees_any = async |client: &mut C| Some(!client.ask(names.any).await.ok()?.is_empty());
        // A pooler that keeps clients' statements apart gives them names of its own.
        let keeps_its_name = !names_cross && sees_any(&mut writer).await?;
        writer.ask("ROLLBACK").await.ok()?;
        for _ in 0..LOOKS {
            names_cross = names_cross
                || sees_any(&mut reader).await?
                || (keeps_its_name && !sees_any(&mut writer).await?);
        }
        let _ = writer.ask(names.remove_marker).await;
        tokio::join!(hang_up(writer), hang_up(reader));
        Some(names_cross)
    }
}
