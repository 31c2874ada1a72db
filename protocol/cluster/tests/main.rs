mod access;
mod history;
mod settings;
