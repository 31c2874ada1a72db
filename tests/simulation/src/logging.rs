//! The log of all processes of a run, with the simulated time and the process of each line.

use std::fmt::{Debug, Write as _};

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::environment::executor::{current, now};

struct Logger {
    max_level: Level,
    write_line: fn(String),
}

pub(crate) fn install(max_level: Level, write_line: fn(String)) {
    let subscriber = tracing_subscriber::registry().with(Logger { max_level, write_line });
    tracing::subscriber::set_global_default(subscriber).expect("the log is installed only once");
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= self.max_level
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = format!("{:9.4} {:13}", now().0.as_secs_f64(), current().name());
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => _ = write!(line, " {value:?}"),
            name => _ = write!(line, " {name}={value:?}"),
        });
        (self.write_line)(line);
    }
}
