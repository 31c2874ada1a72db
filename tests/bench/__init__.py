"""Millrace beside Apache Kafka, and as it grows. See docs/reference/performance.md."""
