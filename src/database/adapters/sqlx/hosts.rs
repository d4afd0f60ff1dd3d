//! The servers of a built-in pool, and how to log in to each.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::{
    built_in::GuardedPool,
    connection::Sqlx,
    credentials::{Issuer, Login},
    driver::{Engine, Options},
};
use crate::{
    cause::Cause,
    database::backend::{Limits, Purpose},
};

pub struct Hosts<DB: Engine> {
    logins: ArcSwap<Vec<Arc<Login<DB>>>>,
    issuer: Option<Issuer<DB>>,
}

impl<DB: Engine> Hosts<DB> {
    pub fn new(hosts: Vec<Options<DB>>, issuer: Option<Issuer<DB>>) -> Self {
        let this = Self {
            logins: ArcSwap::default(),
            issuer,
        };
        this.replace(hosts);
        this
    }

    /// Returns the index that each host had before, if its address was in the list.
    fn replace(&self, hosts: impl IntoIterator<Item = Options<DB>>) -> Vec<Option<usize>> {
        let login = |options| Arc::new(Login::new(options, self.issuer.clone()));
        let logins = Arc::new(Vec::from_iter(hosts.into_iter().map(login)));
        let former = self.logins.swap(logins.clone());
        let former_index =
            |login: &Arc<Login<DB>>| former.iter().position(|it| it.address() == login.address());
        logins.iter().map(former_index).collect()
    }

    /// The list may have been replaced by a shorter one since the index was taken.
    pub fn login(&self, host: usize) -> Arc<Login<DB>> {
        let logins = self.logins.load();
        logins[host % logins.len()].clone()
    }

    pub fn has_callback(&self) -> bool {
        self.issuer.is_some()
    }

    pub fn options(&self, host: usize) -> Options<DB> {
        self.login(host).options()
    }

    pub async fn connect(&self, host: usize, purpose: Purpose) -> Result<Sqlx<DB>, Cause> {
        self.login(host).connect(purpose).await
    }

    /// The builder's limits, with what the hosts add to them.
    pub fn limits(&self, limits: Limits) -> Limits {
        Limits {
            hosts: self.logins.load().len(),
            ..limits
        }
    }
}

impl<DB: Engine> GuardedPool<DB> {
    /// The options for the host in use, with what the
    /// [`credentials`](crate::GuardedPoolBuilder::credentials) callback last gave for it.
    /// As with sqlx, their `Debug` shows the password.
    ///
    /// ```
    /// # #[cfg(feature = "postgres")] {
    /// # use db_circuit_breaker::GuardedPool;
    /// let db = GuardedPool::<sqlx::Postgres>::builder("postgres://localhost:5433,localhost:5434/shop").build()?;
    /// assert_eq!(db.connect_options().get_port(), 5433);
    /// # } Ok::<_, db_circuit_breaker::ConfigError>(())
    /// ```
    pub fn connect_options(&self) -> Arc<Options<DB>> {
        let host = self.connections().connector.current_host();
        Arc::new(self.pool().hosts().options(host))
    }

    /// Replaces the options for new connections and probes, as when a password is rotated.
    /// Connections that are open stay in use. The pool is left with this one host.
    ///
    /// If the circuit is open, the new options are probed at once, and callers wait for the result.
    pub fn set_connect_options(&self, options: Options<DB>) {
        self.set_failover_options(options, []);
    }

    /// Like [`set_connect_options`](Self::set_connect_options), for a pool with failover hosts. It stays on
    /// its present host if that is among them.
    pub fn set_failover_options(
        &self,
        first: Options<DB>,
        others: impl IntoIterator<Item = Options<DB>>,
    ) {
        let hosts = std::iter::once(first).chain(others);
        let former = self.pool().hosts().replace(hosts);
        self.all_connections()
            .for_each(|pool| pool.note_new_options(&former));
        self.update_companion();
    }
}
