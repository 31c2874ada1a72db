//! The custom resources and their validation.
