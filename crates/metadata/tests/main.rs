mod access;
mod clock;
mod history;
mod levels;
mod settings;
