//! One replica of a partition, as a state machine.
