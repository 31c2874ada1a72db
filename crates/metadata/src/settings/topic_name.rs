//! Kafka's rules for a topic's name.

const MAX_CHARACTERS: usize = 249;

/// Holds the state of consumer groups.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// Holds the state of transactions.
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether only brokers write to a topic of this name.
pub fn is_internal_topic(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(&name)
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TopicNameError {
    #[error("a topic's name cannot be empty")]
    Empty,
    #[error("a topic's name cannot be \".\" or \"..\"")]
    Dots,
    #[error("a topic's name has at most {MAX_CHARACTERS} characters, and this one has {0}")]
    TooLong(usize),
    #[error(
        "the topic name {name:?} contains {character:?}: \
         only ASCII letters, digits, '.', '_' and '-' are allowed"
    )]
    Character { name: String, character: char },
}

/// Checks the name alone. Whether it collides with another topic's is the coordinator's to say.
pub fn check_topic_name(name: &str) -> Result<(), TopicNameError> {
    let illegal = |c: &char| !(c.is_ascii_alphanumeric() || matches!(c, '.' | '_' | '-'));
    match name.chars().count() {
        0 => Err(TopicNameError::Empty),
        length if length > MAX_CHARACTERS => Err(TopicNameError::TooLong(length)),
        _ if name == "." || name == ".." => Err(TopicNameError::Dots),
        _ => match name.chars().find(illegal) {
            Some(character) => Err(TopicNameError::Character { name: name.to_owned(), character }),
            None => Ok(()),
        },
    }
}
