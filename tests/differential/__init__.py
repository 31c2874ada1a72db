"""Sends the same raw requests to Apache Kafka and to Millrace, and compares the responses.

`scenarios` says what is sent, `intended` what may differ, and `rig` does the rest.

MILLRACE_DIFF_KAFKA   the addresses of a running Kafka, as `python -m differential` prints them
MILLRACE_DIFF_SECURED_KAFKA  the same for the secured one, from `python -m differential secured`
MILLRACE_DIFF_SELF=1  puts that one Kafka on both sides, to show that a scenario is deterministic
MILLRACE_DIFF_SHOW=1  prints Kafka's responses too (with pytest's -s)
"""
