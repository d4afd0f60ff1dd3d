//! Degraded reads.

use std::future::{pending, ready};

use sqlx::Postgres;

use crate::prelude::*;

type Cache = LastGood<i64, i64>;

async fn read(
    db: &GuardedPool<Postgres>,
    cache: &Cache,
    id: i64,
) -> Result<Answer<i64>, Error<sqlx::Error>> {
    let query = async |c: &mut Conn<Postgres>| {
        sqlx::query_scalar("SELECT n FROM t WHERE id = $1")
            .bind(id)
            .fetch_one(c)
            .await
    };
    db.fallback().last_good(cache, id).read(query).await
}

#[tokio::test]
async fn the_last_good_value_answers_for_an_outage_and_nothing_else() {
    let rig = Rig::new(kinds::postgres).await;
    rig.admin
        .execute("INSERT INTO t VALUES (1, 10), (2, 20), (3, 30), (4, 40)")
        .await
        .unwrap();
    let db = GuardedPool::<Postgres>::connect(rig.url()).await.unwrap();
    let cache = Cache::new(100, ms(60_000));
    for id in 1..=4 {
        assert_eq!(read(&db, &cache, id).await.unwrap().source, Source::Primary);
    }
    rig.admin
        .execute("DELETE FROM t WHERE id = 3")
        .await
        .unwrap();
    assert_matches!(
        read(&db, &cache, 3).await,
        Err(Error::Call(sqlx::Error::RowNotFound))
    );
    cache.invalidate(&4);
    let wrong = db
        .fallback()
        .or(0)
        .read(async |c| sqlx::query_scalar::<_, i64>("SELEC").fetch_one(c).await)
        .await;
    assert_matches!(wrong, Err(Error::Call(_)));

    rig.proxy().go_down();
    pause(50).await;
    for (id, value) in [(1, 10), (2, 20), (1, 10)] {
        let answer = read(&db, &cache, id).await.unwrap();
        assert_eq!((answer.value, answer.source), (value, Source::LastGood));
        assert!(answer.age >= Some(ms(50)));
    }
    for id in [3, 4, 5] {
        assert_matches!(read(&db, &cache, id).await, Err(Error::Breaker(_)));
    }
    assert!(db.health().degraded.contains(&Degradation::Fallback) && db.metrics().fallbacks == 3);
}

fn generic() -> CircuitBreaker {
    CircuitBreaker::with_clock(
        "test",
        Config {
            failure_threshold: 1_000,
            failure_rate: None,
            ..Config::default()
        },
        Clock::tokio(),
    )
    .unwrap()
}

async fn load(
    breaker: &CircuitBreaker,
    cache: &Cache,
    key: i64,
    takes: u64,
    value: Option<i64>,
) -> Option<(i64, Source)> {
    let work = async {
        pause(takes).await;
        value.ok_or("down")
    };
    breaker
        .fallback()
        .last_good(cache, key)
        .execute(work)
        .await
        .ok()
        .map(|answer| (answer.value, answer.source))
}

#[tokio::test(start_paused = true)]
async fn the_cache_is_bounded_in_size_and_age() {
    let (breaker, cache) = (generic(), Cache::new(10, ms(5_000)));
    for key in 0..100 {
        load(&breaker, &cache, key, 0, Some(key)).await;
    }
    for miss in 0..90 {
        assert_eq!(load(&breaker, &cache, miss, 0, None).await, None);
    }
    assert_eq!(
        (cache.len(), load(&breaker, &cache, 90, 4_000, None).await),
        (10, Some((90, Source::LastGood)))
    );
    assert_eq!(load(&breaker, &cache, 90, 1_001, None).await, None);
}

#[tokio::test(start_paused = true)]
async fn a_slow_read_does_not_undo_an_invalidation() {
    let (breaker, cache) = (generic(), Cache::new(10, ms(5_000)));
    for invalidate in [|cache: &Cache| cache.invalidate(&1), Cache::clear] {
        tokio::join!(load(&breaker, &cache, 1, 100, Some(7)), async {
            pause(50).await;
            invalidate(&cache);
        });
        assert_eq!(load(&breaker, &cache, 1, 0, None).await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn one_key_loads_once_at_a_time_and_callers_read_their_own_writes() {
    let (breaker, cache) = (generic(), Cache::new(10, ms(5_000)));
    let answers =
        join_all((0..100).map(|version| load(&breaker, &cache, 1, 100, Some(version)))).await;
    assert_eq!(breaker.metrics().successes, 2);
    assert!(
        answers[1..]
            .iter()
            .all(|&answer| answer == Some((99, Source::Primary))),
        "none got the load that began before it"
    );
}

#[tokio::test(start_paused = true)]
async fn one_stalled_load_does_not_starve_those_behind_it() {
    for patience in [Some(ms(250)), None] {
        let config = Config {
            deadline: Some(ms(1_000)),
            ..Config::for_database()
        };
        let breaker = CircuitBreaker::with_clock("test", config, Clock::tokio()).unwrap();
        let cache = Cache::new(10, ms(60_000));
        load(&breaker, &cache, 1, 0, Some(0)).await;
        let sources = traffic(400, 5, |index| {
            let (breaker, cache) = (breaker.clone(), cache.clone());
            async move {
                let read = breaker.fallback().last_good(&cache, 1);
                let read = if let Some(wait) = patience {
                    read.after(wait)
                } else {
                    read
                };
                let work = async {
                    Ok::<_, String>((pause(if index == 0 { 60_000 } else { 20 }).await, 1).1)
                };
                read.execute(work).await.unwrap().source
            }
        })
        .await;
        assert!(
            sources[10..]
                .iter()
                .all(|&source| source == Source::Primary),
            "{patience:?}"
        );
        assert_eq!(breaker.metrics().opened, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn reads_of_a_missing_key_do_not_run_one_by_one() {
    let (breaker, cache, started) = (
        generic(),
        Cache::new(10, ms(5_000)),
        tokio::time::Instant::now(),
    );
    let missing = |_| {
        let work = async { Err((pause(100).await, "no such key").1) };
        breaker
            .fallback()
            .last_good(&cache, 1)
            .execute_with(|_| Outcome::Success, work)
    };
    let replies = join_all((0..100).map(missing)).await;
    assert!(
        replies
            .iter()
            .all(|reply| matches!(reply, Err(Error::Call("no such key"))))
    );
    assert_eq!(started.elapsed(), ms(300));
}

#[tokio::test(start_paused = true)]
async fn the_queue_for_one_key_is_bounded() {
    let breaker = CircuitBreaker::new(
        "test",
        Config {
            max_waiting: 5,
            ..Config::default()
        },
    )
    .unwrap();
    let cache = Cache::new(10, ms(5_000));
    let answers = join_all((0..10).map(|_| load(&breaker, &cache, 1, 100, Some(7)))).await;
    assert_eq!(
        answers.iter().map(Option::is_some).collect::<Vec<_>>(),
        [&[true; 6][..], &[false; 4]].concat()
    );
}

#[tokio::test(start_paused = true)]
async fn a_read_falls_back_after_a_short_wait_only_if_it_can() {
    let (breaker, cache) = (generic(), Cache::new(10, ms(5_000)));
    let impatient = || breaker.fallback().last_good(&cache, 1).after(ms(50));
    let slow = async { Ok::<_, String>((pause(200).await, 7).1) };
    assert_eq!(
        impatient().execute(slow).await.unwrap().source,
        Source::Primary
    );
    let started = tokio::time::Instant::now();
    let answer = impatient()
        .execute(pending::<Result<_, String>>())
        .await
        .unwrap();
    assert_eq!(
        (answer.value, answer.age, started.elapsed()),
        (7, Some(ms(250)), ms(50))
    );

    let not_found = impatient()
        .or(0)
        .execute_with(|_| Outcome::Success, ready(Err("no such key")))
        .await;
    assert_matches!(not_found, Err(Error::Call("no such key")));
    let answer = impatient().or(0).execute(ready(Err("down"))).await.unwrap();
    assert_eq!((answer.source, answer.age), (Source::Default, None));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_replica_answers_only_within_its_lag_limit() {
    let primary = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&primary)).await;
    let replication = primary.proxy();
    let standby = Server::standby_of(replication.port);
    let db = GuardedPool::<Postgres>::connect(rig.url()).await.unwrap();
    let pool = GuardedPool::<Postgres>::builder(rig.url_at(standby.port))
        .name("replica")
        .build()
        .unwrap();
    let replica = Replica::new(&db, pool, ms(2_000)).unwrap();
    let count = async || {
        let query = async |c: &mut Conn<Postgres>| {
            sqlx::query_scalar::<_, i64>("SELECT count(*) FROM t")
                .fetch_one(c)
                .await
        };
        db.fallback()
            .replica(&replica)
            .or(-1)
            .read(query)
            .await
            .unwrap()
    };

    pause(2_500).await;
    rig.proxy().go_down();
    pause(2_500).await;
    let answer = count().await;
    assert_eq!(
        (answer.value, answer.source),
        (0, Source::Replica),
        "an idle primary's replica is current"
    );
    assert!(
        answer.age >= Some(ms(2_500)),
        "but its age grows while the primary is away"
    );

    rig.proxy().heal();
    replication.freeze();
    rig.admin
        .execute("INSERT INTO t VALUES (1, 1)")
        .await
        .unwrap();
    eventually("the cut shows as lag", async || {
        replica.lag() > Some(ms(2_000))
    })
    .await;
    rig.proxy().go_down();
    assert_eq!(count().await.source, Source::Default);

    rig.proxy().heal();
    replication.reset();
    eventually("it catches up", async || replica.lag() < Some(ms(1_000))).await;
    rig.proxy().go_down();
    assert_eq!(count().await.value, 1);
    standby.stop();
    eventually("its own breaker opens", async || {
        count().await.source == Source::Default && replica.pool().state() == Open
    })
    .await;
}

#[tokio::test]
async fn any_engine_can_have_a_replica_by_a_position_query() {
    let (primary, copy) = (Rig::new(kinds::mysql).await, Rig::new(kinds::mysql).await);
    let open = |rig: &Rig| {
        GuardedPool::<sqlx::MySql>::builder(rig.url())
            .build()
            .unwrap()
    };
    let db = open(&primary);
    assert!(
        Replica::new(&db, open(&copy), ms(500))
            .unwrap_err()
            .to_string()
            .contains("with_position")
    );
    let replica =
        Replica::with_position(&db, open(&copy), ms(500), "SELECT count(*) FROM t").unwrap();
    eventually("it is measured", async || replica.lag().is_some()).await;
    primary
        .admin
        .execute("INSERT INTO t VALUES (1, 1)")
        .await
        .unwrap();
    eventually("it lags", async || replica.lag() > Some(ms(500))).await;
    copy.admin
        .execute("INSERT INTO t VALUES (1, 1)")
        .await
        .unwrap();
    eventually("it catches up", async || replica.lag() <= Some(ms(500))).await;
}

#[tokio::test]
async fn a_replica_s_no_row_does_not_outrank_a_newer_value() {
    let (primary, copy) = (
        Rig::new(kinds::postgres).await,
        Rig::new(kinds::postgres).await,
    );
    let open = |rig: &Rig| GuardedPool::<Postgres>::builder(rig.url()).build().unwrap();
    let (db, cache) = (open(&primary), Cache::new(10, ms(600_000)));
    let replica =
        Replica::with_position(&db, open(&copy), ms(600_000), "SELECT count(*) FROM t").unwrap();
    eventually("it is measured", async || replica.lag().is_some()).await;
    primary
        .admin
        .execute("INSERT INTO t VALUES (1, 10)")
        .await
        .unwrap();
    assert_eq!(read(&db, &cache, 1).await.unwrap().value, 10);
    primary.proxy().go_down();
    let query =
        async |c: &mut Conn<Postgres>| sqlx::query_scalar("SELECT n FROM t").fetch_one(c).await;
    let answer = db
        .fallback()
        .replica(&replica)
        .last_good(&cache, 1)
        .read(query)
        .await
        .unwrap();
    assert_eq!((answer.value, answer.source), (10, Source::LastGood));
    let uncached = db.fallback().replica(&replica).or(0).read(query).await;
    assert_matches!(uncached, Err(Error::Call(sqlx::Error::RowNotFound)));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_standby_that_the_pool_moved_to_is_not_taken_for_the_primary() {
    let primary = Server::postgres();
    let rig = Rig::on(kinds::postgres, Some(&primary)).await;
    rig.admin
        .execute("INSERT INTO t VALUES (1, 10)")
        .await
        .unwrap();
    let replication = primary.proxy();
    let standby = Server::standby_of(replication.port);
    let standby_url = rig.url_at(standby.port);
    let builder =
        GuardedPool::<Postgres>::builder(rig.url()).config(unhurried(Config::for_database()));
    let db = builder.failover(&standby_url).build().unwrap();
    let pool = GuardedPool::<Postgres>::builder(&standby_url)
        .name("replica")
        .build()
        .unwrap();
    let (replica, cache) = (
        Replica::new(&db, pool, ms(1_000)).unwrap(),
        Cache::new(10, ms(600_000)),
    );
    eventually("it is measured", async || replica.lag().is_some()).await;
    replication.go_silent();
    rig.admin.execute("UPDATE t SET n = 20").await.unwrap();
    assert_eq!(read(&db, &cache, 1).await.unwrap().value, 20);
    eventually("the cut shows as lag", async || {
        replica.lag() > Some(ms(1_000))
    })
    .await;

    rig.proxy().go_down();
    eventually("the standby answers", async || {
        read(&db, &cache, 1).await.unwrap().value == 10
    })
    .await;
    let answer = read(&db, &cache, 1).await.unwrap();
    assert_eq!((answer.source, answer.age), (Source::Replica, None));
    pause(1_000).await;
    let query =
        async |c: &mut Conn<Postgres>| sqlx::query_scalar("SELECT n FROM t").fetch_one(c).await;
    let answer = db
        .fallback()
        .replica(&replica)
        .last_good(&cache, 1)
        .read(query)
        .await
        .unwrap();
    assert_eq!(
        (answer.value, answer.source),
        (20, Source::LastGood),
        "a lag limit still holds"
    );

    let slow = async |c: &mut Conn<Postgres>| {
        sqlx::query_scalar("SELECT n FROM t, pg_sleep(20)")
            .fetch_one(c)
            .await
    };
    let answer = db
        .fallback()
        .last_good(&cache, 1)
        .after(ms(50))
        .read(slow)
        .await
        .unwrap();
    assert_eq!(
        (answer.value, answer.source),
        (20, Source::LastGood),
        "and so does the wait"
    );

    standby.psql("SELECT pg_promote()");
    eventually("it is the primary", async || {
        !read(&db, &cache, 1).await.unwrap().is_degraded()
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_primary_that_turns_read_only_is_still_the_primary() {
    let rig = Rig::new(kinds::postgres).await;
    rig.admin
        .execute("INSERT INTO t VALUES (1, 10)")
        .await
        .unwrap();
    let builder =
        GuardedPool::<Postgres>::builder(rig.url()).config(unhurried(Config::for_database()));
    let db = builder
        .failover(rig.url_at(free_port()))
        .connect()
        .await
        .unwrap();
    let lock = format!(
        "ALTER DATABASE {} SET default_transaction_read_only = on",
        rig.name
    );
    rig.admin.execute(lock).await.unwrap();
    db.breaker().check_health().await.unwrap().unwrap();
    assert!(db.health().degraded.contains(&Degradation::ReadOnly));
    assert_eq!(
        read(&db, &Cache::new(10, ms(5_000)), 1)
            .await
            .unwrap()
            .source,
        Source::Primary
    );
}
