//! The broker: the Kafka protocol, replication streams and the data volume.
