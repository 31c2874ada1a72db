"""Object storage against SeaweedFS. See docs/reference/performance.md."""
