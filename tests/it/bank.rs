//! `BANK_TRANSFERS` and `BANK_SEED` make it a long run or another one.

use crate::{prelude::*, support::bank::Bank};

on_each!(all: no_transfer_is_lost_or_doubled);

async fn no_transfer_is_lost_or_doubled(kind: Kind) {
    let setting = |name, default| std::env::var(name).map_or(default, |text| text.parse().expect(name));
    let count = setting("BANK_TRANSFERS", 1_500);
    let bank = Bank::open(kind, setting("BANK_SEED", 1) as u64).await;
    let ledger = bank.run(count, None, (count / 100).max(60)).await;
    let applied = bank.audit(&ledger).await;
    let (acknowledged, refused, unknown) =
        (ledger.acknowledged.len(), ledger.refused.len(), ledger.unknown.len());
    println!(
        "{kind:?}: {acknowledged} acknowledged, {refused} refused, {unknown} unknown or dropped ({applied} of them applied), \
         {} faults, {} of them crashes",
        ledger.faults, ledger.crashes
    );
    assert!(acknowledged > count / 10 && ledger.faults > 0);
}
