//! The coordinator's decisions, as a state machine.
