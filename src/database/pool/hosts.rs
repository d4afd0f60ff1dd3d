//! Logs in to the right one of several hosts, and asks the others what they are.

use std::{
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::{
    sync::futures::Notified,
    time::{sleep, sleep_until, timeout, timeout_at},
};

use super::{
    Pool,
    connector::{Connector, hang_up},
    file::DatabaseFile,
};
use crate::{
    breaker::lock,
    cause::{Cause, CauseKind},
    circuit::Millis,
    database::{
        backend::{Connection, Purpose, fault_of},
        rules::{
            hosts::{Reply, Verdict},
            role::{Role, Standing, Target},
            timing::{HOST_WINDOW, INQUIRY_KEPT, OVERDUE, URGENT_SURVEY_GAP, Wakeup},
        },
        vitals::spawn,
    },
};

fn reply_to(cause: &Cause) -> Reply {
    if cause.kind().is_turned_away() {
        Reply::TurnedAway
    } else {
        Reply::Unreachable
    }
}

impl<C: Connection> Pool<C> {
    /// Has the monitor try the backend's new options. `former` is the index that each host had before.
    pub fn note_new_options(&self, former: &[Option<usize>]) {
        self.connector.rearrange_hosts(former);
        self.connector.revision.fetch_add(1, SeqCst);
        let mut state = lock(&self.state);
        state.login_failure = None;
        self.vitals.bell.notify_one();
    }
}

impl<C: Connection> Connector<C> {
    /// Says what sort of host to use. It comes before the first login.
    pub fn aim_at(&self, target: Target) {
        lock(&self.hosts).target = target;
    }

    pub fn checks_roles(&self) -> bool {
        lock(&self.hosts).checks_roles()
    }

    /// Ends when a host replies, the pool moves, or the list of hosts is replaced.
    pub fn next_news(&self) -> Notified<'_> {
        self.news.notified()
    }

    fn unsuitable(&self) -> Cause {
        let problem = match lock(&self.hosts).target {
            Target::Writer => "none of the pool's hosts is shown to be the primary",
            _ => "none of the pool's hosts is shown to match target_session_attrs",
        };
        Cause::new(CauseKind::NotAccepting, problem)
    }

    pub fn has_several_hosts(&self) -> bool {
        lock(&self.hosts).count() > 1
    }

    pub fn current_host(&self) -> usize {
        lock(&self.hosts).current
    }

    /// What a host says is of no use if this has changed since it was asked.
    fn layout(&self) -> u64 {
        lock(&self.hosts).layout
    }

    /// A login that began at an earlier revision says nothing against the present options.
    pub fn revision(&self) -> u64 {
        self.revision.load(SeqCst)
    }

    pub fn awaits_credentials(&self) -> bool {
        self.backend.awaits_credentials(self.current_host())
    }

    fn rearrange_hosts(&self, former: &[Option<usize>]) {
        self.file.store(
            self.backend
                .file()
                .map(|path| DatabaseFile::new(&path).into()),
        );
        lock(&self.kept).clear();
        let mut hosts = lock(&self.hosts);
        if hosts.target == Target::Writer {
            hosts.target = Target::usual(self.vitals.is_replica());
        }
        hosts.rearrange(former);
        drop(hosts);
        self.news.notify_waiters();
    }

    /// Logs in to the present host. Where roles are checked, it fails unless that host is of the sort
    /// wanted, and also if the pool moves meanwhile.
    pub async fn log_in(self: &Arc<Self>, purpose: Purpose) -> Result<C, Cause> {
        if !self.checks_roles() {
            return self.connect(0, purpose).await;
        }
        let (host, layout, is_untried) = {
            let mut hosts = lock(&self.hosts);
            (
                hosts.current,
                hosts.layout,
                hosts.note_attempt(self.vitals.now()),
            )
        };
        if is_untried {
            self.survey();
        }
        let reached = tokio::select! {
            biased;
            reached = self.reach(host, purpose) => reached,
            () = self.until_left(host), if is_untried => return Err(self.unsuitable()),
        };
        if layout != self.layout() {
            return Err(self.unsuitable());
        }
        let reply = reached
            .as_ref()
            .map_or_else(reply_to, |(_, role)| Reply::Role(role.clone()));
        if matches!(&reply, Reply::Role(role) if !is_untried && lock(&self.hosts).is_news(role)) {
            self.survey();
        }
        self.note_reply(host, Some(reply));
        let verdict = self
            .await_verdict(
                host,
                reached.as_ref().ok().map(|(_, role)| role),
                is_untried,
            )
            .await;
        let (connection, role) = reached?;
        if verdict != Verdict::Use {
            spawn(hang_up(connection));
            return Err(self.unsuitable());
        }
        if role.standing == Standing::ReadOnly {
            self.vitals.note_read_only();
        }
        Ok(connection)
    }

    /// Moves on from a host that has never answered, as for a health check no monitor would.
    async fn until_left(&self, host: usize) {
        loop {
            let (news, mut wakeup) = (self.news.notified(), Wakeup::new(self.vitals.now()));
            self.reconsider(None, &mut wakeup);
            match wakeup.at {
                _ if self.current_host() != host => return,
                Some(at) => _ = timeout_at(self.vitals.instant_of(at), news).await,
                None => news.await,
            }
        }
    }

    async fn await_verdict(&self, host: usize, role: Option<&Role>, is_untried: bool) -> Verdict {
        let since = self.vitals.now();
        loop {
            let (news, mut wakeup) = (self.news.notified(), Wakeup::new(self.vitals.now()));
            let verdict = match (lock(&self.hosts), role) {
                (hosts, _) if hosts.current != host => Verdict::Refuse,
                (mut hosts, Some(role)) => hosts.judge(role, since, &mut wakeup),
                // At start-up, a dead first host is no failure while another may yet answer.
                (hosts, None) if is_untried && hosts.awaits_replies(since, &mut wakeup) => {
                    Verdict::Wait
                }
                (_, None) => Verdict::Refuse,
            };
            let (Verdict::Wait, Some(at)) = (verdict, wakeup.at) else {
                return verdict;
            };
            tokio::select! { biased; () = news => {}, () = sleep_until(self.vitals.instant_of(at)) => {} }
        }
    }

    async fn reach(&self, host: usize, purpose: Purpose) -> Result<(C, Role), Cause> {
        if let Some(kept) = (purpose == Purpose::Probe)
            .then(|| lock(&self.kept).remove(&host))
            .flatten()
        {
            return Ok(kept);
        }
        let mut connection = self.connect(host, purpose).await?;
        let role = role(&mut connection).await?;
        Ok((connection, role))
    }

    /// Asks another host for its role. A slow login is kept for the first probe there.
    async fn inquire(self: &Arc<Self>, host: usize) -> Result<Role, Cause> {
        let (asked_at, layout) = (self.vitals.now(), self.layout());
        let mut connection = self.connect(host, Purpose::Probe).await?;
        let role = role(&mut connection).await?;
        if layout != self.layout() {
            return Err(self.unsuitable());
        }
        let took = self.vitals.now() - asked_at;
        lock(&self.hosts).note_time(host, took);
        if took < OVERDUE {
            spawn(hang_up(connection));
            return Ok(role);
        }
        lock(&self.kept).insert(host, (connection, role.clone()));
        let connector = self.clone();
        spawn(async move {
            sleep(INQUIRY_KEPT).await;
            let unused = lock(&connector.kept).remove(&host);
            if let Some((connection, _)) = unused {
                hang_up(connection).await;
            }
        });
        Ok(role)
    }

    /// Asks each other host for its role, in the background.
    pub fn survey(self: &Arc<Self>) {
        let blocks_hosts = C::DIALECT.is_some_and(|dialect| dialect.blocks_hosts);
        let others = lock(&self.hosts).survey(self.vitals.now());
        for (host, timeouts) in others {
            // Where abandoned logins count against this client, they become ever rarer.
            let factor = if blocks_hosts {
                1 << timeouts.min(16)
            } else {
                1
            };
            let limit = self.backend.limits().connect_timeout.saturating_mul(factor);
            let mut inquiry = Inquiry {
                connector: self.clone(),
                host,
                layout: self.layout(),
                reply: None,
            };
            spawn(async move { inquiry.run(limit).await });
        }
    }

    /// Asks again where a question hangs, since a login that a silence has caught may never end.
    pub fn hedge(self: &Arc<Self>) {
        let blocks_hosts = C::DIALECT.is_some_and(|dialect| dialect.blocks_hosts);
        let hosts = lock(&self.hosts).hedge(blocks_hosts, self.vitals.now());
        for (host, limit) in hosts {
            let (connector, limit) = (self.clone(), Duration::from_millis(limit));
            spawn(async move {
                if let Ok(Ok(role)) = timeout(limit, connector.inquire(host)).await {
                    connector.note_reply(host, Some(Reply::Role(role)));
                }
            });
        }
    }

    /// Notes what a host has said. `None` if it ran out of time.
    pub fn note_reply(&self, host: usize, reply: Option<Reply>) {
        let mut wakeup = Wakeup::new(self.vitals.now());
        lock(&self.hosts).note_reply(host, reply, wakeup.now);
        self.reconsider(None, &mut wakeup);
        self.news.notify_waiters();
        self.vitals.bell.notify_one();
    }

    /// Moves to another host if there is reason to.
    pub fn reconsider(&self, down_at: Option<Millis>, wakeup: &mut Wakeup) {
        let mut hosts = lock(&self.hosts);
        if hosts.count() > 1 && hosts.reconsider(down_at, wakeup) {
            // This is under the lock, so that no login to the new host has the old epoch.
            self.vitals.end_epoch();
            let host = hosts.current;
            drop(hosts);
            tracing::warn!(target: "db_circuit_breaker", service = self.vitals.breaker.name(), host, "moved to another host");
            self.news.notify_waiters();
        }
    }
}

/// A question to one host. It is noted as ended when this is dropped, even with its runtime.
struct Inquiry<C: Connection> {
    connector: Arc<Connector<C>>,
    host: usize,
    layout: u64,
    reply: Option<Reply>,
}

impl<C: Connection> Inquiry<C> {
    async fn run(&mut self, limit: Duration) {
        let ask = async {
            for _ in 0..HOST_WINDOW / URGENT_SURVEY_GAP {
                match self.connector.inquire(self.host).await {
                    Ok(role) => return self.reply = Some(Reply::Role(role)),
                    // A full server may be the primary, and may have room in a moment.
                    Err(cause) if cause.kind() == CauseKind::TooManyConnections => {
                        self.reply = Some(Reply::TurnedAway);
                        sleep(Duration::from_millis(URGENT_SURVEY_GAP)).await;
                    }
                    Err(cause) => return self.reply = Some(reply_to(&cause)),
                }
            }
        };
        let _ = timeout(limit, ask).await;
    }
}

impl<C: Connection> Drop for Inquiry<C> {
    fn drop(&mut self) {
        if self.layout == self.connector.layout() {
            self.connector.note_reply(self.host, self.reply.take());
        }
    }
}

/// Asks the server what it is. One that cannot tell is taken to be writable.
pub async fn role<C: Connection>(connection: &mut C) -> Result<Role, Cause> {
    if let Some(server) = C::DIALECT.and_then(|dialect| dialect.server.as_ref()) {
        for sql in server.role {
            match connection
                .ask(sql)
                .await
                .map_err(|error| fault_of::<C>(&error))
            {
                Ok(rows) => {
                    if let Some(role) = (server.read_role)(&rows) {
                        return Ok(role);
                    }
                }
                Err(fault) if !fault.is_answer() => return Err(fault.cause),
                Err(_) => {}
            }
        }
    }
    Ok(Role {
        standing: Standing::Writable,
        timeline: None,
        server: String::new(),
    })
}
