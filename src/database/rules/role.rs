//! What a server says that it is, and which sort a pool wants.

/// What a server says of itself to an ordinary account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    pub standing: Standing,
    /// Its cluster, and its timeline there, which each promotion raises.
    pub timeline: Option<(String, u32)>,
    /// It is the same only for one server, and changes at a restart if the engine tells. It may be empty.
    pub server: String,
}

impl Role {
    /// Whether it is the same server as `other`, or one whose timeline would show it to be behind.
    pub fn shares_data_with(&self, other: &Self) -> bool {
        match (&self.timeline, &other.timeline) {
            (Some((cluster, _)), Some((others, _))) => cluster == others,
            _ => !self.server.is_empty() && self.server == other.server,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    /// It takes writes and is not replicating, as is also true of a MySQL replica that has been stopped.
    Primary,
    /// It takes writes, and this account cannot see whether it also replicates.
    Writable,
    /// It takes writes and replicates, as the primary does of a pair that follow each other.
    WritableReplica,
    ReadOnly,
    Replica,
}

impl Standing {
    pub fn takes_writes(self) -> bool {
        !matches!(self, Self::ReadOnly | Self::Replica)
    }

    fn replicates(self) -> bool {
        matches!(self, Self::Replica | Self::WritableReplica)
    }
}

/// The sort of host that a pool wants. All but the first are values of libpq's `target_session_attrs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    /// The host that takes writes, which is kept if it turns read-only. A single host is not asked.
    Writer,
    ReadWrite,
    Primary,
    ReadOnly,
    Standby,
    PreferStandby,
    Any,
}

impl Target {
    /// What a pool wants whose URL does not say.
    pub fn usual(is_replica: bool) -> Self {
        if is_replica { Self::Any } else { Self::Writer }
    }

    pub fn expects_read_only(self) -> bool {
        matches!(self, Self::ReadOnly | Self::Standby | Self::PreferStandby)
    }

    pub fn is_for_writes(self) -> bool {
        matches!(self, Self::Writer | Self::ReadWrite | Self::Primary)
    }

    pub fn wants(self, standing: Standing) -> bool {
        match self {
            Self::Writer | Self::ReadWrite => standing.takes_writes(),
            Self::Primary => standing != Standing::Replica,
            Self::ReadOnly => !standing.takes_writes(),
            Self::Standby | Self::PreferStandby => standing.replicates(),
            Self::Any => true,
        }
    }
}
