//! A connection is reused only when it is clean, and no slot is ever lost.

use std::task::Poll;

use crate::prelude::*;

on_each!(all: a_call_may_be_dropped_at_each_await_point, a_transaction_left_open_never_swallows_a_later_write);
on_each!(networked: frozen_connections_give_their_slots_back, a_query_costs_no_extra_round_trip, a_mute_idle_connection_is_not_used);
on_each!([postgres, postgres_deadpool, mysql, sqlite]: an_abandoned_statement_that_cannot_commit_is_stopped);
on_each!([postgres, postgres_deadpool, mysql]: stopping_a_statement_never_hits_the_next);

/// Drops `call` when it has waited `waits` times. Returns its reply if it ends before that.
async fn drop_after(waits: usize, mut call: impl Future<Output = Reply> + Unpin) -> Option<Reply> {
    let mut seen = 0;
    std::future::poll_fn(|cx| match std::pin::Pin::new(&mut call).poll(cx) {
        Poll::Ready(reply) => Poll::Ready(Some(reply)),
        Poll::Pending if seen == waits => Poll::Ready(None),
        Poll::Pending => {
            seen += 1;
            Poll::Pending
        }
    })
    .await
}

async fn a_call_may_be_dropped_at_each_await_point(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, Config::for_database());
    if kind.0 != Engine::Sqlite {
        rig.proxy().delay(ms(2));
    }
    let (debit, credit) = (
        "INSERT INTO t VALUES (0, -1)",
        "INSERT INTO t VALUES (0, 1)",
    );
    let (mut acknowledged, mut drops) = (0, 0);
    for round in 0..3 {
        let scripts = [
            (
                How::Transaction,
                vec![debit.into(), Step::Raw(credit.into())],
            ),
            (
                How::Execute,
                ["BEGIN", debit, credit, "COMMIT"].map(Step::from).into(),
            ),
            (
                How::Execute,
                ["BEGIN", debit, credit, "COMMIT"]
                    .map(|sql| Step::Raw(sql.into()))
                    .into(),
            ),
            (
                How::Read,
                vec![Step::One(format!("SELECT count(*) + {round} FROM t"))],
            ),
        ];
        for (how, steps) in scripts {
            for waits in 0.. {
                let reply = drop_after(waits, db.run(how, steps.clone())).await;
                acknowledged += 1;
                let own = db
                    .run(
                        How::Execute,
                        [
                            "INSERT INTO t VALUES (1, 0)",
                            &format!("SELECT {acknowledged}"),
                        ],
                    )
                    .await;
                assert_eq!(own.unwrap(), Some(acknowledged));
                assert_eq!(
                    rig.admin
                        .number("SELECT count(*) FROM t WHERE id = 1")
                        .await,
                    acknowledged
                );
                if reply.transpose().unwrap().is_some() {
                    break;
                }
                drops += 1;
            }
        }
    }
    assert!(drops >= 12, "{drops}");
    assert_eq!(
        (rig.admin.number("SELECT sum(n) FROM t").await, db.opened()),
        (0, 0)
    );
    if kind.0 == Engine::Postgres {
        let open = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND state LIKE 'idle in%'";
        assert_eq!(rig.admin.number(open).await, 0);
    }
}

async fn a_transaction_left_open_never_swallows_a_later_write(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(1, Config::for_database());
    let stray = "INSERT INTO t VALUES (0, 0)";
    let mut leaks = vec![
        vec!["/* why */ BEGIN".into()],
        vec![Step::Raw("BEGIN".into()), Step::Raw(stray.into())],
        vec!["SELECT 1; BEGIN".into(), "SELECT * FROM missing".into()],
        vec!["BEGIN".into(), stray.into(), Step::Panic],
    ];
    leaks.extend((kind.0 == Engine::MySql).then(|| vec!["SET autocommit = 0".into()]));
    for (count, leak) in (1..).zip(leaks) {
        let _ = tokio::spawn(db.run(How::Execute, leak)).await;
        db.execute("INSERT INTO t VALUES (1, 0)").await.unwrap();
        assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, count);
    }
    assert!(
        db.run(How::Execute, ["BEGIN", stray]).await.is_err(),
        "a write that is never committed is not acknowledged"
    );
}

async fn frozen_connections_give_their_slots_back(kind: Kind) {
    let rig = Rig::apart(kind).await;
    let db = rig.db_with(10, brisk());
    for caller_leaves in [false, true] {
        db.fill().await;
        let calls: Vec<_> = (0..10)
            .map(|_| tokio::spawn(db.within(3_000).execute(rig.sleep(2.5))))
            .collect();
        eventually("the queries run", async || rig.running("(2.5)").await >= 10).await;
        rig.proxy().freeze();
        for call in calls {
            if caller_leaves {
                call.abort()
            } else {
                assert!(call.await.unwrap().is_err())
            }
        }
        assert!(db.recovers().await < ms(8_000));
    }
    db.fill().await;
    rig.proxy().trap("last_word", Trap::FreezeAfterReply);
    let _ = db.execute("SELECT 1 AS last_word").await;
    db.fill().await;
    eventually("only the pool and its control are left", async || {
        rig.proxy().open_flows() <= 11
    })
    .await;
}

async fn a_mute_idle_connection_is_not_used(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db();
    db.fill().await;
    rig.proxy().freeze();
    pause(600).await;
    db.within(12_000)
        .execute("INSERT INTO t VALUES (1, 1)")
        .await
        .unwrap();
    assert_eq!(db.breaker.metrics().failures, 0);
}

async fn a_query_costs_no_extra_round_trip(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        1,
        Config {
            probing: false,
            ..Config::for_database()
        },
    );
    let query = Step::One("SELECT count(*) FROM t".into());
    let (query_trips, transaction_trips) = if kind.1 == Pool::Sqlx { (3, 6) } else { (1, 4) };
    for (how, expected) in [
        (How::Execute, query_trips),
        (How::Transaction, transaction_trips),
    ] {
        db.run(how, [query.clone()]).await.unwrap();
        let before = rig.proxy().round_trips();
        for _ in 0..200 {
            db.run(how, [query.clone()]).await.unwrap();
        }
        let each = (rig.proxy().round_trips() - before) as f64 / 200.0;
        // Replies that were pipelined count as one trip or two, as the proxy happens to see them.
        let slack = if expected == 6 { 1.1 } else { 0.1 };
        assert!(
            each <= f64::from(expected) + slack,
            "{how:?}: {each} round trips"
        );
    }
}

async fn an_abandoned_statement_that_cannot_commit_is_stopped(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(
        3,
        Config {
            failure_threshold: 100,
            probe_timeout: Some(ms(2_000)),
            ..Config::for_database()
        },
    );
    let endless = match kind.0 {
        Engine::MySql => "SELECT BENCHMARK(6000000000, 1 + 1)".to_owned(),
        _ => rig.sleep(6000.0),
    };
    for _ in 0..3 {
        db.fill().await;
        let read = |_| db.within(500).run(How::ReadOnlyTransaction, [&endless]);
        for reply in join_all((0..3).map(read)).await {
            assert_matches!(breaker_error(reply), BreakerError::Unavailable(_));
        }
    }
    if kind.0 != Engine::Sqlite {
        eventually("the server stops", async || rig.running("(6000").await == 0).await;
    }
    db.fill().await;
}

async fn stopping_a_statement_never_hits_the_next(kind: Kind) {
    let rig = Rig::new(kind).await;
    let db = rig.db_with(8, Config::for_database());
    db.breaker.set_mode(Mode::HoldClosed, None);
    // These end on either side of the moment when the abandoned statement is stopped.
    let worker = async |worker: u32| {
        for call in 0..12 {
            let sleep = rig.sleep(0.135 + f64::from(worker * 12 + call) * 0.0004);
            let _ = db.within(50).run(How::ReadOnlyTransaction, [sleep]).await;
            assert_eq!(db.execute(rig.sleep(0.02)).await.unwrap(), Some(1));
        }
    };
    join_all((0..8).map(worker)).await;
}

struct Echo(u16);

impl deadpool::managed::Manager for Echo {
    type Type = tokio::net::TcpStream;
    type Error = std::io::Error;

    async fn create(&self) -> std::io::Result<Self::Type> {
        tokio::net::TcpStream::connect(("127.0.0.1", self.0)).await
    }

    async fn recycle(
        &self,
        _: &mut Self::Type,
        _: &deadpool::managed::Metrics,
    ) -> deadpool::managed::RecycleResult<Self::Error> {
        Ok(())
    }
}

impl DeadpoolAdapter for Echo {
    type Manager = Self;

    async fn ping(stream: &mut tokio::net::TcpStream) -> std::io::Result<()> {
        use tokio::io::{AsyncReadExt, AsyncWriteExt};
        stream.write_all(b"PING\r\n").await?;
        stream
            .read_exact(&mut [0; b"+PONG\r\n".len()])
            .await
            .map(drop)
    }
}

#[tokio::test]
async fn any_deadpool_pool_can_be_guarded() {
    let redis = Server::redis();
    let proxy = redis.proxy();
    let pool = deadpool::managed::Pool::builder(Echo(proxy.port))
        .max_size(2)
        .build()
        .unwrap();
    let db = DatabaseCircuitBreaker::new("cache", Config::for_database())
        .unwrap()
        .wrap(AdaptedPool::<Echo>::new(pool));
    let ping = async || db.read(async |c| Echo::ping(c).await).await;
    ping().await.unwrap();
    ping().await.unwrap();
    assert_eq!(proxy.accepted().len(), 1);
    let before = proxy.round_trips();
    for _ in 0..20 {
        ping().await.unwrap();
    }
    assert!(proxy.round_trips() - before < 25);
    proxy.go_down();
    eventually("it opens", async || {
        ping().await.unwrap_err().rejection().is_some()
    })
    .await;
    proxy.heal();
    eventually("it closes", async || {
        ping().await.is_ok() && db.state() == Closed
    })
    .await;
}
