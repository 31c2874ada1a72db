"""A seeded run of random faults on real processes. See docs/internals/testing.md."""
