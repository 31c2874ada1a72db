//! What listeners put in the brokers' pods.

use k8s_openapi::api::core::v1::{KeyToPath, Pod, PodSpec, VolumeMount};
use millrace_crds::{Authentication, Listener};
use millrace_metadata::PLAIN_LISTENER;
use serde_json::{Value, json};

use super::Component::Broker;
use super::pod::{self, TLS_DIR};
use super::secret::{CA, CLIENTS_CA, LISTENER, TLS};
use super::{Plan, host};

const OWN_DIR: &str = "/etc/millrace/listeners";

/// The flags for where the broker listens, and those for what it advertises.
pub(super) fn flags(plan: &Plan) -> [Vec<(&'static str, String)>; 2] {
    let own_host =
        format!("$(POD_NAME).{}", host(plan.cluster, &Broker.headless_name(plan.cluster)));
    let (mut listening, mut advertising) = (Vec::new(), Vec::new());
    for it in &plan.listeners {
        // Not only the pod's address: `kubectl port-forward` comes in by loopback.
        let listen = format!("0.0.0.0:{}", it.pod_port());
        let own = format!("{own_host}:{}", it.pod_port());
        if is_plain(it) {
            listening.push(("--listen", listen));
            advertising.push(("--advertise", own));
            continue;
        }
        let advertise = if it.is_external() { "declared" } else { &own };
        let mut spec = format!("name={},listen={listen},advertise={advertise}", it.name);
        match it.certificate_secret() {
            Some(_) => spec += &format!(",tls={OWN_DIR}/{}", it.name),
            None if it.tls.is_some() => spec += &format!(",tls={TLS_DIR}/{LISTENER}"),
            None => {}
        }
        match it.authentication() {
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
    let flags =
        containers.filter(|it| it.name == Broker.as_str()).flat_map(|it| it.args.iter().flatten());
    let anonymous = flags.filter(|flag| {
        flag.starts_with("--listen=")
            || (flag.ends_with(",auth=none") && !flag.contains(",advertise=declared"))
    });
    anonymous
        .filter_map(|flag| flag.split_once("listen=0.0.0.0:")?.1.split(',').next()?.parse().ok())
}

/// Mounts the certificates, in a spec whose first container and first volume are ours.
pub(super) fn mount(plan: &Plan, spec: &mut PodSpec) {
    let volumes = spec.volumes.get_or_insert_default();
    if plan.listeners.iter().any(|it| it.tls.is_some()) {
        // A broker wants a folder for each certificate, and only one volume changes all at once.
        let item = |key: String, path: String| KeyToPath { key, path, mode: None };
        let mut items = Vec::from([CA, CLIENTS_CA].map(|it| item(it.into(), it.into())));
        for end in ["crt", "key"] {
            items.push(item(format!("{TLS}.{end}"), format!("{TLS}.{end}")));
            items.push(item(format!("{LISTENER}.{end}"), format!("{LISTENER}/{TLS}.{end}")));
        }
        volumes[0].secret.get_or_insert_default().items = Some(items);
    }
    for it in &plan.listeners {
        let Some(secret) = it.certificate_secret() else { continue };
        let name = format!("listener-{}", it.name);
        volumes.push(pod::secret_volume(&name, secret.to_owned()));
        spec.containers[0].volume_mounts.get_or_insert_default().push(VolumeMount {
            name,
            mount_path: format!("{OWN_DIR}/{}", it.name),
            read_only: Some(true),
            ..Default::default()
        });
    }
}

/// What of the listeners shapes the pods, unless it is the default.
pub(super) fn inputs(plan: &Plan) -> Option<Value> {
    let shape = |it: &Listener| {
        json!([it.name, it.pod_port(), it.is_external(), it.tls, it.authentication()])
    };
    let shapes: Vec<_> = plan.listeners.iter().map(shape).collect();
    (shapes != [shape(&Listener::plain())]).then(|| shapes.into())
}

/// A listener's own name may be too long for a port's, or be that of another port.
pub(super) fn port_name(it: &Listener) -> String {
    match it.pod_port() {
        9092 => "kafka".to_owned(),
        port => format!("kafka-{port}"),
    }
}

fn is_plain(it: &Listener) -> bool {
    it.name == PLAIN_LISTENER
        && !it.is_external()
        && it.tls.is_none()
        && it.authentication() == Authentication::None
}
