//! The text of a worker's settings, and of its log's.

use millrace_crds::properties;
use millrace_crds::{LogLevel, StreamConnect};
use millrace_metadata::Config;

use super::files::SECRETS_DIR;
use super::{REST_PORT, name};
use crate::connect::{Access, Hidden};

pub(super) fn worker(
    connect: &StreamConnect,
    declared: &Config,
    access: &Access,
    has_secrets: bool,
) -> String {
    let (group, json) = (name(connect), "org.apache.kafka.connect.json.JsonConverter");
    let mut config = Config::new();
    let mut set = |key: &str, value: &str| config.insert(key.to_owned(), value.to_owned());
    for (store, topic) in [("config", "configs"), ("offset", "offsets"), ("status", "status")] {
        set(&format!("{store}.storage.topic"), &format!("{group}-{topic}"));
        // The cluster's default, since Connect's own is 3 whatever the number of brokers.
        set(&format!("{store}.storage.replication.factor"), "-1");
    }
    set("group.id", &group);
    set("key.converter", json);
    set("value.converter", json);
    set("plugin.path", "/opt/kafka/plugins");
    // Connect would keep a lost worker's tasks idle for five minutes, and a pod never comes back.
    set("scheduled.rebalance.max.delay.ms", "3000");
    set("listeners", &format!("http://:{REST_PORT}"));
    config.extend(declared.clone());

    // The provider refuses to start with a folder that does not exist.
    if has_secrets {
        let others = config.get("config.providers").map(|it| format!(",{it}")).unwrap_or_default();
        let class = "org.apache.kafka.common.config.provider.DirectoryConfigProvider";
        config.extend([
            ("config.providers".into(), format!("secret{others}")),
            ("config.providers.secret.class".into(), class.into()),
            ("config.providers.secret.param.allowed.paths".into(), SECRETS_DIR.into()),
        ]);
    }
    let mut text = properties::java(config);
    for prefix in StreamConnect::CLIENT_PREFIXES {
        text.extend(access.properties.lines().map(|line| format!("{prefix}{line}\n")));
    }
    text
}

/// Connect logs each connector's settings with the Secrets' values filled in, and its failures.
pub(super) fn logging(level: LogLevel, hidden: &Hidden) -> String {
    let replace = hidden.java_pattern().map(|pattern| {
        format!(r#"<Replace regex="{pattern}" replacement="{}"/>"#, Hidden::STAND_IN)
    });
    let replace = replace.unwrap_or_default();
    // `Replace` sees a stack trace only if the pattern names it. The REST server would log each probe.
    format!(
        r#"<Configuration shutdownHook="disable">
  <Appenders>
    <Console name="out">
      <PatternLayout pattern="[%d] %p %X{{connector.context}}%m (%c)%n%ex">{replace}</PatternLayout>
    </Console>
  </Appenders>
  <Loggers>
    <Logger name="org.apache.kafka.connect.runtime.rest.RestServer" level="Warn"/>
    <Root level="{level:?}"><AppenderRef ref="out"/></Root>
  </Loggers>
</Configuration>
"#
    )
}
