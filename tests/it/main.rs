//! Every test that goes through the public API, in one binary.

/// Makes a test of a scenario for each kind of pool listed, or for each in a named group.
macro_rules! on_each {
    (all: $($scenario:ident),+) => {
        on_each!([postgres, postgres_sqlx, postgres_deadpool, mysql, mysql_sqlx, sqlite, sqlite_sqlx]: $($scenario),+);
    };
    (networked: $($scenario:ident),+) => {
        on_each!([postgres, postgres_sqlx, postgres_deadpool, mysql, mysql_sqlx]: $($scenario),+);
    };
    (postgres: $($scenario:ident),+) => {
        on_each!([postgres, postgres_sqlx, postgres_deadpool]: $($scenario),+);
    };
    ($kinds:tt: $($scenario:ident),+) => {
        $(on_each!(@one $scenario $kinds);)+
    };
    (@one $scenario:ident [$($kind:ident),+]) => {
        mod $scenario {
            $(
                #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
                async fn $kind() {
                    super::$scenario($crate::kinds::$kind).await;
                }
            )+
        }
    };
}

#[allow(non_upper_case_globals, reason = "they double as test names")]
mod kinds {
    use support::rig::{Engine, Kind, Pool};

    pub const postgres: Kind = Kind(Engine::Postgres, Pool::BuiltIn);
    pub const postgres_sqlx: Kind = Kind(Engine::Postgres, Pool::Sqlx);
    pub const postgres_deadpool: Kind = Kind(Engine::Postgres, Pool::Deadpool);
    pub const mysql: Kind = Kind(Engine::MySql, Pool::BuiltIn);
    pub const mysql_sqlx: Kind = Kind(Engine::MySql, Pool::Sqlx);
    pub const sqlite: Kind = Kind(Engine::Sqlite, Pool::BuiltIn);
    pub const sqlite_sqlx: Kind = Kind(Engine::Sqlite, Pool::Sqlx);
}

mod prelude {
    pub use std::{
        assert_matches,
        sync::{
            Arc,
            atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
        },
        time::{Duration, Instant},
    };

    pub use db_circuit_breaker::{CircuitBreakerConfig as Config, CircuitState::*, *};
    pub use futures_util::future::join_all;

    pub use support::{
        eventually, free_port, http, ms, pause,
        proxy::Trap,
        rig::{Db, Engine, How, Kind, Pool, Reply, Rig, Step},
        serve,
        server::{PASSWORD, Server},
    };

    pub(crate) use crate::kinds;

    /// The database preset, with a 1 s deadline, a 2 s recovery timeout and no riding out.
    pub fn brisk() -> Config {
        Config {
            deadline: Some(ms(1_000)),
            recovery_timeout: ms(2_000),
            ride_through: None,
            ..Config::for_database()
        }
    }

    /// For a test in which the database stays well: a busy machine must not make a probe time out.
    pub fn unhurried(config: Config) -> Config {
        Config {
            probe_timeout: Some(ms(3_000)),
            ..config
        }
    }

    pub fn breaker_error<T: std::fmt::Debug, E: std::fmt::Debug>(
        result: Result<T, Error<E>>,
    ) -> BreakerError {
        match result {
            Err(Error::Breaker(error)) => error,
            other => panic!("expected a breaker's error, got {other:?}"),
        }
    }

    pub fn cause_kind<T: std::fmt::Debug, E: std::fmt::Debug>(
        result: Result<T, Error<E>>,
    ) -> CauseKind {
        let error = breaker_error(result);
        error
            .cause()
            .unwrap_or_else(|| panic!("{error} has no cause"))
            .kind()
    }

    /// True in a child process that runs only `test`; in the parent, runs that and checks it.
    pub fn is_alone(test: &str) -> bool {
        if std::env::var_os("TEST_IS_ALONE").is_some() {
            return true;
        }
        let output = std::process::Command::new(std::env::current_exe().unwrap())
            .args(["--exact", test])
            .env("TEST_IS_ALONE", "1")
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        assert!(text.contains("1 passed"), "{text}");
        false
    }

    /// Fails calls until the breaker opens.
    pub fn trip(breaker: &CircuitBreaker) {
        while let Ok(permit) = breaker.admit() {
            permit.failure("down");
        }
    }

    pub async fn json(response: reqwest::Response) -> serde_json::Value {
        serde_json::from_str(&response.text().await.unwrap()).unwrap()
    }

    pub fn served(replies: &[Reply]) -> usize {
        replies.iter().flatten().count()
    }

    #[track_caller]
    pub fn assert_all_served(replies: &[Reply]) {
        let first = replies.iter().find(|reply| reply.is_err());
        assert!(
            first.is_none(),
            "{} of {}: {first:?}",
            served(replies),
            replies.len()
        );
    }

    /// Runs `call`, and drops it after this long, as a caller who leaves does.
    pub async fn leave_after(millis: u64, call: impl Future<Output = Reply>) -> Reply {
        let ended = tokio::time::timeout(ms(millis), call).await;
        ended.unwrap_or_else(|left| Err(Error::Call(left.into())))
    }

    /// Starts `call` every `gap` ms, `count` times, whether or not earlier ones have ended.
    pub async fn traffic<T: Send + 'static, F>(
        count: usize,
        gap: u64,
        call: impl Fn(usize) -> F,
    ) -> Vec<T>
    where
        F: Future<Output = T> + Send + 'static,
    {
        let mut calls = Vec::new();
        for index in 0..count {
            calls.push(tokio::spawn(call(index)));
            pause(gap).await;
        }
        join_all(calls)
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect()
    }
}

mod abandoned;
mod actix;
mod agreement;
mod alerts;
mod bank;
mod before_acquire;
mod breaker;
mod browser;
mod built_in_pool;
mod bulkheads;
mod bystanders;
mod classification;
mod command;
mod companion;
mod connections;
mod credentials;
mod dashboard;
mod diesel_pool;
mod differential;
mod examples;
mod failover;
mod fallbacks;
mod fault_proxy;
mod fleet;
mod grafana;
mod grpc;
mod health;
mod history;
mod hosts;
mod http_client;
mod idioms;
mod layer;
mod lending;
mod libpq;
mod logins;
mod logs;
mod lost;
mod manager;
mod manual;
mod memory;
mod mysql_hosts;
mod neighbours;
mod no_new_connections;
mod out_of_step;
mod outages;
mod overload;
mod pgbouncer;
mod pipelined;
mod pool_changes;
mod pool_view;
mod processes;
mod proof;
mod questions;
mod read_only;
mod replicas;
mod retries;
mod ride_through;
mod runtimes;
mod sea_orm_pool;
mod sessions;
mod settings;
mod silent_loss;
mod sqlite;
mod stand_in;
mod stores;
mod telemetry;
mod tls;
mod transactions;
mod unseen;
mod urls;
