//! Throwaway servers and a fault proxy, shared by the tests and the benchmarks.

pub mod bank;
pub mod proxy;
pub mod rig;
pub mod rival;
pub mod server;
pub mod stacks;

use std::{
    sync::atomic::{AtomicU32, Ordering::Relaxed},
    time::{Duration, Instant},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub async fn pause(millis: u64) {
    tokio::time::sleep(ms(millis)).await;
}

/// A free port below the ephemeral range, so that it stays free while its server is stopped.
pub fn free_port() -> u16 {
    static NEXT: AtomicU32 = AtomicU32::new(0);
    let candidate =
        |_| (12_000 + (std::process::id() * 997 + NEXT.fetch_add(1, Relaxed)) % 20_000) as u16;
    // It does not listen, since a child that is being forked would keep a listener's port taken.
    let is_free = |&port: &u16| {
        let socket = tokio::net::TcpSocket::new_v4().unwrap();
        socket
            .set_reuseaddr(true)
            .and_then(|()| socket.bind(([127, 0, 0, 1], port).into()))
            .is_ok()
    };
    (0..20_000)
        .map(candidate)
        .find(is_free)
        .expect("a free port")
}

/// Waits for `condition`, failing the test after a generous limit, and says how long it took.
pub async fn eventually(what: &str, mut condition: impl AsyncFnMut() -> bool) -> Duration {
    let started = Instant::now();
    while !condition().await {
        assert!(
            started.elapsed() < Duration::from_secs(20),
            "never happened: {what}"
        );
        pause(10).await;
    }
    started.elapsed()
}

/// Serves `router` on loopback for the rest of the test, and returns its URL.
pub async fn serve(router: axum::Router) -> String {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let listener = socket.listen(4_096).unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    url
}

pub fn http() -> reqwest::Client {
    // Loading the system's certificates would take longer than most tests.
    let builder = reqwest::Client::builder().no_proxy().tls_certs_only([]);
    builder.build().unwrap()
}

/// A program of the main package, such as `examples/shop`, from the same profile as this one.
pub fn built(program: &str) -> std::path::PathBuf {
    let this = std::env::current_exe().unwrap();
    // Cargo puts a test some levels below its profile's directory, and does not say how many.
    let mut candidates = this.ancestors().map(|directory| directory.join(program));
    (candidates.find(|path| path.is_file()))
        .unwrap_or_else(|| panic!("build {program} first, with this profile and --all-features"))
}

/// A child process that is killed when dropped.
pub struct Process(pub std::process::Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}
