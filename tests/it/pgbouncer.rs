//! PostgreSQL behind PgBouncer in transaction mode.

use crate::prelude::*;

on_each!(postgres: a_dead_backend_behind_a_live_pooler_is_an_outage, probes_and_checks_work_through_a_pooler, a_pooler_s_refusals_are_told_apart);

async fn a_dead_backend_behind_a_live_pooler_is_an_outage(kind: Kind) {
    for (is_silent, settings) in [
        (false, ""),
        (
            true,
            "query_wait_timeout = 0.5\nserver_connect_timeout = 1\nquery_timeout = 2",
        ),
    ] {
        let rig = Rig::new(kind).await;
        let pooler = Server::pgbouncer(rig.proxy().port, settings);
        let db = Db::open(kind, &rig.url_at(pooler.port), 10, brisk());
        db.fill().await;
        if is_silent {
            rig.proxy().go_silent()
        } else {
            rig.proxy().go_down()
        }
        let passes = |metrics: Metrics| metrics.probes - metrics.failed_probes;
        db.breaker.check_health().await.unwrap().unwrap_err();
        let before = passes(db.breaker.metrics());
        let replies = traffic(200, 20, |_| db.execute("SELECT 1")).await;
        assert!(
            replies
                .iter()
                .all(|reply| matches!(reply, Err(Error::Breaker(_))))
        );
        assert_eq!(db.breaker.health().status, HealthStatus::Fail);
        assert_eq!(
            passes(db.breaker.metrics()),
            before,
            "a login alone is no pass"
        );
        rig.proxy().heal();
        rig.proxy().reset();
        db.recovers().await;
    }
}

async fn probes_and_checks_work_through_a_pooler(kind: Kind) {
    let rig = Rig::new(kind).await;
    let pooler = Server::pgbouncer(rig.proxy().port, "default_pool_size = 2");
    let instance = async |_| {
        let db = Db::open(
            kind,
            &rig.url_at(pooler.port),
            2,
            unhurried(Config::for_database()),
        );
        for _ in 0..60 {
            db.breaker.check_health().await.unwrap().unwrap();
            db.run(How::Transaction, ["INSERT INTO t VALUES (1, 1)"])
                .await
                .unwrap();
            // Depending on the pooler, this may well fail with 42P05 or 26000.
            let _ = db.execute(Step::One("SELECT count(*) FROM t".into())).await;
        }
        assert_eq!((db.opened(), db.breaker.metrics().failures), (0, 0));
        assert_eq!(db.number("SELECT count(*) FROM pg_settings WHERE source = 'session' AND name NOT IN ('TimeZone', 'DateStyle', 'client_encoding', 'application_name')").await, 0);
    };
    join_all((0..4).map(instance)).await;
    assert_eq!(rig.admin.number("SELECT count(*) FROM t").await, 240);
}

#[tokio::test]
async fn abandoning_a_statement_behind_a_pooler_spares_other_clients() {
    let rig = Rig::new(kinds::postgres).await;
    let pooler = Server::pgbouncer(rig.proxy().port, "default_pool_size = 2");
    let open = || {
        Db::open(
            kinds::postgres,
            &rig.url_at(pooler.port),
            1,
            Config::for_database(),
        )
    };
    let (quitter, bystander) = (open(), open());
    // The bystander gets the server session on which the quitter connected.
    quitter.execute("SELECT 1").await.unwrap();
    let innocent = tokio::spawn(bystander.execute(rig.sleep(4.0)));
    eventually("it runs", async || rig.running("(4)").await == 1).await;
    assert!(quitter.within(200).execute(rig.sleep(5.0)).await.is_err());
    innocent.await.unwrap().unwrap();
}

async fn a_pooler_s_refusals_are_told_apart(kind: Kind) {
    let rig = Rig::new(kind).await;
    let pooler = Server::pgbouncer(rig.port, "max_client_conn = 3");
    let open = |url: &str| Db::open(kind, url, 1, unhurried(Config::for_database()));
    let refusal = async |db: Db| {
        db.breaker
            .check_health()
            .await
            .unwrap()
            .map_err(|cause| cause.kind())
    };
    let url = rig.url_at(pooler.port);
    let wrong = open(&url.replace(PASSWORD, "wrong"));
    assert_eq!(refusal(wrong).await, Err(CauseKind::LoginRejected));

    let mut others = Vec::new();
    eventually("the pooler is full", async || {
        others.extend(<sqlx::PgConnection as sqlx::Connection>::connect(&url).await);
        others.len() == 3
    })
    .await;
    assert_eq!(
        refusal(open(&url)).await,
        Err(CauseKind::TooManyConnections)
    );
}

#[tokio::test]
async fn statements_left_from_before_a_pooler_kept_them_apart_refuse_nobody() {
    let rig = Rig::new(kinds::postgres).await;
    let keeps_them_apart = Server::pgbouncer_tracks_statements();
    let settings = match keeps_them_apart {
        true => "max_prepared_statements = 100",
        false => "",
    };
    let pooler = Server::pgbouncer(rig.port, settings);
    let open = |pool| {
        let kind = Kind(Engine::Postgres, pool);
        Db::open(kind, &rig.url_at(pooler.port), 1, Config::for_database())
    };
    let leftover = open(Pool::Bare).statement("PREPARE sqlx_s_99 AS SELECT 1");
    leftover.await.unwrap();
    pause(5_100).await;
    let prepared = open(Pool::BuiltIn).statement(Step::One("SELECT 1::bigint".into()));
    assert_eq!(prepared.await.is_ok(), keeps_them_apart);
}
