mod history;
mod settings;
