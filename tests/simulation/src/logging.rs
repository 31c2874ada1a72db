//! The log of all processes: read for the coordinator's warnings, and shown when a seed is replayed.

use std::cell::RefCell;
use std::fmt::{Debug, Write as _};
use std::io::{self, Write as _};

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::runtime::{self, now};

thread_local! {
    static WARNINGS: RefCell<Vec<String>> = RefCell::default();
}

struct Logger {
    is_shown: bool,
}

pub(crate) fn install(is_shown: bool) {
    _ = tracing::subscriber::set_global_default(
        tracing_subscriber::registry().with(Logger { is_shown }),
    );
}

/// The coordinators' warnings on this thread, since the last call.
pub(crate) fn take_warnings() -> Vec<String> {
    WARNINGS.take()
}

fn is_warning(metadata: &Metadata<'_>) -> bool {
    *metadata.level() == Level::WARN && metadata.target().starts_with("millrace_coordinator_core")
}

impl<S: Subscriber> Layer<S> for Logger {
    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        self.is_shown || is_warning(metadata)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| match field.name() {
            "message" => _ = write!(line, " {value:?}"),
            name => _ = write!(line, " {name}={value:?}"),
        });
        if self.is_shown {
            let who = runtime::current().map(|it| it.name().to_owned()).unwrap_or_default();
            _ = writeln!(io::stdout(), "{:9.4} {who:13}{line}", now().0.as_secs_f64());
        }
        if is_warning(event.metadata()) {
            WARNINGS.with_borrow_mut(|all| all.push(line));
        }
    }
}
