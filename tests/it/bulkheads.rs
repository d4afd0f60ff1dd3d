//! Stuck calls leave room for others, and calls that are not stuck are not held back.

use crate::prelude::*;

on_each!(networked:
    a_locked_table_leaves_room_for_other_calls,
    a_few_calls_behind_a_lock_leave_room_too,
    a_pile_up_behind_a_row_leaves_room_for_other_calls,
    a_flood_of_slow_calls_leaves_room_for_other_calls,
    slow_calls_that_fit_in_the_pool_all_run
);
on_each!([postgres, postgres_sqlx, mysql]: quick_calls_are_not_held_back_by_slow_ones_of_their_kind);
on_each!([postgres, postgres_sqlx, mysql]: a_locked_row_does_not_stop_the_updates_of_others);
on_each!([postgres]: kinds_that_are_finishing_use_the_whole_pool);

/// MySQL counts the waits for row locks for the whole server, which would take in other tests'.
async fn undisturbed(kind: Kind) -> Rig {
    match kind.0 {
        Engine::MySql => Rig::alone(kind).await,
        _ => Rig::new(kind).await,
    }
}

/// Two handles whose calls are of different kinds, both of them in use.
async fn two_kinds(db: Db) -> (Db, Db) {
    db.fill().await;
    let (first, second) = (db.kind("first"), db.kind("second"));
    second.statement("SELECT 1").await.unwrap();
    (first, second)
}

/// How many quick calls are served once `count` calls of `sql` have had time to take the pool.
async fn served_beside(db: Db, count: usize, sql: &str) -> usize {
    let (stuck, other) = two_kinds(db).await;
    for _ in 0..count {
        tokio::spawn(stuck.statement(sql));
    }
    pause(2_000).await;
    served(&traffic(20, 50, |_| other.within(2_000).statement("SELECT 1")).await)
}

async fn a_few_calls_behind_a_lock_leave_room_too(kind: Kind) {
    let rig = undisturbed(kind).await;
    let _holder = rig.lock_table(30.0).await;
    let served = |db| served_beside(db, 10, "SELECT count(*) FROM t");
    assert_eq!(tokio::join!(served(rig.db()), served(rig.bare())), (20, 0));
}

async fn a_locked_row_does_not_stop_the_updates_of_others(kind: Kind) {
    let rig = undisturbed(kind).await;
    let rows = "INSERT INTO u VALUES (1, 0), (2, 0)";
    (rig.set_up(["CREATE TABLE u (id INT PRIMARY KEY, n INT)", rows])).await;
    let update = |id: u8| format!("UPDATE u SET n = n + 1 WHERE id = {id}");
    let hold = [update(1).into(), Step::Pause(25_000)];
    tokio::spawn(rig.admin.within(30_000).run(How::Transaction, hold));
    // With one connection in reserve it takes a wait, and with two it does not.
    let other_row = async |size, stuck| {
        let db = rig.db_with(size, Config::for_database());
        two_kinds(db.clone()).await;
        for _ in 0..stuck {
            tokio::spawn(db.statement(update(1)));
        }
        pause(500).await;
        let others = traffic(100, 100, |_| db.statement("SELECT 1"));
        let (reply, _) = tokio::join!(db.within(9_000).statement(update(2)), others);
        reply.unwrap();
    };
    tokio::join!(other_row(10, 8), other_row(5, 4));
}

async fn a_pile_up_behind_a_row_leaves_room_for_other_calls(kind: Kind) {
    let rig = undisturbed(kind).await;
    rig.set_up(["INSERT INTO t VALUES (1, 0)"]).await;
    let update = "UPDATE t SET n = 1";
    let hold = [update.into(), Step::Pause(20_000)];
    tokio::spawn(rig.admin.within(30_000).run(How::Transaction, hold));
    let served = |db| served_beside(db, 20, update);
    assert_eq!(tokio::join!(served(rig.db()), served(rig.bare())), (20, 0));
}

async fn a_flood_of_slow_calls_leaves_room_for_other_calls(kind: Kind) {
    let rig = undisturbed(kind).await;
    let sleep = rig.sleep(10.0);
    let served = |db| served_beside(db, 50, &sleep);
    assert_eq!(tokio::join!(served(rig.db()), served(rig.bare())), (20, 0));
}

async fn slow_calls_that_fit_in_the_pool_all_run(kind: Kind) {
    let rig = undisturbed(kind).await;
    // Another client's wait for a lock is none of theirs.
    let _holder = rig.lock_table(30.0).await;
    tokio::spawn(rig.admin.within(30_000).execute("SELECT count(*) FROM t"));
    let batch = async |db: Db| {
        let (slow, _) = two_kinds(db).await;
        let call = |_| slow.within(7_500).statement(rig.sleep(4.0));
        served(&join_all((0..10).map(call)).await)
    };
    assert_eq!(tokio::join!(batch(rig.db()), batch(rig.bare())), (10, 10));
}

async fn quick_calls_are_not_held_back_by_slow_ones_of_their_kind(kind: Kind) {
    let rig = undisturbed(kind).await;
    let quick_beside_slow = async |db: Db| {
        two_kinds(db.clone()).await;
        let quick = traffic(100, 20, |_| db.within(2_500).statement(rig.sleep(0.001)));
        let slow = async {
            pause(200).await;
            for _ in 0..8 {
                tokio::spawn(db.statement(rig.sleep(7.5)));
            }
        };
        served(&tokio::join!(quick, slow).0)
    };
    assert_eq!(
        tokio::join!(quick_beside_slow(rig.db()), quick_beside_slow(rig.bare())),
        (100, 100)
    );
}

async fn a_locked_table_leaves_room_for_other_calls(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (db, control) = (rig.db(), rig.bare());
    tokio::join!(db.fill(), control.fill());
    let _holder = rig.lock_table(30.0).await;
    let others = async |stuck: &Db, other: &Db| {
        other.statement("SELECT 1").await.unwrap();
        for _ in 0..50 {
            tokio::spawn(stuck.statement("SELECT count(*) FROM t"));
        }
        pause(300).await;
        served(&traffic(50, 20, |_| other.within(2_000).statement("SELECT 1")).await)
    };
    // deadpool has only closures, which share a call site here.
    let (stuck, other) = match kind.1 {
        Pool::Deadpool => (db.kind("stuck"), db.kind("other")),
        _ => (db.clone(), db.clone()),
    };
    assert_eq!(
        tokio::join!(others(&stuck, &other), others(&control, &control)),
        (50, 0)
    );
}

async fn kinds_that_are_finishing_use_the_whole_pool(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (db, sleep) = (rig.db(), rig.sleep(1.0));
    db.statement(&sleep).await.unwrap();
    db.statement(&sleep).await.unwrap();
    db.statement("SELECT now()").await.unwrap();
    let _calls = tokio::spawn(join_all((0..30).map(|_| db.statement(&sleep))));
    eventually("all ten are at work", async || {
        rig.running("pg_sleep").await == 10
    })
    .await;
}

#[tokio::test]
async fn connections_that_are_held_without_a_stuck_statement_may_fill_the_pool() {
    macro_rules! hold_all {
        ($pool:expr) => {{
            let (pool, mut held) = ($pool, Vec::new());
            for _ in 0..10 {
                sqlx::query("SELECT 1").execute(&pool).await.unwrap();
                let pool = pool.clone();
                let take = tokio::spawn(async move {
                    let mut connection = pool.acquire().await.unwrap();
                    let raw: &mut sqlx::PgConnection = &mut connection;
                    sqlx::query("SELECT 2").execute(raw).await.unwrap();
                    connection
                });
                let next = tokio::time::timeout(ms(5_000), take).await;
                held.push(next.expect("a connection is free").unwrap());
            }
        }};
    }
    let rig = Rig::new(kinds::postgres).await;
    hold_all!(sqlx::PgPool::connect(&rig.url()).await.unwrap());
    hold_all!(
        GuardedPool::<sqlx::Postgres>::connect(rig.url())
            .await
            .unwrap()
    );
}

#[tokio::test]
async fn try_acquire_takes_every_idle_connection() {
    let rig = Rig::new(kinds::postgres).await;
    let db = GuardedPool::<sqlx::Postgres>::connect(rig.url())
        .await
        .unwrap();
    drop(join_all((0..10).map(|_| db.acquire())).await);
    eventually("all are idle", async || db.status().idle == 10).await;
    let held: Vec<_> = std::iter::from_fn(|| db.try_acquire()).collect();
    assert_eq!(held.len(), 10);
}

#[tokio::test]
async fn the_holder_of_a_lock_is_not_held_back_by_those_who_wait_for_it() {
    macro_rules! finishes {
        ($rig:expr, $pool:expr) => {{
            let (pool, rig) = ($pool, Arc::clone(&$rig));
            let update = |id: i32| sqlx::query("UPDATE t SET n = 1 WHERE id = $1").bind(id);
            let holder = async move {
                let mut transaction = pool.begin().await.unwrap();
                update(1).execute(&mut *transaction).await.unwrap();
                for pool in std::iter::repeat_n(pool.clone(), 8) {
                    tokio::spawn(async move { update(1).execute(&pool).await });
                }
                while rig.running("UPDATE").await < 8 {
                    pause(10).await;
                }
                pause(600).await;
                sqlx::query("SELECT 1").execute(&pool).await.unwrap();
                update(2).execute(&pool).await.unwrap();
                let subtask = tokio::spawn(async move { update(2).execute(&pool).await });
                subtask.await.unwrap().unwrap();
                transaction.commit().await.unwrap();
            };
            tokio::time::timeout(ms(25_000), holder).await.unwrap();
            $rig.quiet().await;
        }};
    }
    let rig = Arc::new(Rig::new(kinds::postgres).await);
    rig.set_up(["INSERT INTO t VALUES (1, 0), (2, 0)"]).await;
    finishes!(rig, sqlx::PgPool::connect(&rig.url()).await.unwrap());
    let db = GuardedPool::<sqlx::Postgres>::connect(rig.url())
        .await
        .unwrap();
    finishes!(rig, db.deadline(ms(4_000)));
}
