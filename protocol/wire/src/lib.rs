//! Kafka's framing, record batches and compression.
