//! Makes connections. It holds no handle on the pool, so a login that hangs keeps no pool alive.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
};

use arc_swap::ArcSwapOption;
use rustc_hash::FxHashMap;
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
    time::timeout,
};

use super::{file::DatabaseFile, pooler::PoolerTest, runtimes::Runtimes};
use crate::{
    breaker::lock,
    cause::{Cause, CauseKind},
    circuit::{Millis, millis},
    database::{
        backend::{Backend, Connection, Limits, Purpose, fault_of, is_local, probe},
        engine::{Identity, value},
        rules::{
            hosts::Hosts,
            lookup::SessionId,
            lost::Servers,
            role::{Role, Target},
            timing::{GOODBYE, TRUSTED_IDLE},
        },
        vitals::{Vitals, spawn},
    },
};

/// A connection, and what is known of it from one lease to the next.
pub struct Pooled<C> {
    pub connection: C,
    pub session: Option<Arc<SessionId>>,
    pub epoch: u64,
    pub expires: Millis,
    pub answered_at: Millis,
    /// When a caller last had it. A check does not count.
    pub used_at: Millis,
    /// The count of lost connections when it was last known to work.
    pub vetted: u64,
    /// It may be all that keeps an in-memory database alive.
    pub is_in_memory: bool,
    /// A socket ends with the runtime that opened it, and so does the task at the other end of the sender.
    runtime: Option<(Handle, oneshot::Sender<()>)>,
}

impl<C: Connection> Pooled<C> {
    fn new(connection: C, epoch: u64, vetted: u64, now: Millis) -> Box<Self> {
        Box::new(Self {
            connection,
            session: None,
            epoch,
            expires: Millis::MAX,
            answered_at: now,
            used_at: now,
            vetted,
            is_in_memory: false,
            runtime: None,
        })
    }

    pub fn is_usable(&self, vitals: &Vitals, now: Millis) -> bool {
        let has_runtime = self
            .runtime
            .as_ref()
            .is_none_or(|(_, task)| !task.is_closed());
        self.is_in_memory || (self.epoch == vitals.epoch() && now < self.expires && has_runtime)
    }

    /// Whether it may be used without a check.
    pub fn is_trusted(&self, vitals: &Vitals, now: Millis) -> bool {
        is_local::<C>() || is_trusted((self.answered_at, self.vetted), vitals, now)
    }
}

fn is_trusted((answered_at, vetted): (Millis, u64), vitals: &Vitals, now: Millis) -> bool {
    now <= answered_at + TRUSTED_IDLE && vetted == vitals.losses()
}

pub async fn hang_up(connection: impl Connection) {
    // Past the limit, dropping it closes it all the same.
    let _ = timeout(GOODBYE, connection.close()).await;
}

/// Why an opening brought no connection.
pub enum Miss {
    Login(Cause),
    /// The connection that was checked does not work.
    Check {
        vetted: u64,
    },
}

pub struct Connector<C: Connection> {
    pub backend: Box<dyn Backend<Connection = C>>,
    /// The backend is a pool, and keeps its own idle connections.
    pub is_lender: bool,
    pub vitals: Arc<Vitals>,
    pub(super) hosts: Mutex<Hosts>,
    /// The slow logins that have just asked other hosts for their role.
    pub(super) kept: Mutex<FxHashMap<usize, (C, Role)>>,
    /// Counts the times that the application has replaced the options for logins.
    pub(super) revision: AtomicU64,
    /// Rung when a host replies, and when the pool moves.
    pub(super) news: Notify,
    pub(super) pooler_test: PoolerTest,
    pub(super) servers: Mutex<Servers>,
    has_autocommit: AtomicBool,
    pub(super) runtimes: Runtimes,
    pub(super) file: ArcSwapOption<DatabaseFile>,
    /// When each of the lender's connections last answered, which its pool does not tell.
    returned: Mutex<FxHashMap<u64, (Millis, u64)>>,
}

impl<C: Connection> Connector<C> {
    pub fn new(backend: impl Backend<Connection = C>, vitals: Arc<Vitals>) -> Arc<Self> {
        Arc::new(Self {
            is_lender: backend.status().is_some(),
            hosts: Mutex::new(Hosts::new(
                backend.limits().hosts,
                Target::usual(vitals.is_replica()),
            )),
            file: ArcSwapOption::from_pointee(backend.file().map(|path| DatabaseFile::new(&path))),
            backend: Box::new(backend),
            vitals,
            kept: Mutex::default(),
            revision: 0.into(),
            news: Notify::new(),
            pooler_test: PoolerTest::default(),
            servers: Mutex::default(),
            has_autocommit: false.into(),
            runtimes: Runtimes::default(),
            returned: Mutex::default(),
        })
    }

    #[inline]
    pub(super) fn has_file_moved(&self) -> bool {
        is_local::<C>()
            && self
                .file
                .load()
                .as_ref()
                .is_some_and(|file| file.has_moved())
    }

    fn require_file(&self) -> Result<(), Cause> {
        match is_local::<C>()
            && self
                .file
                .load()
                .as_ref()
                .is_some_and(|file| file.has_left_its_log())
        {
            true => Err(Cause::new(
                CauseKind::Unreachable,
                "the database file has gone; put it back, or delete its -wal file to start anew",
            )),
            false => Ok(()),
        }
    }

    /// Makes a connection for this crate's own pool, from a probe's login if there is one.
    pub(super) async fn open(
        self: &Arc<Self>,
        login: Option<C>,
        limits: Limits,
    ) -> Result<Box<Pooled<C>>, Cause> {
        let (vitals, epoch) = (&self.vitals, self.vitals.epoch());
        self.require_file()?;
        let mut connection = match login {
            Some(connection) => connection,
            None => self.log_in(Purpose::Calls).await?,
        };
        let session = self
            .identify(&mut connection, limits.stops_abandoned)
            .await?
            .session;
        let is_in_memory = is_in_memory(&mut connection).await;
        self.backend.set_up(&mut connection).await?;
        self.require_autocommit(&mut connection).await?;
        // The login may have created the file, which is the one to keep an eye on from now on.
        if self.has_file_moved() {
            vitals.end_epoch();
        }
        let mut pooled = Pooled::new(connection, epoch, vitals.losses(), vitals.now());
        // Connections that were opened together must not all expire together.
        let lifetime = limits
            .max_lifetime
            .map(|most| millis(most.mul_f64(0.8 + 0.2 * fastrand::f64())));
        pooled.expires = lifetime.map_or(Millis::MAX, |lifetime| pooled.answered_at + lifetime);
        (pooled.session, pooled.is_in_memory) = (session.map(Arc::new), is_in_memory);
        if !is_local::<C>() {
            let (sender, receiver) = oneshot::channel();
            spawn(async { drop(receiver.await) });
            pooled.runtime = Some((Handle::current(), sender));
        }
        Ok(pooled)
    }

    /// Without it, a statement would be acknowledged although a later caller can still roll it back.
    /// A lender does not say which of its connections are new, so only its first is asked.
    async fn require_autocommit(&self, connection: &mut C) -> Result<(), Cause> {
        let sql = C::DIALECT.and_then(|dialect| dialect.autocommit);
        let Some(sql) = sql.filter(|_| !self.has_autocommit.load(Relaxed)) else {
            return Ok(());
        };
        match connection.ask(sql).await.map_err(|e| fault_of::<C>(&e)) {
            Ok(rows) if value(&rows) == Some("0") => Err(Cause::new(
                CauseKind::Misconfigured,
                "sessions start with autocommit off; run `SET autocommit = 1` in after_connect",
            )),
            Err(fault) if !fault.is_answer() => Err(fault.cause),
            _ => {
                self.has_autocommit.store(self.is_lender, Relaxed);
                Ok(())
            }
        }
    }

    /// Learns whose session this is, and whether a pooler stands in between.
    async fn identify(
        self: &Arc<Self>,
        connection: &mut C,
        may_mark: bool,
    ) -> Result<Identity, Cause> {
        let Some(server) = C::DIALECT.and_then(|dialect| dialect.server.as_ref()) else {
            return Ok(Identity::default());
        };
        let asked_at = self.vitals.now();
        let identity = match connection
            .ask(&(server.identify)(may_mark))
            .await
            .map_err(|e| fault_of::<C>(&e))
        {
            Ok(rows) => (server.read_identity)(&rows),
            Err(fault) if !fault.is_answer() => return Err(fault.cause),
            // A server that only speaks the protocol may lack the functions.
            Err(_) => Identity::default(),
        };
        self.vitals.answered.note(self.vitals.now());
        if let Some(server) = &identity.server {
            lock(&self.servers).note_login(server, asked_at, self.vitals.now());
        }
        self.examine_pooler_once(identity.is_behind_pooler).await;
        Ok(identity)
    }

    pub(super) async fn check(&self, mut pooled: Box<Pooled<C>>) -> Result<Box<Pooled<C>>, Miss> {
        // A quick reply can be read although nothing polls the socket's runtime, and a slow one cannot.
        if let Some((runtime, _)) = &pooled.runtime
            && runtime.id() != Handle::current().id()
        {
            let _ = runtime.spawn(async {}).await;
        }
        if probe(&mut pooled.connection, Purpose::Calls).await.is_err() && !pooled.is_in_memory {
            return Err(Miss::Check {
                vetted: pooled.vetted,
            });
        }
        (pooled.answered_at, pooled.vetted) = (self.vitals.now(), self.vitals.losses());
        self.vitals.answered.note(pooled.answered_at);
        Ok(pooled)
    }

    /// Takes a connection from the backend's own pool.
    pub(super) async fn borrow(self: &Arc<Self>, must_check: bool) -> Result<Box<Pooled<C>>, Miss> {
        let (vitals, epoch) = (&self.vitals, self.vitals.epoch());
        self.require_file().map_err(Miss::Login)?;
        let mut connection = self.backend.get().await.map_err(Miss::Login)?;
        if is_local::<C>() {
            self.file.load().iter().for_each(|file| file.note_login());
        }
        self.require_autocommit(&mut connection)
            .await
            .map_err(Miss::Login)?;
        let is_doubtful = |key| {
            let returned = lock(&self.returned).get(&key).copied();
            !returned.is_some_and(|returned| is_trusted(returned, vitals, vitals.now()))
        };
        let must_check = must_check || connection.key().is_some_and(is_doubtful);
        if self.pooler_test.awaits_first_login::<C>() {
            let identify = Box::pin(self.identify(&mut connection, false));
            identify.await.map_err(|_| Miss::Check {
                vetted: vitals.losses(),
            })?;
        }
        let pooled = Pooled::new(connection, epoch, vitals.losses(), vitals.now());
        if must_check {
            Box::pin(self.check(pooled)).await
        } else {
            Ok(pooled)
        }
    }

    pub(super) fn note_returned(&self, pooled: &Pooled<C>) {
        let Some(key) = pooled.connection.key() else {
            return;
        };
        let mut returned = lock(&self.returned);
        // Sweeping in place of growing keeps it as small as the set of connections in use.
        if returned.len() == returned.capacity() && !returned.contains_key(&key) {
            returned.retain(|_, &mut other| is_trusted(other, &self.vitals, pooled.answered_at));
        }
        returned.insert(key, (pooled.answered_at, pooled.vetted));
    }
}

/// Whether closing the connection may destroy the database.
pub async fn is_in_memory<C: Connection>(connection: &mut C) -> bool {
    match C::DIALECT.and_then(|dialect| dialect.in_memory.as_ref()) {
        Some(in_memory) => connection
            .ask(in_memory.test)
            .await
            .is_ok_and(|rows| value(&rows) == Some("1")),
        None => false,
    }
}
