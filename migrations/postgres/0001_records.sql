CREATE TABLE circuit_breaker_records (
    namespace text NOT NULL,
    kind text NOT NULL,
    key text NOT NULL,
    value text NOT NULL,
    -- Milliseconds since 1970 on this server's clock.
    expires_at bigint NOT NULL,
    PRIMARY KEY (namespace, kind, key)
);
