"""librdkafka's settings for a cluster whose brokers come and go."""

# Only patience is changed, so that a test does not wait a minute to notice a silent broker.
IMPATIENT = {
    "socket.timeout.ms": 6000,
    "socket.connection.setup.timeout.ms": 5000,
    "reconnect.backoff.max.ms": 500,
    "topic.metadata.refresh.interval.ms": 1000,
    "log_level": 2,
}


def settings(bootstrap: str, overrides: dict | None = None) -> dict:
    return {"bootstrap.servers": bootstrap, **IMPATIENT, **(overrides or {})}
