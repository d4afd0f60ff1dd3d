//! sqlx can fall one reply behind the server, and no other caller may get that connection.

use sqlx::{Acquire, Executor, PgConnection, PgExecutor, Postgres};

use crate::prelude::*;

/// Fails half-way, and so drops its `COPY`.
async fn import(connection: &mut PgConnection) -> anyhow::Result<()> {
    let mut copy = connection.copy_in_raw("COPY t (id) FROM STDIN").await?;
    copy.send(&b"1\n"[..]).await?;
    anyhow::bail!("a bad line")
}

async fn assert_in_step(db: impl PgExecutor<'_> + Copy, after: &str) {
    for number in 0..3_i64 {
        let echo = sqlx::query_scalar::<_, i64>("SELECT $1").bind(number);
        assert_eq!(echo.fetch_one(db).await.unwrap(), number, "after {after}");
    }
}

macro_rules! a_dropped_copy {
    ($($name:ident: |$url:ident| $open:expr;)*) => {
        mod a_dropped_copy_gives_nobody_another_s_reply {$(
            #[tokio::test]
            async fn $name() {
                use super::*;
                let rig = Rig::new(kinds::postgres).await;
                let $url = rig.url();
                let db = $open;
                let check = async |after: &str| assert_in_step(&db, after).await;
                check("nothing").await;

                let failed = db.transaction(async |c| import(c).await).await;
                assert_matches!(failed, Err(Error::Call(_)));
                check("transaction").await;

                db.execute(async |c| import(c).await).await.unwrap_err();
                check("execute").await;

                let mut transaction = db.begin().await.unwrap();
                import(&mut transaction).await.unwrap_err();
                let _ = transaction.rollback().await;
                check("rollback").await;

                let mut transaction = db.begin().await.unwrap();
                import(&mut transaction).await.unwrap_err();
                // These take the stale error, and leave a success for the commit to find.
                for _ in 0..2 {
                    let _ = (&mut **transaction as &mut PgConnection).execute("").await;
                }
                transaction.commit().await.unwrap_err();
                check("commit").await;
                assert_eq!(rig.rows().await, 0);
            }
        )*}
    };
}

a_dropped_copy! {
    postgres: |url| GuardedPool::<Postgres>::builder(url).max_size(1).build().unwrap();
    postgres_sqlx: |url| {
        let own = sqlx::postgres::PgPoolOptions::new().max_connections(1);
        let breaker = DatabaseCircuitBreaker::new("own", Config::for_database()).unwrap();
        breaker.wrap(own.connect_lazy(&url).unwrap())
    };
}

#[tokio::test]
async fn nor_does_one_in_a_lent_transaction() {
    let rig = Rig::new(kinds::postgres).await;
    let builder = GuardedPool::<Postgres>::builder(rig.url());
    let db = builder.max_size(1).build().unwrap();
    let mut transaction = Acquire::begin(&db).await.unwrap();
    import(&mut transaction).await.unwrap_err();
    let _ = transaction.rollback().await;
    assert_in_step(&db, "rollback").await;
}
