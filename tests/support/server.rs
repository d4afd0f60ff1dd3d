//! Real servers on loopback. Each dies with the process that started it, however that ends.

use std::{
    ffi::OsStr,
    fs,
    net::{SocketAddr, TcpStream},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    sync::{LazyLock, Mutex},
    time::{Duration, Instant},
};

use super::{free_port, proxy::Proxy};

pub const USER: &str = "marker_user";
pub const PASSWORD: &str = "marker-secret";
/// Servers refuse to run as root.
const NOBODY: u32 = 65_534;

pub static POSTGRES: LazyLock<Server> = LazyLock::new(Server::postgres);
pub static MYSQL: LazyLock<Server> = LazyLock::new(Server::mysql);

pub struct Server {
    pub port: u16,
    pub dir: PathBuf,
    command: Vec<String>,
    /// A shell that runs the server, and signals it with each line that it reads.
    running: Mutex<Option<Child>>,
    /// A shell that removes `dir` when its input closes.
    janitor: Child,
    is_ready: fn(&Server) -> bool,
}

/// Finds a program in the directory that `variable` names, or else where packages put it.
pub fn program(variable: &str, names: &[&str]) -> PathBuf {
    let dirs: Vec<PathBuf> = match std::env::var_os(variable) {
        Some(dir) => vec![dir.into()],
        None => {
            let versions = fs::read_dir("/usr/lib/postgresql")
                .into_iter()
                .flatten()
                .flatten();
            let mut dirs: Vec<_> = versions.map(|version| version.path().join("bin")).collect();
            dirs.sort_by(|a, b| b.cmp(a));
            dirs.extend(std::env::split_paths(
                &std::env::var_os("PATH").unwrap_or_default(),
            ));
            dirs.push("/usr/sbin".into());
            dirs
        }
    };
    let found = names
        .iter()
        .flat_map(|name| dirs.iter().map(move |dir| dir.join(name)))
        .find(|path| path.exists());
    found.unwrap_or_else(|| {
        panic!(
            "{} is not installed: run tests/run, or set {variable}",
            names[0]
        )
    })
}

fn postgres_program(name: &str) -> String {
    program("TEST_POSTGRES_BIN", &[name]).display().to_string()
}

fn pgbouncer_program() -> String {
    program("TEST_PGBOUNCER_BIN", &["pgbouncer"])
        .display()
        .to_string()
}

fn mysql_program(names: &[&str]) -> String {
    program("TEST_MYSQL_BIN", names).display().to_string()
}

/// Whether the MySQL engine under test is MariaDB, whose SQL differs in places from Oracle's.
pub fn is_mariadb() -> bool {
    mysql_program(&["mariadbd", "mysqld"]).ends_with("mariadbd")
}

impl Server {
    fn blank(is_ready: fn(&Server) -> bool) -> Self {
        let dir = tempfile::Builder::new()
            .prefix("circuit-breaker-test")
            .tempdir()
            .unwrap()
            .keep();
        if fs::metadata(&dir).unwrap().uid() == 0 {
            std::os::unix::fs::chown(&dir, Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let janitor = Command::new("sh")
            .args(["-c", "read _ || sleep 1; rm -rf \"$0\""])
            .arg(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        Self {
            port: free_port(),
            dir,
            command: Vec::new(),
            running: Mutex::default(),
            janitor,
            is_ready,
        }
    }

    fn launched(mut self, command: &str) -> Self {
        self.command = command.split_whitespace().map(str::to_owned).collect();
        self.start();
        self
    }

    pub fn postgres() -> Self {
        let server = Self::blank(|server| server.try_psql("SELECT 1").is_some());
        server.run(&format!(
            "{} -D data -U postgres -A trust -E UTF8 --no-locale --no-sync",
            postgres_program("initdb")
        ));
        let access =
            "host all,replication postgres 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 md5\n";
        fs::write(server.dir.join("data/pg_hba.conf"), access).unwrap();
        let server = server.launched_postgres();
        server.psql(&format!(
            "SET password_encryption = md5; CREATE ROLE {USER} LOGIN PASSWORD '{PASSWORD}'"
        ));
        server
    }

    /// A streaming standby of the server at `port`.
    pub fn standby_of(port: u16) -> Self {
        let server = Self::blank(|server| server.try_psql("SELECT 1").is_some());
        server.run(&format!(
            "{} -D data -h 127.0.0.1 -p {port} -U postgres -R -c fast -N",
            postgres_program("pg_basebackup")
        ));
        server.launched_postgres()
    }

    fn launched_postgres(self) -> Self {
        let settings =
            "-c max_connections=400 -c fsync=off -c shared_buffers=64MB -c deadlock_timeout=20ms";
        let command = format!(
            "{} -D data -p {} -h 127.0.0.1 -k {} {settings}",
            postgres_program("postgres"),
            self.port,
            self.dir.display()
        );
        self.launched(&command)
    }

    /// MariaDB, or MySQL if `TEST_MYSQL_BIN` holds that.
    pub fn mysql() -> Self {
        let server = Self::blank(|server| server.try_mysql("SELECT 1").is_some());
        let (daemon, dir) = (
            mysql_program(&["mariadbd", "mysqld"]),
            server.dir.display().to_string(),
        );
        let files = format!("--no-defaults --datadir={dir}/data --tmpdir={dir}");
        let own = if is_mariadb() {
            let install = mysql_program(&["mariadb-install-db"]);
            server.run(&format!("{install} {files} --auth-root-authentication-method=normal --skip-test-db --innodb-log-file-size=8M"));
            "--innodb-log-file-size=8M"
        } else {
            server.run(&format!("{daemon} {files} --initialize-insecure"));
            "--mysqlx=OFF --skip-log-bin"
        };
        // Setting 2 survives a killed process, and spares the disk.
        let settings =
            "--max-connections=400 --innodb-flush-log-at-trx-commit=2 --bind-address=127.0.0.1";
        let command = format!(
            "{daemon} {files} --socket={dir}/socket --port={} {settings} {own}",
            server.port
        );
        let server = server.launched(&command);
        server.mysql_admin(&format!(
            "CREATE USER {USER}@'%' IDENTIFIED BY '{PASSWORD}'"
        ));
        server.prime_mysql_login(USER);
        server
    }

    /// Whether PgBouncer has `max_prepared_statements`, which came with 1.21.
    pub fn pgbouncer_tracks_statements() -> bool {
        let about = output(Command::new(pgbouncer_program()).arg("--version")).unwrap();
        let minor = about.split('.').nth(1).unwrap();
        minor.parse::<u32>().unwrap() >= 21
    }

    /// PgBouncer in transaction mode, in front of the PostgreSQL at `backend`.
    pub fn pgbouncer(backend: u16, settings: &str) -> Self {
        let server = Self::blank(Self::is_listening);
        let config = format!(
            "[databases]\n* = host=127.0.0.1 port={backend}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {}\n\
             unix_socket_dir =\nauth_type = md5\nauth_file = users\npool_mode = transaction\nserver_login_retry = 1\n\
             ignore_startup_parameters = extra_float_digits\n{settings}\n",
            server.port
        );
        fs::write(server.dir.join("pgbouncer.ini"), config).unwrap();
        fs::write(
            server.dir.join("users"),
            format!("\"{USER}\" \"{PASSWORD}\"\n"),
        )
        .unwrap();
        server.launched(&format!("{} pgbouncer.ini", pgbouncer_program()))
    }

    pub fn redis() -> Self {
        let server = Self::blank(Self::is_listening);
        let command = format!(
            "{} --bind 127.0.0.1 --port {}",
            program("TEST_REDIS_BIN", &["redis-server"]).display(),
            server.port
        );
        server.launched(&command)
    }

    pub fn start(&self) {
        let script = "\"$@\" >>log 2>&1 & read signal; kill -${signal:-KILL} $!; wait $!";
        let child = self
            .command("sh")
            .args(["-c", script, "sh"])
            .args(&self.command)
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        *self.running.lock().unwrap() = Some(child);
        let started = Instant::now();
        while !(self.is_ready)(self) {
            assert!(
                started.elapsed() < Duration::from_secs(90),
                "{} did not start:\n{}",
                self.command[0],
                self.log()
            );
            std::thread::sleep(Duration::from_millis(20));
        }
        self.prime_mysql_login(USER);
    }

    pub fn restart_with(&mut self, arguments: &str) {
        self.crash();
        self.command
            .extend(arguments.split_whitespace().map(str::to_owned));
        self.start();
    }

    /// Shuts PostgreSQL down cleanly, ending its sessions.
    pub fn stop(&self) {
        self.signal("INT");
    }

    /// Has PostgreSQL refuse logins, and shut down once its sessions have ended.
    pub fn stop_gracefully(&self) {
        let record = fs::read_to_string(self.path("data/postmaster.pid")).unwrap();
        let kill = format!("kill -TERM {}", record.lines().next().unwrap());
        output(self.command("sh").args(["-c", &kill])).unwrap();
    }

    /// Ends the server with no shutdown, so that it has to recover from its log.
    pub fn crash(&self) {
        self.signal(if self.command[0].ends_with("postgres") {
            "QUIT"
        } else {
            "KILL"
        });
    }

    fn signal(&self, name: &str) {
        if let Some(mut shell) = self.running.lock().unwrap().take() {
            std::io::Write::write_all(
                shell.stdin.as_mut().unwrap(),
                format!("{name}\n").as_bytes(),
            )
            .unwrap();
            shell.wait().unwrap();
        }
    }

    pub fn address(&self) -> SocketAddr {
        ([127, 0, 0, 1], self.port).into()
    }

    pub fn proxy(&self) -> Proxy {
        Proxy::new(free_port(), self.address())
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.join("log")).unwrap_or_default()).into_owned()
    }

    /// Runs `sql` as the superuser.
    pub fn psql(&self, sql: &str) -> String {
        self.try_psql(sql)
            .unwrap_or_else(|| panic!("psql failed: {sql}\n{}", self.log()))
    }

    pub fn mysql_admin(&self, sql: &str) -> String {
        self.try_mysql(sql)
            .unwrap_or_else(|| panic!("the mysql client failed: {sql}"))
    }

    fn try_psql(&self, sql: &str) -> Option<String> {
        let port = self.port.to_string();
        output(self.command(postgres_program("psql")).args([
            "-XAtq",
            "-h",
            "127.0.0.1",
            "-U",
            "postgres",
            "-p",
            &port,
            "-c",
            sql,
        ]))
    }

    fn try_mysql(&self, sql: &str) -> Option<String> {
        output(self.command(mysql_program(&["mariadb", "mysql"])).args([
            "--no-defaults",
            "-S",
            "./socket",
            "-uroot",
            "-NBe",
            sql,
        ]))
    }

    /// MySQL takes a login without TLS only once it has seen that password over a safe channel.
    pub fn prime_mysql_login(&self, user: &str) {
        if self.command[0].ends_with("mysqld") {
            let login = [
                "--no-defaults",
                "-S",
                "./socket",
                "-u",
                user,
                &format!("-p{PASSWORD}"),
                "-e",
                "DO 1",
            ];
            output(self.command(mysql_program(&["mysql"])).args(login));
        }
    }

    fn is_listening(&self) -> bool {
        TcpStream::connect(self.address()).is_ok()
    }

    /// Runs a command, split at blanks, in the server's directory and as its user.
    pub fn run(&self, command: &str) {
        let words: Vec<_> = command.split_whitespace().collect();
        let output = self.command(words[0]).args(&words[1..]).output().unwrap();
        assert!(output.status.success(), "{command}: {output:?}");
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let owner = fs::metadata(&self.dir).unwrap();
        command
            .current_dir(&self.dir)
            .env("HOME", &self.dir)
            .uid(owner.uid())
            .gid(owner.gid())
            .stderr(Stdio::piped());
        command
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.dir.join(name)
    }
}

fn output(command: &mut Command) -> Option<String> {
    let output = command.output().unwrap();
    output
        .status
        .success()
        .then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

impl Drop for Server {
    fn drop(&mut self) {
        self.crash();
        let _ = std::io::Write::write_all(self.janitor.stdin.as_mut().unwrap(), b"\n");
        let _ = self.janitor.wait();
    }
}
