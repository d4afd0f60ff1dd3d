//! More calls than a pool can serve, and a table that is locked. It redraws `docs/overload.svg`.
//! Words on the command line pick parts: `load`, `lock`, `fair`, `shapes`.

mod load;
mod measure;

use std::time::Duration;

use futures_util::future::join_all;
use load::{Calls, Contender, NAMES, PATIENT};
use measure::{is_wanted, percentile};
use plotters::prelude::*;
use support::{ms, pause, rig::Engine};

const LOADS: [f64; 6] = [0.5, 0.9, 1.2, 2.0, 3.5, 5.0];
const LEAVES: Duration = ms(1_000);

async fn contenders(engine: Engine, size: usize, count: usize) -> Vec<Contender> {
    let mut pools = Vec::new();
    for index in 0..count {
        pools.push(Contender::new(index, engine, size, false).await);
    }
    join_all(pools.iter().map(Contender::warm_up)).await;
    pools
}

/// Answers a second with no queue and no caller leaving, on the best of `pools`.
async fn capacity(pools: &[Contender], millis: u64) -> f64 {
    let rate = async |pool: &Contender| {
        pool.saturate(&[pool.sleep(millis)], pool.size, 2.0)
            .await
            .rate(2.0)
    };
    join_all(pools.iter().map(rate))
        .await
        .into_iter()
        .fold(0.0, f64::max)
}

fn median_ms(calls: &Calls) -> u128 {
    let mut times = calls.times();
    if times.is_empty() {
        0
    } else {
        percentile(&mut times, 0.5).as_millis()
    }
}

/// Each pool's answers as a percentage of `capacity`, and their median time.
async fn flood(
    pools: &[Contender],
    millis: u64,
    capacity: f64,
    load: f64,
    seconds: f64,
) -> Vec<(f64, u128)> {
    let run = async |pool: &Contender| {
        let calls = pool
            .offer(&pool.sleep(millis), load * capacity, seconds, LEAVES)
            .await;
        (100.0 * calls.rate(seconds) / capacity, median_ms(&calls))
    };
    let results = join_all(pools.iter().map(run)).await;
    pause(1_500).await;
    results
}

/// The percentage of other calls that answer within 200 ms while a table is locked.
async fn beside_a_lock(pools: &[Contender], rate: f64, seconds: f64) -> Vec<f64> {
    let run = async |pool: &Contender| {
        let (other, locked) = (pool.sleep(1), "SELECT count(*) FROM t");
        let mix = async |seconds| {
            let others = pool.offer(&other, 100.0, seconds, PATIENT);
            tokio::join!(others, pool.offer(locked, rate, seconds, PATIENT)).0
        };
        mix(1.0).await;
        pool.rig.lock_table(seconds).await;
        mix(seconds).await.share_within(ms(200))
    };
    join_all(pools.iter().map(run)).await
}

fn header(first: &str, count: usize) {
    println!(
        "\n| {first} | {} |\n|{}",
        NAMES[..count].join(" | "),
        "---|".repeat(count + 1)
    );
}

fn row<T>(first: impl std::fmt::Display, cells: &[T], cell: impl Fn(&T) -> String) {
    println!(
        "| {first} | {} |",
        cells.iter().map(cell).collect::<Vec<_>>().join(" | ")
    );
}

fn answered(&(share, median): &(f64, u128)) -> String {
    format!("{share:.0}%, {median} ms")
}

fn percent(share: &f64) -> String {
    format!("{share:.0}%")
}

fn draw(results: &[Vec<(f64, u128)>]) -> anyhow::Result<()> {
    const COLOURS: [RGBColor; 3] = [
        RGBColor(0, 114, 178),
        RGBColor(213, 94, 0),
        RGBColor(0, 158, 115),
    ];
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/overload.svg");
    let page = SVGBackend::new(path, (720, 380)).into_drawing_area();
    page.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&page)
        .caption("Useful work against offered load", ("sans-serif", 18))
        .margin(14)
        .x_label_area_size(42)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..5.0, 0.0..110.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .x_labels(6)
        .y_labels(6)
        .label_style(("sans-serif", 14))
        .x_label_formatter(&|x| format!("{x}x"))
        .y_label_formatter(&|y| format!("{y}%"))
        .x_desc("calls offered, as a multiple of capacity; callers leave after 1 s")
        .y_desc("answered, of capacity")
        .draw()?;
    for (index, colour) in COLOURS.into_iter().enumerate().rev() {
        let points = LOADS
            .into_iter()
            .zip(results)
            .map(|(load, result)| (load, result[index].0));
        let style = colour.stroke_width(if index == 0 { 3 } else { 2 });
        chart
            .draw_series(LineSeries::new(
                [(0.0, 0.0)].into_iter().chain(points),
                style,
            ))?
            .label(NAMES[index])
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend
        .position(SeriesLabelPosition::MiddleRight)
        .label_font(("sans-serif", 15))
        .draw()?;
    Ok(page.present()?)
}

async fn load(pools: &[Contender], capacity: f64) -> anyhow::Result<()> {
    header("Offered", pools.len());
    let mut results = Vec::new();
    for load in LOADS {
        // Side by side, the pools that waste their work would take the CPU from the others.
        let mut cells = Vec::new();
        for pool in pools.chunks(1) {
            cells.extend(flood(pool, 20, capacity, load, 12.0).await);
        }
        results.push(cells);
        row(
            format_args!("{load}x"),
            &results[results.len() - 1],
            answered,
        );
    }
    draw(&results)
}

async fn fair(pools: &[Contender], capacity: f64) {
    header("Nothing stuck", pools.len());
    let two_kinds = async |pool: &Contender| {
        let kinds = [pool.sleep(20), pool.sleep(20) + "_of_another_kind"];
        100.0 * pool.saturate(&kinds, 40, 4.0).await.rate(4.0) / capacity
    };
    row(
        "Two kinds, of capacity",
        &join_all(pools.iter().map(two_kinds)).await,
        percent,
    );
    let crowd = async |pool: &Contender| pool.saturate(&[pool.sleep(20)], 300, 5.0).await;
    row(
        "300 callers in a loop",
        &join_all(pools.iter().map(crowd)).await,
        |calls| {
            let longest = percentile(&mut calls.times(), 1.0).as_secs_f64();
            format!(
                "{} errors, longest {longest:.2} s",
                calls.0.len() - calls.times().len()
            )
        },
    );
}

/// Other engines, sizes and lengths. SQLite's queries use the CPU, so its pools take turns.
async fn shapes() {
    use Engine::*;
    header("Engine, pool, query, offered", 2);
    let shapes = [
        (Postgres, 1, 5, 3.0),
        (Postgres, 2, 150, 8.0),
        (Postgres, 100, 300, 3.0),
        (MySql, 1, 60, 1.5),
        (MySql, 10, 8, 3.0),
        (MySql, 100, 200, 2.0),
        (Sqlite, 1, 10, 3.0),
        (Sqlite, 2, 40, 4.0),
    ];
    for (engine, size, millis, load) in shapes {
        let pools = contenders(engine, size, 2).await;
        let mut results = Vec::new();
        for group in pools.chunks(if engine == Sqlite { 1 } else { 2 }) {
            results.extend(flood(group, millis, capacity(group, millis).await, load, 6.0).await);
        }
        row(
            format_args!("{engine:?}, {size}, {millis} ms, {load}x"),
            &results,
            answered,
        );
    }
    header("Engine, pool, locked calls a second", 2);
    for (engine, size, rate) in [
        (Postgres, 3, 70.0),
        (Postgres, 100, 2_000.0),
        (MySql, 5, 3.0),
        (MySql, 10, 150.0),
    ] {
        let pools = contenders(engine, size, 2).await;
        row(
            format_args!("{engine:?}, {size}, {rate}"),
            &beside_a_lock(&pools, rate, 4.0).await,
            percent,
        );
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let pools = contenders(Engine::Postgres, 10, NAMES.len()).await;
    let capacity = capacity(&pools, 20).await;
    println!("Capacity: {capacity:.0} queries of 20 ms a second");
    if is_wanted("load") {
        load(&pools, capacity).await?;
    }
    if is_wanted("lock") {
        header("Locked calls a second", pools.len());
        for rate in [20.0, 500.0] {
            row(rate, &beside_a_lock(&pools, rate, 8.0).await, percent);
        }
    }
    if is_wanted("fair") {
        fair(&pools, capacity).await;
    }
    if is_wanted("shapes") {
        shapes().await;
    }
    Ok(())
}
