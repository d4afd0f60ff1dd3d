CREATE TABLE circuit_breaker_records (
    namespace TEXT NOT NULL,
    kind TEXT NOT NULL,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    -- Milliseconds since 1970 on this host's clock.
    expires_at INTEGER NOT NULL,
    PRIMARY KEY (namespace, kind, key)
);
