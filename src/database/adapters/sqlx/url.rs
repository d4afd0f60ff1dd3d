//! Turns a URL into the driver's options.

use std::time::Duration;

use sqlx::ConnectOptions;

use super::driver::{Engine, Options};
use crate::{
    database::rules::role::Target,
    error::ConfigError,
    urls::{ServerUrl, invalid},
};

/// All that a URL says.
pub struct Address<DB: Engine> {
    /// There is at least one.
    pub hosts: Vec<Options<DB>>,
    pub target: Option<Target>,
    pub connect_timeout: Option<Duration>,
}

impl<DB: Engine> Address<DB> {
    pub fn of(options: Options<DB>) -> Self {
        Self {
            hosts: vec![options],
            target: None,
            connect_timeout: None,
        }
    }

    pub fn parse(url: &str) -> Result<Self, ConfigError> {
        let (url, scheme) = (url.trim(), DB::URL_SCHEMES[0]);
        if DB::DIALECT.is_local {
            let is_plain_path = !url.is_empty() && !url.contains("://");
            if !is_plain_path && !url.starts_with(&format!("{scheme}:")) {
                return Err(invalid(format_args!("it must start with {scheme}://")));
            }
            return url.parse().map(Self::of).map_err(invalid);
        }
        let url = ServerUrl::parse(url, scheme)?;
        let hosts = url.hosts.iter().map(Options::<DB>::from_url);
        let target = url.target_session_attrs.as_deref().map(target);
        Ok(Self {
            hosts: hosts.collect::<Result<_, _>>().map_err(invalid)?,
            target: target.transpose()?,
            connect_timeout: url.connect_timeout,
        })
    }
}

fn target(value: &str) -> Result<Target, ConfigError> {
    Ok(match value {
        "any" => Target::Any,
        "read-write" => Target::ReadWrite,
        "primary" => Target::Primary,
        "read-only" => Target::ReadOnly,
        "standby" => Target::Standby,
        "prefer-standby" => Target::PreferStandby,
        _ => {
            return Err(invalid(
                "target_session_attrs must be any, read-write, primary, read-only, standby or prefer-standby",
            ));
        }
    })
}

/// The options for a state store, which writes to one server and keeps its own time limits.
#[cfg(all(feature = "store", any(feature = "postgres", feature = "sqlite")))]
pub fn parse_url<DB: Engine>(url: &str) -> Result<Options<DB>, ConfigError> {
    let mut address = Address::<DB>::parse(url)?;
    if address.hosts.len() > 1 || address.target.is_some_and(Target::expects_read_only) {
        return Err(invalid("a state store needs one host, which takes writes"));
    }
    Ok(address.hosts.remove(0))
}
