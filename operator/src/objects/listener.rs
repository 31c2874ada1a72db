//! The flags, mounts and ports that listeners add to the brokers' pods.

use k8s_openapi::api::core::v1::{KeyToPath, Pod, PodSpec, VolumeMount};
use millrace_crds::{Authentication, Listener};
use millrace_metadata::PLAIN_LISTENER;
use serde_json::{Value, json};

use super::Component::Broker;
use super::pod::{self, TLS_DIR};
use super::secret::{CA, CLIENTS_CA, LISTENER, TLS};
use super::{ValidatedSpec, host};

const OWN_DIR: &str = "/etc/millrace/listeners";

/// The flags for where the broker listens, and those for what it advertises.
pub(super) fn flags(validated: &ValidatedSpec) -> [Vec<(&'static str, String)>; 2] {
    let own_host = format!(
        "$(POD_NAME).{}",
        host(validated.cluster, &Broker.headless_name(validated.cluster))
    );
    let (mut listening, mut advertising) = (Vec::new(), Vec::new());
    for listener in &validated.listeners {
        // The broker listens on all addresses, because `kubectl port-forward` connects through
        // loopback.
        let listen = format!("0.0.0.0:{}", listener.pod_port());
        let own = format!("{own_host}:{}", listener.pod_port());
        if is_plain(listener) {
            listening.push(("--listen", listen));
            advertising.push(("--advertise", own));
            continue;
        }
        let advertise = if listener.is_external() { "declared" } else { &own };
        let mut spec = format!("name={},listen={listen},advertise={advertise}", listener.name);
        match listener.certificate_secret() {
            Some(_) => spec += &format!(",tls={OWN_DIR}/{}", listener.name),
            None if listener.tls.is_some() => spec += &format!(",tls={TLS_DIR}/{LISTENER}"),
            None => {}
        }
        match listener.authentication() {
            Authentication::None => spec += ",auth=none",
            Authentication::Scram => spec += ",auth=scram",
            Authentication::MutualTls => {
                spec += ",auth=mutual-tls,certificates=declared";
                spec += &format!(",client-ca={TLS_DIR}/{CLIENTS_CA}");
            }
        }
        listening.push(("--listener", spec));
    }
    [listening, advertising]
}

/// The ports of the internal listeners on which this broker's pod asks for no authentication.
pub(crate) fn anonymous_ports(pod: &Pod) -> impl Iterator<Item = i32> {
    let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
    let flags = containers
        .filter(|container| container.name == Broker.as_str())
        .flat_map(|container| container.args.iter().flatten());
    let anonymous = flags.filter(|flag| {
        flag.starts_with("--listen=")
            || (flag.ends_with(",auth=none") && !flag.contains(",advertise=declared"))
    });
    anonymous
        .filter_map(|flag| flag.split_once("listen=0.0.0.0:")?.1.split(',').next()?.parse().ok())
}

/// Mounts the certificates. The first container and the first volume of `spec` must be the
/// operator's.
pub(super) fn mount(validated: &ValidatedSpec, spec: &mut PodSpec) {
    let volumes = spec.volumes.get_or_insert_default();
    if validated.listeners.iter().any(|listener| listener.tls.is_some()) {
        // A broker needs a directory for each certificate, and only files in one volume change
        // atomically.
        let item = |key: String, path: String| KeyToPath { key, path, mode: None };
        let mut items = Vec::from([CA, CLIENTS_CA].map(|file| item(file.into(), file.into())));
        for end in ["crt", "key"] {
            items.push(item(format!("{TLS}.{end}"), format!("{TLS}.{end}")));
            items.push(item(format!("{LISTENER}.{end}"), format!("{LISTENER}/{TLS}.{end}")));
        }
        volumes[0].secret.get_or_insert_default().items = Some(items);
    }
    for listener in &validated.listeners {
        let Some(secret) = listener.certificate_secret() else { continue };
        let name = format!("listener-{}", listener.name);
        volumes.push(pod::secret_volume(&name, secret.to_owned()));
        spec.containers[0].volume_mounts.get_or_insert_default().push(VolumeMount {
            name,
            mount_path: format!("{OWN_DIR}/{}", listener.name),
            read_only: Some(true),
            ..Default::default()
        });
    }
}

/// The listener fields that affect the pods, or `None` if they have their defaults.
pub(super) fn inputs(validated: &ValidatedSpec) -> Option<Value> {
    let shape = |listener: &Listener| {
        json!([
            listener.name,
            listener.pod_port(),
            listener.is_external(),
            listener.tls,
            listener.authentication()
        ])
    };
    let shapes: Vec<_> = validated.listeners.iter().map(shape).collect();
    (shapes != [shape(&Listener::plain())]).then(|| shapes.into())
}

/// The listener's name is not used: it may be too long for a port name, or clash with another
/// port's.
pub(super) fn port_name(listener: &Listener) -> String {
    match listener.pod_port() {
        9092 => "kafka".to_owned(),
        port => format!("kafka-{port}"),
    }
}

fn is_plain(listener: &Listener) -> bool {
    listener.name == PLAIN_LISTENER
        && !listener.is_external()
        && listener.tls.is_none()
        && listener.authentication() == Authentication::None
}
