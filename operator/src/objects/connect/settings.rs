//! A worker's properties file and its Log4j configuration.

use millrace_crds::properties;
use millrace_crds::{LogLevel, StreamConnect};
use millrace_metadata::Config;

use super::files::SECRETS_DIR;
use super::{REST_PORT, name};
use crate::connect::{ClientSettings, Redactor};

pub(super) fn worker(
    connect: &StreamConnect,
    declared: &Config,
    access: &ClientSettings,
    has_secrets: bool,
) -> String {
    let (group, json) = (name(connect), "org.apache.kafka.connect.json.JsonConverter");
    let mut config = Config::new();
    let mut set = |key: &str, value: &str| config.insert(key.to_owned(), value.to_owned());
    for (store, topic) in [("config", "configs"), ("offset", "offsets"), ("status", "status")] {
        set(&format!("{store}.storage.topic"), &format!("{group}-{topic}"));
        // Uses the cluster's default, since Connect's own default is 3 regardless of the number of
        // brokers.
        set(&format!("{store}.storage.replication.factor"), "-1");
    }
    set("group.id", &group);
    set("key.converter", json);
    set("value.converter", json);
    set("plugin.path", "/opt/kafka/plugins");
    // By default Connect keeps a lost worker's tasks idle for five minutes, but a pod never comes
    // back.
    set("scheduled.rebalance.max.delay.ms", "3000");
    set("listeners", &format!("http://:{REST_PORT}"));
    config.extend(declared.clone());

    // The provider fails to start if its directory does not exist.
    if has_secrets {
        let others = config
            .get("config.providers")
            .map(|providers| format!(",{providers}"))
            .unwrap_or_default();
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

/// Redacts the log, because Connect logs each connector's settings with the Secrets' values filled
/// in, and also its failures.
pub(super) fn logging(level: LogLevel, redactor: &Redactor) -> String {
    let replace = redactor.java_pattern().map(|pattern| {
        format!(r#"<Replace regex="{pattern}" replacement="{}"/>"#, Redactor::PLACEHOLDER)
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
