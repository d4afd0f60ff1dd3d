//! Asks the application for the options of each login, without letting it hold the pool up.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use tokio::time::{Instant, timeout};

use super::{
    connection::Sqlx,
    driver::{Engine, Options, host},
};
use crate::{
    breaker::lock,
    cause::{Cause, CauseKind},
    database::{
        backend::Purpose,
        rules::timing::{CREDENTIALS_PATIENCE, CREDENTIALS_SHARED},
        vitals::spawn,
    },
    error::BoxError,
};

pub type Callback<DB> =
    Arc<dyn Fn(Options<DB>) -> BoxFuture<'static, Result<Options<DB>, BoxError>> + Send + Sync>;

/// One run of the callback.
type Renewal<DB> = Shared<BoxFuture<'static, Result<Arc<Options<DB>>, Cause>>>;

/// The callback, and how long it may take.
pub type Issuer<DB> = (Callback<DB>, Duration);

/// When the callback was asked, and what it gave.
type Issued<DB> = (Instant, Arc<Options<DB>>);

/// How to log in to one host.
pub struct Login<DB: Engine> {
    configured: Options<DB>,
    issuer: Option<Issuer<DB>>,
    issued: Arc<Mutex<Option<Issued<DB>>>>,
    renewal: Mutex<Option<(Instant, Renewal<DB>)>>,
    /// The logins that are under way.
    logins: Headcount,
    /// Those of them that are waiting for the server.
    at_server: Headcount,
}

#[derive(Default)]
struct Headcount(Arc<()>);

impl Headcount {
    /// Counts one more until the result is dropped.
    fn enter(&self) -> Arc<()> {
        self.0.clone()
    }

    fn is_zero(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }
}

impl<DB: Engine> Login<DB> {
    pub fn new(configured: Options<DB>, issuer: Option<Issuer<DB>>) -> Self {
        Self {
            configured,
            issuer,
            issued: Arc::default(),
            renewal: Mutex::default(),
            logins: Headcount::default(),
            at_server: Headcount::default(),
        }
    }

    pub fn address(&self) -> String {
        host::<DB>(&self.configured)
    }

    fn issued(&self) -> Option<Arc<Options<DB>>> {
        Some(lock(&self.issued).as_ref()?.1.clone())
    }

    /// The latest options that are known.
    pub fn options(&self) -> Options<DB> {
        self.issued().as_deref().unwrap_or(&self.configured).clone()
    }

    /// Runs the callback in a task of its own, since a probe may be dropped before it ends.
    fn renew(&self) -> Option<Renewal<DB>> {
        let (callback, limit) = self.issuer.clone()?;
        let (mut latest, now) = (lock(&self.renewal), Instant::now());
        if let Some((began, renewal)) = &*latest
            && renewal.peek().is_none()
            && now < *began + CREDENTIALS_SHARED
        {
            return Some(renewal.clone());
        }
        let (configured, issued) = (self.configured.clone(), self.issued.clone());
        let renewal = async move {
            let host = host::<DB>(&configured);
            let ask = AssertUnwindSafe(async move { callback(configured).await }).catch_unwind();
            // Its error or its panic may quote a secret, so neither is passed on.
            let problem = match timeout(limit, ask).await {
                Ok(Ok(Ok(options))) => {
                    let (options, mut issued) = (Arc::new(options), lock(&issued));
                    if issued.as_ref().is_none_or(|(asked, _)| *asked <= now) {
                        *issued = Some((now, options.clone()));
                    }
                    return Ok(options);
                }
                Ok(Ok(Err(_))) => "failed",
                Ok(Err(_)) => "panicked",
                Err(_) => "timed out",
            };
            tracing::warn!(target: "db_circuit_breaker", host, "the credentials callback {problem}");
            Err(Cause::of_hook(
                CauseKind::LoginRejected,
                format_args!("{host}: the credentials callback {problem}"),
            ))
        };
        let renewal = renewal.boxed().shared();
        *latest = Some((now, renewal.clone()));
        spawn(renewal.clone().map(drop));
        Some(renewal)
    }

    /// Brings [`options`](Self::options) up to date. It waits long only if there is nothing to go on.
    pub async fn refresh(&self) {
        if let Some(renewal) = self.renew() {
            let patience = self.issued().map(|_| CREDENTIALS_PATIENCE);
            let _ = timeout(patience.unwrap_or(Duration::MAX), renewal).await;
        }
    }

    pub fn awaits_callback(&self) -> bool {
        !self.logins.is_zero() && self.at_server.is_zero()
    }

    pub async fn connect(&self, purpose: Purpose) -> Result<Sqlx<DB>, Cause> {
        let Some(renewal) = self.renew() else {
            return Sqlx::connect(&self.configured, purpose).await;
        };
        let _login = self.logins.enter();
        let log_in = async |options: Arc<Options<DB>>| {
            let _at_server = self.at_server.enter();
            Sqlx::connect(&*options, purpose).await
        };
        // What the callback gave before usually outlasts its trouble.
        if let Some(earlier) = self.issued()
            && !matches!(
                timeout(CREDENTIALS_PATIENCE, renewal.clone()).await,
                Ok(Ok(_))
            )
        {
            match log_in(earlier).await {
                Err(cause) if cause.kind() == CauseKind::LoginRejected => {}
                result => return result,
            }
        }
        log_in(renewal.await?).await
    }
}
