//! More callers than the pool can serve.

use crate::prelude::*;

on_each!(networked: overload_costs_only_the_excess);
on_each!([postgres, mysql_sqlx]: those_who_cannot_finish_in_time_are_refused_as_not_applied);
on_each!([postgres, postgres_deadpool, sqlite]: callers_in_a_loop_all_get_their_turn, background_work_goes_last_and_makes_progress);
on_each!([postgres, postgres_sqlx]: quick_calls_are_not_shed_for_the_sake_of_slow_ones);

async fn overload_costs_only_the_excess(kind: Kind) {
    let rig = Rig::new(kind).await;
    let open = |pool| Db::open(Kind(kind.0, pool), &rig.url(), 2, Config::for_database());
    let (db, control, sleep) = (open(kind.1), open(Pool::Bare), rig.sleep(0.1));
    // Two connections answer 20 a second, and 100 a second are asked for.
    let flood = async |db: &Db| traffic(500, 10, |_| leave_after(800, db.statement(&sleep))).await;
    let patient = async {
        pause(1_500).await;
        let started = Instant::now();
        db.statement(&sleep).await.unwrap();
        started.elapsed()
    };
    let (ours, bare, waited) = tokio::join!(flood(&db), flood(&control), patient);
    let (ours, bare) = (served(&ours), served(&bare));
    assert!(ours >= 60 && ours >= 2 * bare, "{ours} against {bare}");
    assert!(waited < ms(3_500) && db.opened() == 0, "{waited:?}");
    // Its callers left by their own timeouts, so none was refused.
    let degraded = db.breaker.health().degraded;
    assert!(degraded.contains(&Degradation::Overloaded), "{degraded:?}");
}

async fn quick_calls_are_not_shed_for_the_sake_of_slow_ones(kind: Kind) {
    let rig = Rig::new(kind).await;
    let (db, sleep) = (rig.db_with(2, Config::for_database()), rig.sleep(0.1));
    let flood = traffic(500, 10, |_| leave_after(800, db.statement(&sleep)));
    let quick = async {
        db.statement("SELECT 1").await.unwrap();
        db.statement("SELECT 1").await.unwrap();
        pause(1_500).await;
        traffic(100, 25, |_| leave_after(800, db.statement("SELECT 1"))).await
    };
    let (slow, quick) = tokio::join!(flood, quick);
    assert!(served(&quick) >= 95, "{}", served(&quick));
    assert!(served(&slow) >= 50, "{}", served(&slow));
}

on_each!([sqlite]: a_deadline_sheds_callers_who_would_leave_between_statements);

async fn a_deadline_sheds_callers_who_would_leave_between_statements(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(2, Config::for_database()).within(1_000);
    let work = || db.run(How::Begin, ["SELECT 1".into(), Step::Pause(100)]);
    let replies = traffic(500, 10, |_| leave_after(1_000, work())).await;
    assert!(served(&replies) >= 50, "{}", served(&replies));
}

async fn those_who_cannot_finish_in_time_are_refused_as_not_applied(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(2, Config::for_database()).within(1_000);
    let insert = format!("INSERT INTO t SELECT 1, ({})", rig.sleep(0.1));
    let replies = traffic(300, 15, |_| db.statement(&insert)).await;
    let errors = || replies.iter().filter_map(|reply| reply.as_ref().err());
    let unknown = errors().filter(|error| error.is_outcome_unknown()).count();
    let refused =
        errors().filter(|error| matches!(error, Error::Breaker(BreakerError::Saturated(_))));
    // A caller whose deadline passes just as its turn comes gets a plain timeout.
    assert!(served(&replies) + unknown + refused.count() >= 290);
    assert!(
        served(&replies) >= 50 && unknown <= 10,
        "{} and {unknown}",
        served(&replies)
    );
    db.fill().await;
    let rows = rig.admin.number("SELECT count(*) FROM t").await as usize;
    assert_eq!(rows, served(&replies) + unknown);
}

async fn callers_in_a_loop_all_get_their_turn(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    let finished = AtomicUsize::new(0);
    let caller = async |_| {
        for _ in 0..3 {
            db.run(How::Execute, ["SELECT 1".into(), Step::Pause(20)])
                .await
                .unwrap();
            finished.fetch_add(1, SeqCst);
        }
        finished.load(SeqCst)
    };
    let first_done = join_all((0..300).map(caller)).await.into_iter().min();
    assert!(
        first_done > Some(550),
        "some were served out of turn: {first_done:?}"
    );
    assert!(
        !db.breaker
            .health()
            .degraded
            .contains(&Degradation::Overloaded)
    );
}

async fn background_work_goes_last_and_makes_progress(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, Config::for_database());
    let (is_over, ordinary) = (AtomicBool::new(false), AtomicUsize::new(0));
    let work = || ["SELECT 1".into(), Step::Pause(10)];
    let busy = join_all((0..4).map(async |_| {
        while !is_over.load(SeqCst) {
            db.run(How::Execute, work()).await.unwrap();
            ordinary.fetch_add(1, SeqCst);
        }
    }));
    tokio::join!(busy, async {
        assert_all_served(
            &join_all((0..3).map(|_| db.background().run(How::Execute, work()))).await,
        );
        is_over.store(true, SeqCst);
    });
    assert!(ordinary.load(SeqCst) > 30);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_hundred_thousand_callers_are_all_served() {
    let db = GuardedPool::<sqlx::Sqlite>::connect(":memory:")
        .await
        .unwrap();
    let held = join_all((0..10).map(|_| db.acquire())).await;
    let call = |_| {
        let db = db.deadline(None);
        tokio::spawn(async move { db.execute(async |_| Ok::<_, sqlx::Error>(())).await })
    };
    let calls: Vec<_> = (0..100_000).map(call).collect();
    pause(1_000).await;
    drop(held);
    for call in calls {
        call.await.unwrap().unwrap();
    }
}

#[tokio::test]
async fn idle_pools_do_not_wake_and_waiters_add_no_wake_ups() {
    let rig = Rig::new(kinds::sqlite).await;
    let wake_ups = async || {
        let parks = || {
            tokio::runtime::Handle::current()
                .metrics()
                .worker_park_count(0)
        };
        pause(1_000).await;
        let before = parks();
        pause(1_000).await;
        parks() - before
    };
    let pools: Vec<Db> = (0..20)
        .map(|_| rig.db_with(1, Config::for_database()))
        .collect();
    assert_all_served(&join_all(pools.iter().map(|db| db.execute("SELECT 1"))).await);
    let idle = wake_ups().await;
    // A single monitor that stayed awake would make ten.
    assert!(idle <= 7, "{idle}");
    for _ in 0..2_000 {
        tokio::spawn(pools[0].execute(Step::Pause(60_000)));
    }
    let waiting = wake_ups().await;
    assert!(waiting <= 25, "{waiting}");
}

/// A pool whose count of idle connections does not fall, as when its requests have yet to run.
#[derive(Clone, Default)]
struct Lagging(Arc<AtomicUsize>);

#[async_trait::async_trait]
impl backend::Backend for Lagging {
    type Connection = <deadpool_postgres::Pool as backend::Backend>::Connection;

    fn id(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    async fn connect(&self, _: usize, _: backend::Purpose) -> Result<Self::Connection, Cause> {
        std::future::pending().await
    }

    fn status(&self) -> Option<PoolStatus> {
        Some(PoolStatus::new(8, 8, 8))
    }

    async fn get(&self) -> Result<Self::Connection, Cause> {
        self.0.fetch_add(1, SeqCst);
        std::future::pending().await
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrapped_pool_is_asked_for_no_more_connections_than_it_has() {
    let breaker = DatabaseCircuitBreaker::new("own", brisk()).unwrap();
    let db = breaker.wrap(Lagging::default());
    let call = |_| db.execute(async |c| c.batch_execute("SELECT 1").await);
    assert!(join_all((0..50).map(call)).await.iter().all(Result::is_err));
    assert_eq!(db.pool().0.load(SeqCst), 8);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_flood_of_quick_calls_does_not_starve_slower_ones_after_a_stall() {
    let rig = Rig::new(kinds::postgres).await;
    let sql = |name: &str, seconds| format!("{} AS {name}", rig.sleep(seconds));
    let load = async |db: Db| {
        // The first run teaches it that exports are long, beside which the batch is cheap.
        join_all([(); 2].map(|()| db.statement(sql("export", 4.0)))).await;
        tokio::spawn(db.statement(sql("export", 15.0)));
        let is_over = AtomicBool::new(false);
        let batch = join_all((0..24).map(async |_| {
            while !is_over.load(SeqCst) {
                db.statement(sql("batch", 0.04)).await.unwrap();
            }
        }));
        let stall = async {
            pause(1_500).await;
            join_all((0..9).map(|_| db.statement(sql("stall", 2.5)))).await
        };
        let web = async {
            let call = |_| leave_after(1_500, db.statement(sql("web", 0.4)));
            let replies = traffic(96, 125, call).await;
            is_over.store(true, SeqCst);
            served(&replies[56..])
        };
        tokio::join!(web, batch, stall).0
    };
    let (ours, bare) = tokio::join!(load(rig.db()), load(rig.bare()));
    assert!(ours >= 30 && bare >= 30, "{ours} and {bare} of 40");
}
