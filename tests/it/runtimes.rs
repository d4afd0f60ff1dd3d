//! Runtimes that run only while a call is under way, as in synchronous code.

use sqlx::{Executor, Postgres};
use tokio::runtime::{Builder, Runtime};

use crate::prelude::*;

fn single_threaded() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// A pool that was first used on `runtime`, and whose circuit is open although the database is back.
fn after_an_outage(main: &Runtime, runtime: &Runtime) -> (Rig, GuardedPool<Postgres>) {
    let rig = main.block_on(Rig::new(kinds::postgres));
    let db = runtime.block_on(GuardedPool::connect(rig.url())).unwrap();
    rig.proxy().go_down();
    while runtime.block_on(Executor::execute(&db, "SELECT 1")).is_ok() {}
    runtime.block_on(pause(2_500));
    assert_eq!(db.breaker().state(), Open);
    rig.proxy().heal();
    (rig, db)
}

/// Nothing drives a runtime between the tries.
fn succeeds_soon(mut call: impl FnMut() -> bool) {
    let succeeds = |_| {
        std::thread::sleep(ms(100));
        call()
    };
    assert!((0..50).any(succeeds));
}

#[test]
fn rejected_calls_notice_a_recovery() {
    let (main, runtime) = (Runtime::new().unwrap(), single_threaded());
    let (_rig, db) = after_an_outage(&main, &runtime);
    succeeds_soon(|| runtime.block_on(Executor::execute(&db, "SELECT 1")).is_ok());
}

#[test]
fn reads_with_a_fallback_notice_a_recovery() {
    let (main, runtime) = (Runtime::new().unwrap(), single_threaded());
    let (_rig, db) = after_an_outage(&main, &runtime);
    succeeds_soon(|| {
        let read =
            (db.fallback().or(0)).read(async |c| sqlx::query_scalar("SELECT 1").fetch_one(c).await);
        runtime.block_on(read).unwrap().value == 1
    });
}

#[test]
fn another_runtime_takes_over_from_one_that_is_idle() {
    let (main, first) = (Runtime::new().unwrap(), single_threaded());
    let (_rig, db) = after_an_outage(&main, &first);
    succeeds_soon(|| main.block_on(Executor::execute(&db, "SELECT 1")).is_ok());
}

#[test]
fn a_connection_of_a_runtime_that_is_idle_is_not_used() {
    let (main, first) = (Runtime::new().unwrap(), single_threaded());
    let rig = main.block_on(Rig::new(kinds::postgres));
    // Whether the check's reply is there at the first read is a matter of luck.
    let open = |_| {
        first
            .block_on(GuardedPool::<Postgres>::connect(rig.direct_url()))
            .unwrap()
    };
    let pools = Vec::from_iter((0..20).map(open));
    std::thread::sleep(ms(700));
    for db in pools {
        let db = db.deadline(ms(10_000));
        main.block_on(Executor::execute(&db, "SELECT pg_sleep(0.01)"))
            .unwrap();
    }
}
