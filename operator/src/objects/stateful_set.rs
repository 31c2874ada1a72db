//! The brokers' StatefulSet.

use k8s_openapi::DeepMerge;
use k8s_openapi::api::apps::v1::{StatefulSet, StatefulSetSpec, StatefulSetUpdateStrategy};
use k8s_openapi::api::core::v1::{
    self, PersistentVolumeClaim, PersistentVolumeClaimSpec, PersistentVolumeClaimVolumeSource, Pod,
    PodSpec, PodTemplateSpec, VolumeMount, VolumeResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use kube::ResourceExt;
use millrace_crds::{PEER_PORT, RESTART_ANNOTATION, Size, Storage};
use serde_json::json;

use super::Component::{Broker, Coordinator};
use super::{COORDINATOR_PORT, POD_NAME_LABEL, ValidatedSpec, host, listener, pinning, pod};

const DATA_VOLUME: &str = "data";
const VOLUME_DIR: &str = "/var/lib/millrace";

/// `running` is the StatefulSet that exists. Its claim template is immutable, so it is kept.
pub(crate) fn build(
    validated: &ValidatedSpec,
    replicas: i32,
    running: Option<&StatefulSet>,
) -> StatefulSet {
    let cluster = validated.cluster;
    let volume =
        running.and_then(Volume::of).unwrap_or_else(|| Volume::from(&cluster.spec.storage));
    let mut metadata = Broker.metadata(cluster, Broker.name(cluster));
    let inputs = [json!(cluster.spec.resources), json!(cluster.spec.affinity)];
    let inputs = inputs.into_iter().chain(listener::inputs(validated)).collect();
    let mut template = pinning::choose_template(
        validated,
        inputs,
        template(validated),
        running.map(|running| &running.metadata),
        &mut metadata,
    );
    // Removing the annotation from the cluster does not request a restart.
    let last = running.and_then(|running| {
        running.spec.as_ref()?.template.metadata.as_ref()?.annotations.as_ref()
    });
    if let Some(value) = cluster
        .annotations()
        .get(RESTART_ANNOTATION)
        .or(last.and_then(|annotations| annotations.get(RESTART_ANNOTATION)))
    {
        let annotations =
            template.metadata.get_or_insert_default().annotations.get_or_insert_default();
        annotations.insert(RESTART_ANNOTATION.to_owned(), value.clone());
    }
    let spec = StatefulSetSpec {
        replicas: Some(replicas),
        service_name: Some(Broker.headless_name(cluster)),
        selector: Broker.selector(cluster),
        pod_management_policy: Some("Parallel".into()),
        // The operator restarts brokers itself, when the coordinator says that it is safe.
        update_strategy: Some(StatefulSetUpdateStrategy {
            type_: Some("OnDelete".into()),
            rolling_update: None,
        }),
        template,
        volume_claim_templates: Some(vec![volume.claim()]),
        ..Default::default()
    };
    StatefulSet { metadata, spec: Some(spec), status: None }
}

/// Gives `wanted` the pod template of `running`, so that applying it replaces no pod.
pub(crate) fn keep_template(wanted: &mut StatefulSet, running: &StatefulSet) {
    pinning::keep(&running.metadata, &mut wanted.metadata);
    if let (Some(wanted), Some(running)) = (&mut wanted.spec, &running.spec) {
        wanted.template = running.template.clone();
    }
}

/// The pod that the StatefulSet creates for a broker, as admission policies see it.
pub(crate) fn pod_for(brokers: &StatefulSet, id: i32) -> Pod {
    let (set, name) = (brokers.name_any(), format!("{}-{id}", brokers.name_any()));
    let StatefulSetSpec { template, service_name, .. } = brokers.spec.clone().unwrap_or_default();
    let mut spec = template.spec.unwrap_or_default();
    (spec.hostname, spec.subdomain) = (Some(name.clone()), service_name);
    let claim =
        PersistentVolumeClaimVolumeSource { claim_name: claim_name(&set, id), read_only: None };
    let volumes = spec.volumes.get_or_insert_default();
    volumes.retain(|volume| volume.name != DATA_VOLUME);
    volumes.push(v1::Volume {
        name: DATA_VOLUME.into(),
        persistent_volume_claim: Some(claim),
        ..Default::default()
    });

    let ObjectMeta { mut labels, annotations, .. } = template.metadata.unwrap_or_default();
    labels.get_or_insert_default().insert(POD_NAME_LABEL.into(), name.clone());
    let owner = OwnerReference {
        api_version: "apps/v1".into(),
        kind: "StatefulSet".into(),
        name: set,
        // A StatefulSet that does not exist yet has no uid. A dry run does not look the owner up.
        uid: brokers.uid().unwrap_or_else(|| "unknown".into()),
        controller: Some(true),
        block_owner_deletion: None,
    };
    let (name, owner_references) = (Some(name), Some(vec![owner]));
    let metadata = ObjectMeta { name, labels, annotations, owner_references, ..Default::default() };
    Pod { metadata, spec: Some(spec), status: None }
}

pub(crate) fn claim_name(brokers: &str, id: i32) -> String {
    format!("{DATA_VOLUME}-{brokers}-{id}")
}

fn template(validated: &ValidatedSpec) -> PodTemplateSpec {
    let cluster = validated.cluster;
    let coordinators = host(cluster, &Coordinator.headless_name(cluster));
    let [listening, advertising] = listener::flags(validated);
    // Changing the order of these flags would restart every broker.
    let flags = [
        vec![
            ("--id", "$(POD_NAME)".to_owned()),
            ("--coordinator", format!("{coordinators}:{COORDINATOR_PORT}")),
        ],
        listening,
        vec![("--peer-listen", pod::own_address(PEER_PORT))],
        advertising,
        // A subdirectory is used, because a volume's root may hold `lost+found`.
        vec![("--data-dir", format!("{VOLUME_DIR}/data"))],
    ];
    let names: Vec<_> = validated.listeners.iter().map(listener::port_name).collect();
    let ports = names
        .iter()
        .zip(&validated.listeners)
        .map(|(name, listener)| (name.as_str(), listener.pod_port()));
    let ports: Vec<_> = ports.chain([("peer", PEER_PORT)]).collect();
    let mut container = pod::container(validated, Broker, &flags.concat(), &ports);
    container.resources = cluster.spec.resources.clone().or(Some(pod::requests("250m", "512Mi")));
    // The probe allows an hour, since killing a broker that is recovering its logs only makes it
    // start over.
    container.startup_probe = Some(pod::probe("/livez", 2, 1800));
    container.volume_mounts.get_or_insert_default().push(VolumeMount {
        name: DATA_VOLUME.into(),
        mount_path: VOLUME_DIR.into(),
        ..Default::default()
    });

    let mut affinity = validated.affinity.clone();
    affinity.pod_anti_affinity.get_or_insert_with(|| pod::anti_affinity(Broker.selector(cluster)));
    let mut spec = PodSpec {
        affinity: Some(affinity),
        automount_service_account_token: Some(false),
        // A broker gets ten seconds to hand over its leaderships, and the rest to fsync. Deleting a
        // namespace takes half of this period, however soon its pods stop.
        termination_grace_period_seconds: Some(60),
        ..pod::spec(validated, Broker, container)
    };
    listener::mount(validated, &mut spec);

    let mut template = pod::template(validated, Broker, spec);
    template.merge_from(validated.pod_template.clone());
    // Selectors and watches depend on these labels.
    let labels = template.metadata.get_or_insert_default().labels.get_or_insert_default();
    labels.extend(Broker.labels(cluster));
    template
}

/// What a claim asks for.
pub(crate) struct Volume {
    pub size: Size,
    pub class: Option<String>,
}

impl From<&Storage> for Volume {
    fn from(storage: &Storage) -> Self {
        Self { size: storage.size.clone(), class: storage.storage_class_name.clone() }
    }
}

impl Volume {
    pub(crate) fn of(running: &StatefulSet) -> Option<Self> {
        let claim =
            running.spec.as_ref()?.volume_claim_templates.as_ref()?.first()?.spec.as_ref()?;
        let size = claim.resources.as_ref()?.requests.as_ref()?.get("storage")?;
        Some(Self { size: Size(size.clone()), class: claim.storage_class_name.clone() })
    }

    /// Kubernetes adds the selector's labels to each claim, and no owner.
    fn claim(self) -> PersistentVolumeClaim {
        let requests = Some([("storage".to_owned(), self.size.0)].into());
        let spec = PersistentVolumeClaimSpec {
            access_modes: Some(vec!["ReadWriteOnce".into()]),
            resources: Some(VolumeResourceRequirements { requests, limits: None }),
            storage_class_name: self.class,
            ..Default::default()
        };
        let metadata = ObjectMeta { name: Some(DATA_VOLUME.into()), ..Default::default() };
        PersistentVolumeClaim { metadata, spec: Some(spec), status: None }
    }
}
