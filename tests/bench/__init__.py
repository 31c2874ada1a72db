"""Millrace beside Apache Kafka, under Kafka's own load generator. See docs/performance.md."""
