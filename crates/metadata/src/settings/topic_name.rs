//! Kafka's rules for a topic's name.

const MAX_CHARACTERS: usize = 249;

/// The internal topic that holds consumer groups and their offsets.
pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
/// The internal topic that holds the state of transactions.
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

/// Checks the syntax of the name. The coordinator checks whether it collides with the name of
/// another topic.
pub fn check_topic_name(name: &str) -> Result<(), TopicNameError> {
    let is_illegal = |character: &char| {
        !(character.is_ascii_alphanumeric() || matches!(character, '.' | '_' | '-'))
    };
    match name.chars().count() {
        0 => Err(TopicNameError::Empty),
        length if length > MAX_CHARACTERS => Err(TopicNameError::TooLong(length)),
        _ if name == "." || name == ".." => Err(TopicNameError::Dots),
        _ => match name.chars().find(is_illegal) {
            Some(character) => Err(TopicNameError::Character { name: name.to_owned(), character }),
            None => Ok(()),
        },
    }
}
