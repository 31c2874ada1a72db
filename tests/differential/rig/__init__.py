"""Speaks the protocol, keeps transcripts and compares them. It knows no scenario."""
