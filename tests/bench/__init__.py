"""Millrace beside Apache Kafka, and as it grows. See docs/performance.md."""
