//! The callback that gives each login its password.

use std::sync::Mutex;

use sqlx::{MySql, Postgres, postgres::PgConnectOptions};
use support::server::USER;

use crate::{prelude::*, telemetry::Log};

#[derive(Clone, Copy, Debug)]
enum Mood {
    Well,
    Fails,
    Panics,
    Hangs,
    Slow,
    Crawls,
}

/// Holds the password, as a secret store does.
#[derive(Clone)]
pub struct Vault {
    state: Arc<Mutex<(String, Mood)>>,
    calls: Arc<AtomicUsize>,
}

impl Vault {
    pub fn new() -> Self {
        Self {
            state: Arc::new(Mutex::new((PASSWORD.to_owned(), Mood::Well))),
            calls: Arc::default(),
        }
    }

    fn turn(&self, mood: Mood) {
        self.state.lock().unwrap().1 = mood;
    }

    pub fn rotate(&self, server: &Server, password: &str) {
        server.psql(&format!(
            "SET password_encryption = md5; ALTER ROLE {USER} PASSWORD '{password}'"
        ));
        self.state.lock().unwrap().0 = password.to_owned();
    }

    async fn password(self) -> Result<String, BoxError> {
        self.calls.fetch_add(1, SeqCst);
        let (password, mood) = self.state.lock().unwrap().clone();
        match mood {
            Mood::Well => {}
            Mood::Fails => return Err(format!("cannot use {password}").into()),
            Mood::Panics => std::panic::resume_unwind(Box::new(password)),
            Mood::Hangs => std::future::pending().await,
            Mood::Slow => pause(1_200).await,
            Mood::Crawls => pause(3_500).await,
        }
        Ok(password)
    }

    /// The URL's own password is made useless.
    pub fn builder(&self, url: &str) -> GuardedPoolBuilder<Postgres> {
        let vault = self.clone();
        GuardedPool::<Postgres>::builder(url.replace(PASSWORD, "none")).credentials(
            move |options: PgConnectOptions| {
                let password = vault.clone().password();
                async move { Ok(options.password(&password.await?)) }
            },
        )
    }
}

pub fn end_sessions(server: &Server) {
    server.psql(&format!(
        "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE usename = '{USER}'"
    ));
}

async fn session(db: &GuardedPool<Postgres>) -> sqlx::Result<i32> {
    let sql = "SELECT pg_backend_pid() FROM pg_sleep(0.05)";
    sqlx::query_scalar(sql).fetch_one(db).await
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn calls_and_probes_log_in_with_a_rotated_password() {
    let (server, vault) = (Server::postgres(), Vault::new());
    let rig = Rig::on(kinds::postgres, Some(&server)).await;
    let db = vault.builder(&rig.url()).connect().await.unwrap();
    let control = sqlx::PgPool::connect(&rig.url()).await.unwrap();

    vault.rotate(&server, "second");
    drop(sqlx::Acquire::begin(&db).await.unwrap());
    let sessions = join_all((0..8).map(|_| session(&db))).await;
    assert!(sessions.iter().all(Result::is_ok), "{sessions:?}");
    assert!(db.status().size > 1);

    rig.proxy().go_down();
    eventually("it opens", async || {
        session(&db).await.is_err() && db.state() == Open
    })
    .await;
    vault.turn(Mood::Slow);
    vault.rotate(&server, "third");
    rig.proxy().heal();
    eventually("probes alone close it", async || db.state() == Closed).await;
    session(&db).await.unwrap();
    assert!(sqlx::raw_sql("SELECT 1").execute(&control).await.is_err());
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_probe_that_crosses_a_rotation_does_not_keep_the_circuit_open() {
    let (server, vault) = (Server::postgres(), Vault::new());
    let rig = Rig::on(kinds::postgres, Some(&server)).await;
    let db = vault.builder(&rig.url()).connect().await.unwrap();
    rig.proxy().go_down();
    eventually("it opens", async || {
        session(&db).await.is_err() && db.state() == Open
    })
    .await;
    server.psql(&format!("ALTER ROLE {USER} PASSWORD 'second'"));
    vault.turn(Mood::Slow);
    let asked = vault.calls.load(SeqCst);
    eventually("it has read the old password", async || {
        vault.calls.load(SeqCst) > asked
    })
    .await;
    vault.state.lock().unwrap().0 = "second".to_owned();
    rig.proxy().heal();
    eventually("probes alone close it", async || db.state() == Closed).await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_callback_in_trouble_costs_no_call_and_shows_no_secret() {
    if !is_alone("credentials::a_callback_in_trouble_costs_no_call_and_shows_no_secret") {
        return;
    }
    let (server, log) = (Server::postgres(), Log::start());
    let rig = Rig::on(kinds::postgres, Some(&server)).await;
    for mood in [Mood::Fails, Mood::Panics, Mood::Hangs] {
        let vault = Vault::new();
        vault.rotate(&server, "hunter2");
        let builder = || vault.builder(&rig.url()).connect_timeout(ms(3_000));
        let db = builder().connect().await.unwrap();
        let first = session(&db).await.unwrap();
        vault.turn(mood);
        eventually("the pool grows on the last password", async || {
            let sessions = join_all((0..4).map(|_| session(&db))).await;
            let sessions: Vec<_> = sessions.into_iter().map(Result::unwrap).collect();
            sessions.iter().any(|&other| other != first)
        })
        .await;

        vault.rotate(&server, "hunter2b");
        for _ in 0..8 {
            let sessions = join_all((0..10).map(|_| session(&db))).await;
            assert!(sessions.iter().all(Result::is_ok), "{mood:?}: {sessions:?}");
        }
        assert_eq!(db.metrics().opened, 0, "{mood:?}");

        let error = builder().connect().await.unwrap_err();
        let shown = format!("{error} {error:?} {db:?} {:?}", db.health());
        assert!(!shown.contains("hunter2"), "{shown}");
        assert!(
            matches!(mood, Mood::Hangs) || shown.contains("credentials callback"),
            "{shown}"
        );
    }
    let text = log.text();
    assert!(
        text.contains("credentials callback panicked") && !text.contains("hunter2"),
        "{text}"
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn logins_that_overlap_share_one_call() {
    let (rig, vault) = (Rig::new(kinds::postgres).await, Vault::new());
    vault.turn(Mood::Slow);
    let db = vault.builder(&rig.url()).build().unwrap();
    let sessions = join_all((0..10).map(|_| session(&db))).await;
    assert!(sessions.iter().all(Result::is_ok), "{sessions:?}");
    assert!(vault.calls.load(SeqCst) <= 3);
}

#[tokio::test]
async fn mysql_takes_its_password_from_the_callback() {
    let rig = Rig::new(kinds::mysql).await;
    GuardedPool::<MySql>::builder(rig.url().replace(PASSWORD, "none"))
        .credentials(|options| async move { Ok(options.password(PASSWORD)) })
        .connect()
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn callers_wait_out_a_callback_that_fails_for_a_while() {
    let (rig, vault) = (Rig::new(kinds::postgres).await, Vault::new());
    vault.turn(Mood::Fails);
    let db = vault.builder(&rig.url()).build().unwrap();
    let error = session(&db.deadline(ms(1_000))).await.unwrap_err();
    assert!(error.to_string().contains("callback failed"), "{error}");
    let (sessions, ()) = tokio::join!(join_all((0..20).map(|_| session(&db))), async {
        pause(2_500).await;
        vault.turn(Mood::Well);
    });
    assert!(sessions.iter().all(Result::is_ok), "{sessions:?}");
    assert_eq!(db.metrics().opened, 0);
    assert!(vault.calls.load(SeqCst) < 60);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_slow_callback_is_no_silent_database_and_hides_none() {
    let (server, vault) = (Server::postgres(), Vault::new());
    let rig = Rig::on(kinds::postgres, Some(&server)).await;
    let db = vault.builder(&rig.url()).connect().await.unwrap();
    let bare = sqlx::PgPool::connect_lazy(&rig.url()).unwrap();
    session(&db).await.unwrap();
    vault.rotate(&server, "second");
    vault.turn(Mood::Crawls);
    db.evict();
    let control = async {
        let password = vault.clone().password().await.unwrap();
        bare.set_connect_options((*bare.connect_options()).clone().password(&password));
        sqlx::raw_sql("SELECT 1").execute(&bare).await
    };
    let (sessions, control) = tokio::join!(join_all((0..5).map(|_| session(&db))), control);
    control.unwrap();
    assert!(sessions.iter().all(Result::is_ok), "{sessions:?}");
    assert_eq!(db.metrics().opened, 0);

    rig.proxy().go_silent();
    eventually("real silence opens it", async || {
        session(&db.deadline(ms(500))).await.is_err() && db.state() == Open
    })
    .await;
}
