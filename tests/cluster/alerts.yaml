# Scenarios for `promtool test rules`.
rule_files: [../../charts/millrace/files/alerts.yaml]
tests:
  - name: a standby that takes over raises nothing, and the loss of both does
    interval: 1m
    input_series:
      - series: 'up{namespace="shop",millrace_cluster="events",pod="broker"}'
        values: 1x20
      - series: 'millrace_coordinator_active{namespace="shop",millrace_cluster="events",pod="a"}'
        values: 1x4 stale
      - series: 'millrace_coordinator_active{namespace="shop",millrace_cluster="events",pod="b"}'
        values: 0x5 1x4 stale
    alert_rule_test:
      - eval_time: 7m
        alertname: MillraceNoActiveCoordinator
        exp_alerts: []
      - eval_time: 14m
        alertname: MillraceNoActiveCoordinator
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: critical}
            exp_annotations:
              summary: 'shop/events has no active coordinator, and cannot fail over.'
              runbook_url: docs/runbook.md#millracenoactivecoordinator
  - name: an outage is timed across a change of coordinator
    interval: 1m
    input_series:
      - series: 'millrace_coordinator_under_replicated_partitions{namespace="shop",millrace_cluster="events",pod="a"}'
        values: 4x9 stale
      - series: 'millrace_coordinator_under_replicated_partitions{namespace="shop",millrace_cluster="events",pod="b"}'
        values: _x10 4x9
    alert_rule_test:
      - eval_time: 14m
        alertname: MillraceUnderReplicated
        exp_alerts: []
      - eval_time: 15m
        alertname: MillraceUnderReplicated
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: warning}
            exp_annotations:
              summary: '4 partitions of shop/events have a replica out of sync.'
              runbook_url: docs/runbook.md#millraceunderreplicated
  - name: of two volumes with as little room, only the one that is filling is reported
    interval: 1m
    input_series:
      - series: 'millrace_broker_volume_size_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 1000x60
      - series: 'millrace_broker_volume_available_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 420-2x60
      - series: 'millrace_broker_volume_size_bytes{namespace="shop",millrace_cluster="events",broker="1"}'
        values: 1000x60
      - series: 'millrace_broker_volume_available_bytes{namespace="shop",millrace_cluster="events",broker="1"}'
        values: 300x60
    alert_rule_test:
      - eval_time: 20m
        alertname: MillraceVolumeFillingUp
        exp_alerts: []
      - eval_time: 60m
        alertname: MillraceVolumeFillingUp
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", severity: warning}
            exp_annotations:
              summary: 'Broker 0 of shop/events has 30% of its volume left.'
              runbook_url: docs/runbook.md#millracevolumefillingup
  - name: a stall is timed across a move of the group to another broker
    interval: 1m
    input_series:
      - series: 'millrace_group_verdict{namespace="shop",millrace_cluster="events",pod="a",group="billing",verdict="stalled"}'
        values: 0 1x2 stale
      - series: 'millrace_group_verdict{namespace="shop",millrace_cluster="events",pod="b",group="billing",verdict="stalled"}'
        values: _x4 1x5
    alert_rule_test:
      - eval_time: 5m
        alertname: MillraceGroupStalled
        exp_alerts: []
      - eval_time: 6m
        alertname: MillraceGroupStalled
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, group: billing, severity: warning}
            exp_annotations:
              summary: 'The group "billing" on shop/events has members, and makes no progress.'
              runbook_url: docs/runbook.md#millracegroupstalled
  - name: a shrinking lead matters only to a group that is behind
    interval: 1m
    input_series:
      - series: 'millrace_group_partition_lead_records{namespace="shop",millrace_cluster="events",group="slow",topic="t",partition="0"}'
        values: 1000-10x60
      - series: 'millrace_group_partition_verdict{namespace="shop",millrace_cluster="events",group="slow",topic="t",partition="0",verdict="lagging"}'
        values: 1x60
      - series: 'millrace_group_partition_lead_records{namespace="shop",millrace_cluster="events",group="prompt",topic="t",partition="0"}'
        values: 1000-10x60
      - series: 'millrace_group_partition_verdict{namespace="shop",millrace_cluster="events",group="prompt",topic="t",partition="0",verdict="ok"}'
        values: 1x60
      - series: 'millrace_group_partition_lead_records{namespace="shop",millrace_cluster="events",group="new",topic="t",partition="0"}'
        values: 0x60
      - series: 'millrace_group_partition_verdict{namespace="shop",millrace_cluster="events",group="new",topic="t",partition="0",verdict="stopped"}'
        values: 1x60
    alert_rule_test:
      - eval_time: 30m
        alertname: MillraceGroupNearRetention
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, group: slow, severity: warning}
            exp_annotations:
              summary: 'The group "slow" on shop/events may be overtaken by retention within two hours.'
              runbook_url: docs/runbook.md#millracegroupnearretention
  - name: three brokers that die together do not flap
    interval: 1m
    input_series:
      - series: 'millrace_coordinator_broker_deaths_total{namespace="shop",millrace_cluster="events"}'
        values: 0x40 3x9 4x9
    alert_rule_test:
      - eval_time: 45m
        alertname: MillraceBrokersFlapping
        exp_alerts: []
      - eval_time: 55m
        alertname: MillraceBrokersFlapping
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: warning}
            exp_annotations:
              summary: 'Brokers of shop/events keep being declared dead.'
              runbook_url: docs/runbook.md#millracebrokersflapping
  - name: a loss is reported until it is acknowledged, and a possible one is not critical
    interval: 1m
    input_series:
      - series: 'millrace_coordinator_unacknowledged_losses{namespace="shop",millrace_cluster="events",kind="certain"}'
        values: 0x4 1x4 0x4
      - series: 'millrace_coordinator_unacknowledged_losses{namespace="shop",millrace_cluster="events",kind="possible"}'
        values: 1x14
    alert_rule_test:
      - eval_time: 2m
        alertname: MillraceRecordsLost
        exp_alerts: []
      - eval_time: 2m
        alertname: MillraceRecordsPossiblyLost
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: warning}
            exp_annotations:
              summary: 'shop/events may have lost its last records in a crash.'
              runbook_url: docs/runbook.md#millracerecordspossiblylost
      - eval_time: 5m
        alertname: MillraceRecordsLost
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: critical}
            exp_annotations:
              summary: 'shop/events has lost committed records.'
              runbook_url: docs/runbook.md#millracerecordslost
      - eval_time: 11m
        alertname: MillraceRecordsLost
        exp_alerts: []
  - name: a clock that is behind is reported like one that is ahead
    interval: 1m
    input_series:
      - series: 'millrace_coordinator_broker_clock_skew_seconds{namespace="shop",millrace_cluster="events",broker="0"}'
        values: -120x9
      - series: 'millrace_coordinator_broker_clock_skew_seconds{namespace="shop",millrace_cluster="events",broker="1"}'
        values: 2x9
      - series: 'millrace_coordinator_clock_skew_seconds{namespace="shop",millrace_cluster="events"}'
        values: 45x9
    alert_rule_test:
      - eval_time: 4m
        alertname: MillraceClockSkew
        exp_alerts: []
      - eval_time: 6m
        alertname: MillraceClockSkew
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", severity: warning}
            exp_annotations:
              summary: 'The clock of broker 0 of shop/events is off by 2m 0s.'
              runbook_url: docs/runbook.md#millraceclockskew
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: warning}
            exp_annotations:
              summary: 'The clock of the coordinator of shop/events is off by 45s.'
              runbook_url: docs/runbook.md#millraceclockskew
  - name: a disk that fails is reported, and one that is slow for a moment is not
    interval: 1m
    input_series:
      - series: 'millrace_coordinator_broker_disk_condition{namespace="shop",millrace_cluster="events",broker="0",condition="healthy"}'
        values: 1x9
      - series: 'millrace_coordinator_broker_disk_condition{namespace="shop",millrace_cluster="events",broker="1",condition="failing"}'
        values: 1x9
      - series: 'millrace_coordinator_broker_disk_condition{namespace="shop",millrace_cluster="events",broker="2",condition="slow"}'
        values: 0x4 1 0x3
    alert_rule_test:
      - eval_time: 5m
        alertname: MillraceDiskUnhealthy
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "1", condition: failing, severity: warning}
            exp_annotations:
              summary: 'The disk of broker 1 of shop/events is failing.'
              runbook_url: docs/runbook.md#millracediskunhealthy
  - name: only corruption that is not repaired is reported
    interval: 1m
    input_series:
      - series: 'millrace_broker_corrupt_ranges{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 2x15
      - series: 'millrace_broker_corrupt_ranges{namespace="shop",millrace_cluster="events",broker="1"}'
        values: 0x9 1x2 0x2
    alert_rule_test:
      - eval_time: 11m
        alertname: MillraceCorruptRecords
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", severity: warning}
            exp_annotations:
              summary: 'Broker 0 of shop/events has 2 corrupt ranges that it cannot repair yet.'
              runbook_url: docs/runbook.md#millracecorruptrecords
  - name: a partition that cannot be loaded is reported
    interval: 1m
    input_series:
      - series: 'millrace_broker_unreadable_coordinator_partitions{namespace="shop",millrace_cluster="events",broker="0",topic="__consumer_offsets"}'
        values: 1x5
    alert_rule_test:
      - eval_time: 2m
        alertname: MillraceCoordinatorPartitionUnreadable
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", topic: __consumer_offsets, severity: critical}
            exp_annotations:
              summary: 'Broker 0 of shop/events cannot load 1 partitions of __consumer_offsets.'
              runbook_url: docs/runbook.md#millracecoordinatorpartitionunreadable
  - name: a full budget matters only where it rejects clients
    interval: 1m
    input_series:
      - series: 'millrace_broker_memory_used_bytes{namespace="shop",millrace_cluster="events",broker="0",part="group_state"}'
        values: 65x9
      - series: 'millrace_broker_memory_budget_bytes{namespace="shop",millrace_cluster="events",broker="0",part="group_state"}'
        values: 100x9
      - series: 'millrace_broker_memory_used_bytes{namespace="shop",millrace_cluster="events",broker="0",part="producer_state"}'
        values: 100x9
      - series: 'millrace_broker_memory_budget_bytes{namespace="shop",millrace_cluster="events",broker="0",part="producer_state"}'
        values: 100x9
    alert_rule_test:
      - eval_time: 6m
        alertname: MillraceMemoryBudgetUsedUp
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", part: group_state, severity: warning}
            exp_annotations:
              summary: 'Broker 0 of shop/events has used 65% of its memory for group_state.'
              runbook_url: docs/runbook.md#millracememorybudgetusedup
  - name: a mirror is stuck with a stalled promotion, an unreachable source, or a lag that it does not work on
    interval: 1m
    input_series:
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="stalled",broker="0"}'
        values: 0x30
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="stalled",broker="0"}'
        values: 0+100x30
      - series: 'millrace_mirror_lag_records{namespace="shop",millrace_cluster="events",mirror="stalled"}'
        values: 0x30
      - series: 'millrace_mirror_problems{namespace="shop",millrace_cluster="events",mirror="stalled",kind="lasting"}'
        values: 1x30
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="unreachable",broker="0"}'
        values: 0x30
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="unreachable",broker="0"}'
        values: 5x30
      - series: 'millrace_mirror_problems{namespace="shop",millrace_cluster="events",mirror="unreachable",kind="passing"}'
        values: 1x30
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="idle",broker="0"}'
        values: 0x30
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="idle",broker="0"}'
        values: 5x30
      - series: 'millrace_mirror_lag_records{namespace="shop",millrace_cluster="events",mirror="idle"}'
        values: 900+10x30
    alert_rule_test:
      - eval_time: 9m
        alertname: MillraceMirrorStuck
        exp_alerts: []
      - eval_time: 12m
        alertname: MillraceMirrorStuck
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, mirror: stalled, severity: warning}
            exp_annotations:
              summary: 'The mirror stalled of shop/events cannot copy, or cannot finish its promotion.'
              runbook_url: docs/runbook.md#millracemirrorstuck
          - exp_labels: {namespace: shop, millrace_cluster: events, mirror: unreachable, severity: warning}
            exp_annotations:
              summary: 'The mirror unreachable of shop/events cannot copy, or cannot finish its promotion.'
              runbook_url: docs/runbook.md#millracemirrorstuck
          - exp_labels: {namespace: shop, millrace_cluster: events, mirror: idle, severity: warning}
            exp_annotations:
              summary: 'The mirror idle of shop/events cannot copy, or cannot finish its promotion.'
              runbook_url: docs/runbook.md#millracemirrorstuck
  - name: a mirror that is paused, promoted, busy or only interrupted is not stuck
    interval: 1m
    input_series:
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="paused",broker="0"}'
        values: 1x30
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="paused",broker="0"}'
        values: 5x30
      - series: 'millrace_mirror_lag_records{namespace="shop",millrace_cluster="events",mirror="paused"}'
        values: 900x30
      - series: 'millrace_mirror_problems{namespace="shop",millrace_cluster="events",mirror="paused",kind="lasting"}'
        values: 1x30
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="promoted",broker="0"}'
        values: 0x5 stale
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="promoted",broker="0"}'
        values: 5x5 stale
      - series: 'millrace_mirror_lag_records{namespace="shop",millrace_cluster="events",mirror="promoted"}'
        values: 900x5 stale
      - series: 'millrace_mirror_problems{namespace="shop",millrace_cluster="events",mirror="promoted",kind="lasting"}'
        values: 1x5 stale
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="busy",broker="0"}'
        values: 0x30
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="busy",broker="0"}'
        values: 0+100x30
      - series: 'millrace_mirror_lag_records{namespace="shop",millrace_cluster="events",mirror="busy"}'
        values: 900x30
      - series: 'millrace_mirror_problems{namespace="shop",millrace_cluster="events",mirror="busy",kind="remark"}'
        values: 1x30
      - series: 'millrace_mirror_paused{namespace="shop",millrace_cluster="events",mirror="interrupted",broker="0"}'
        values: 0x30
      - series: 'millrace_mirror_fetched_bytes_total{namespace="shop",millrace_cluster="events",mirror="interrupted",broker="0"}'
        values: 5x30
      - series: 'millrace_mirror_lag_records{namespace="shop",millrace_cluster="events",mirror="interrupted"}'
        values: 0x30
      - series: 'millrace_mirror_problems{namespace="shop",millrace_cluster="events",mirror="interrupted",kind="passing"}'
        values: 1x5 0x25
    alert_rule_test:
      - eval_time: 12m
        alertname: MillraceMirrorStuck
        exp_alerts: []
  - name: a certificate warns on its last day, and is critical once it has expired
    interval: 1m
    input_series:
      - series: 'millrace_broker_certificate_expiry_timestamp_seconds{namespace="shop",millrace_cluster="events",broker="0",listener="old"}'
        values: 1800x60
      - series: 'millrace_broker_certificate_expiry_timestamp_seconds{namespace="shop",millrace_cluster="events",broker="0",listener="new"}'
        values: 9000000x60
    alert_rule_test:
      - eval_time: 20m
        alertname: MillraceCertificateExpiring
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, listener: old, severity: warning}
            exp_annotations:
              summary: 'The certificate of the listener old of shop/events expires in 10m 0s.'
              runbook_url: docs/runbook.md#millracecertificateexpiring
      - eval_time: 20m
        alertname: MillraceCertificateExpired
        exp_alerts: []
      - eval_time: 31m
        alertname: MillraceCertificateExpired
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, listener: old, severity: critical}
            exp_annotations:
              summary: 'The certificate of the listener old of shop/events has expired, so its clients cannot connect.'
              runbook_url: docs/runbook.md#millracecertificateexpired
  - name: a backup is late by the measure of its own interval
    interval: 1m
    input_series:
      - series: 'millrace_backup_age_seconds{namespace="shop",millrace_cluster="events"}'
        values: 0+60x30
      - series: 'millrace_backup_interval_seconds{namespace="shop",millrace_cluster="events"}'
        values: 10x30
      - series: 'millrace_backup_age_seconds{namespace="shop",millrace_cluster="hourly"}'
        values: 0+60x30
      - series: 'millrace_backup_interval_seconds{namespace="shop",millrace_cluster="hourly"}'
        values: 3600x30
    alert_rule_test:
      - eval_time: 6m
        alertname: MillraceBackupLate
        exp_alerts: []
      - eval_time: 20m
        alertname: MillraceBackupLate
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, severity: critical}
            exp_annotations:
              summary: 'shop/events has not completed a backup for 20m 0s.'
              runbook_url: docs/runbook.md#millracebackuplate
  - name: an outage of the bucket warns long before a volume is full, and a growing tail alone does not
    interval: 1m
    input_series:
      - series: 'millrace_object_storage_pending_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 0+128x60
      - series: 'millrace_broker_volume_available_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 92160-128x60
      - series: 'millrace_broker_volume_size_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 102400x60
      - series: 'millrace_object_storage_problems{namespace="shop",millrace_cluster="events",reason="BucketUnavailable"}'
        values: 1x60
      - series: 'millrace_object_storage_pending_bytes{namespace="shop",millrace_cluster="healthy",broker="0"}'
        values: 0+128x60
      - series: 'millrace_broker_volume_available_bytes{namespace="shop",millrace_cluster="healthy",broker="0"}'
        values: 92160-128x60
      - series: 'millrace_broker_volume_size_bytes{namespace="shop",millrace_cluster="healthy",broker="0"}'
        values: 102400x60
      - series: 'millrace_object_storage_pending_bytes{namespace="shop",millrace_cluster="slow",broker="0"}'
        values: 30720x60
      - series: 'millrace_broker_volume_available_bytes{namespace="shop",millrace_cluster="slow",broker="0"}'
        values: 40960x60
      - series: 'millrace_broker_volume_size_bytes{namespace="shop",millrace_cluster="slow",broker="0"}'
        values: 102400x60
      - series: 'millrace_object_storage_problems{namespace="shop",millrace_cluster="slow",reason="Detaching"}'
        values: 1x60
    alert_rule_test:
      - eval_time: 24m
        alertname: MillraceObjectStorageProblem
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, reason: BucketUnavailable, severity: warning}
            exp_annotations:
              summary: 'shop/events has a problem with object storage: BucketUnavailable.'
              runbook_url: docs/runbook.md#millraceobjectstorageproblem
      - eval_time: 24m
        alertname: MillraceUploadsFallingBehind
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", severity: warning}
            exp_annotations:
              summary: 'Broker 0 of shop/events has 3kiB to upload, and its volume may fill.'
              runbook_url: docs/runbook.md#millraceuploadsfallingbehind
          - exp_labels: {namespace: shop, millrace_cluster: slow, broker: "0", severity: warning}
            exp_annotations:
              summary: 'Broker 0 of shop/slow has 30kiB to upload, and its volume may fill.'
              runbook_url: docs/runbook.md#millraceuploadsfallingbehind
  - name: a volume that caches a bucket is meant to fill to 70%
    interval: 1m
    input_series:
      - series: 'millrace_broker_volume_available_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 390-3x60
      - series: 'millrace_broker_volume_size_bytes{namespace="shop",millrace_cluster="events",broker="0"}'
        values: 1000x60
      - series: 'millrace_object_storage_size_bytes{namespace="shop",millrace_cluster="events",kind="history"}'
        values: 5000x60
    alert_rule_test:
      - eval_time: 30m
        alertname: MillraceVolumeFillingUp
        exp_alerts: []
      - eval_time: 63m
        alertname: MillraceVolumeFillingUp
        exp_alerts:
          - exp_labels: {namespace: shop, millrace_cluster: events, broker: "0", severity: warning}
            exp_annotations:
              summary: 'Broker 0 of shop/events has 21% of its volume left.'
              runbook_url: docs/runbook.md#millracevolumefillingup
