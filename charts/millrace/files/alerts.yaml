# Prometheus' rule file. The rules expect the target labels that docs/tasks/monitoring.md lists.
groups:
  - name: millrace-clusters
    rules:
      - alert: MillracePartitionsOffline
        expr: max by (namespace, millrace_cluster) (millrace_coordinator_offline_partitions) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} partitions of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} have no leader.'
          runbook_url: docs/runbook.md#millracepartitionsoffline
      - alert: MillraceTooFewReplicasInSync
        expr: max by (namespace, millrace_cluster) (millrace_coordinator_under_min_in_sync_partitions) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value }} partitions of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} reject writes with acks=all.'
          runbook_url: docs/runbook.md#millracetoofewreplicasinsync
      - alert: MillraceRecordsLost
        expr: max by (namespace, millrace_cluster) (millrace_coordinator_unacknowledged_losses{kind="certain"}) > 0
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.millrace_cluster }} has lost committed records.'
          runbook_url: docs/runbook.md#millracerecordslost
      - alert: MillraceRecordsPossiblyLost
        expr: max by (namespace, millrace_cluster) (millrace_coordinator_unacknowledged_losses{kind="possible"}) > 0
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.millrace_cluster }} may have lost its last records in a crash.'
          runbook_url: docs/runbook.md#millracerecordspossiblylost
      - alert: MillraceNoActiveCoordinator
        expr: |-
          count by (namespace, millrace_cluster) (up{millrace_cluster!=""})
          unless on (namespace, millrace_cluster) millrace_coordinator_active == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.millrace_cluster }} has no active coordinator, and cannot fail over.'
          runbook_url: docs/runbook.md#millracenoactivecoordinator
      - alert: MillraceCoordinatorWaiting
        expr: |-
          max by (namespace, millrace_cluster) (
            millrace_coordinator_waiting == 1 or millrace_coordinator_store_reachable == 0
          )
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: 'The coordinator of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} is waiting, and cannot make any changes.'
          runbook_url: docs/runbook.md#millracecoordinatorwaiting
      - alert: MillraceBrokerDown
        expr: |-
          max by (namespace, millrace_cluster) (millrace_coordinator_declared_brokers)
          - max by (namespace, millrace_cluster) (millrace_coordinator_brokers{status="live"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.millrace_cluster }} lacks {{ $value }} of its brokers.'
          runbook_url: docs/runbook.md#millracebrokerdown
      - alert: MillraceBrokersFlapping
        expr: sum by (namespace, millrace_cluster) (increase(millrace_coordinator_broker_deaths_total[30m])) > 3.5
        labels: {severity: warning}
        annotations:
          summary: 'Brokers of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} keep being declared dead.'
          runbook_url: docs/runbook.md#millracebrokersflapping
      - alert: MillraceUnderReplicated
        expr: max by (namespace, millrace_cluster) (millrace_coordinator_under_replicated_partitions) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} partitions of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} have a replica out of sync.'
          runbook_url: docs/runbook.md#millraceunderreplicated
      - alert: MillraceMovesBlocked
        expr: max by (namespace, millrace_cluster) (millrace_coordinator_moves_blocked) == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'Partition reassignments in {{ $labels.namespace }}/{{ $labels.millrace_cluster }} are blocked.'
          runbook_url: docs/runbook.md#millracemovesblocked
      - alert: MillraceClockSkew
        expr: |-
          max by (namespace, millrace_cluster, broker) (
            abs(millrace_coordinator_broker_clock_skew_seconds) or abs(millrace_coordinator_clock_skew_seconds)
          ) > 30
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The clock of {{ with $labels.broker }}broker {{ . }}{{ else }}the coordinator{{ end }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} is off by {{ $value | humanizeDuration }}.'
          runbook_url: docs/runbook.md#millraceclockskew
      - alert: MillraceTargetDown
        expr: up{millrace_component!=""} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The {{ $labels.millrace_component }} at {{ $labels.instance }} cannot be scraped.'
          runbook_url: docs/runbook.md#millracetargetdown
  - name: millrace-brokers
    rules:
      - alert: MillraceVolumeFull
        expr: millrace_broker_volume_available_bytes < 2 ^ 20
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} rejects records because its volume is full.'
          runbook_url: docs/runbook.md#millracevolumefull
      - alert: MillraceVolumeFillingUp
        expr: |-
          millrace_broker_volume_available_bytes / millrace_broker_volume_size_bytes < 0.4
          and (
            millrace_broker_volume_available_bytes / millrace_broker_volume_size_bytes < 0.1
            or predict_linear(millrace_broker_volume_available_bytes[1h], 4 * 3600) < 0
          )
          unless (
            millrace_broker_volume_available_bytes / millrace_broker_volume_size_bytes > 0.25
            and on (namespace, millrace_cluster) millrace_object_storage_size_bytes{kind="history"} > 0
          )
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has {{ $value | humanizePercentage }} of its volume left.'
          runbook_url: docs/runbook.md#millracevolumefillingup
      - alert: MillraceDiskUnhealthy
        expr: |-
          max by (namespace, millrace_cluster, broker, condition) (
            millrace_coordinator_broker_disk_condition{condition!="healthy"}
          ) == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: 'The disk of broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} is {{ $labels.condition }}.'
          runbook_url: docs/runbook.md#millracediskunhealthy
      - alert: MillraceCorruptRecords
        expr: millrace_broker_corrupt_ranges > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has {{ $value }} corrupt ranges that it cannot repair yet.'
          runbook_url: docs/runbook.md#millracecorruptrecords
      - alert: MillraceReplicaFailed
        expr: millrace_broker_failed_replicas > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has {{ $value }} replicas that a storage fault has stopped.'
          runbook_url: docs/runbook.md#millracereplicafailed
      - alert: MillraceCoordinatorPartitionUnreadable
        expr: millrace_broker_unreadable_coordinator_partitions > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} cannot load {{ $value }} partitions of {{ $labels.topic }}.'
          runbook_url: docs/runbook.md#millracecoordinatorpartitionunreadable
      - alert: MillraceWritesFailing
        expr: |-
          sum by (namespace, millrace_cluster, broker, api, error) (rate(millrace_broker_request_errors_total{
            api!="Fetch",
            error=~"NOT_ENOUGH_REPLICAS.*|REQUEST_TIMED_OUT|KAFKA_STORAGE_ERROR|COORDINATOR_NOT_AVAILABLE"
          }[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} rejects {{ $labels.api }} requests with {{ $labels.error }}.'
          runbook_url: docs/runbook.md#millracewritesfailing
      - alert: MillraceWritesSlow
        expr: |-
          histogram_quantile(0.99, sum by (namespace, millrace_cluster, broker, le) (
            rate(millrace_broker_request_duration_seconds_bucket{api="Produce"}[5m])
          )) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has a p99 Produce latency of {{ $value | humanizeDuration }}.'
          runbook_url: docs/runbook.md#millracewritesslow
      - alert: MillraceConnectionsNearLimit
        expr: |-
          sum by (namespace, millrace_cluster, broker) (millrace_broker_connections)
          / max by (namespace, millrace_cluster, broker) (millrace_broker_max_connections) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} is at {{ $value | humanizePercentage }} of its connection limit.'
          runbook_url: docs/runbook.md#millraceconnectionsnearlimit
      - alert: MillraceCertificateExpiring
        expr: |-
          0 < min by (namespace, millrace_cluster, listener) (millrace_broker_certificate_expiry_timestamp_seconds) - time() < 86400
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The certificate of the listener {{ $labels.listener }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} expires in {{ $value | humanizeDuration }}.'
          runbook_url: docs/runbook.md#millracecertificateexpiring
      - alert: MillraceCertificateExpired
        expr: min by (namespace, millrace_cluster, listener) (millrace_broker_certificate_expiry_timestamp_seconds) <= time()
        labels: {severity: critical}
        annotations:
          summary: 'The certificate of the listener {{ $labels.listener }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has expired, so its clients cannot connect.'
          runbook_url: docs/runbook.md#millracecertificateexpired
      - alert: MillraceMemoryBudgetUsedUp
        expr: |-
          millrace_broker_memory_used_bytes{part=~"group_state|transaction_state"}
          / millrace_broker_memory_budget_bytes > 0.6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has used {{ $value | humanizePercentage }} of its memory for {{ $labels.part }}.'
          runbook_url: docs/runbook.md#millracememorybudgetusedup
      - alert: MillraceMetricsOmitted
        expr: millrace_broker_metrics_omitted > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} leaves {{ $value }} of the kind {{ $labels.kind }} out of its metrics.'
          runbook_url: docs/runbook.md#millracemetricsomitted
  - name: millrace-groups
    rules:
      - alert: MillraceGroupLagging
        expr: max by (namespace, millrace_cluster, group) (millrace_group_verdict{verdict="lagging"}) == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The group {{ printf "%q" $labels.group }} on {{ $labels.namespace }}/{{ $labels.millrace_cluster }} is lagging by more than a minute.'
          runbook_url: docs/runbook.md#millracegrouplagging
      - alert: MillraceGroupStalled
        expr: max by (namespace, millrace_cluster, group) (millrace_group_verdict{verdict="stalled"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The group {{ printf "%q" $labels.group }} on {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has members, and makes no progress.'
          runbook_url: docs/runbook.md#millracegroupstalled
      - alert: MillraceGroupStopped
        expr: max by (namespace, millrace_cluster, group) (millrace_group_verdict{verdict="stopped"}) == 1
        for: 15m
        labels: {severity: info}
        annotations:
          summary: 'The group {{ printf "%q" $labels.group }} on {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has unread records, and no members.'
          runbook_url: docs/runbook.md#millracegroupstopped
      - alert: MillraceGroupNearRetention
        expr: |-
          min by (namespace, millrace_cluster, group) (
            millrace_group_partition_lead_records >= 0
            and predict_linear(millrace_group_partition_lead_records[1h], 2 * 3600) < 0
            and ignoring (verdict) millrace_group_partition_verdict{verdict!="ok"}
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The group {{ printf "%q" $labels.group }} on {{ $labels.namespace }}/{{ $labels.millrace_cluster }} may be overtaken by retention within two hours.'
          runbook_url: docs/runbook.md#millracegroupnearretention
      - alert: MillraceGroupLostRecords
        expr: min by (namespace, millrace_cluster, group) (millrace_group_lead_records) < 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: 'The group {{ printf "%q" $labels.group }} on {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has missed records that were deleted before it read them.'
          runbook_url: docs/runbook.md#millracegrouplostrecords
  - name: millrace-mirrors
    rules:
      - alert: MillraceMirrorStuck
        expr: |-
          (
            max by (namespace, millrace_cluster, mirror) (millrace_mirror_problems{kind!="remark"}) > 0
            or (
              max by (namespace, millrace_cluster, mirror) (millrace_mirror_lag_records) > 0
              and sum by (namespace, millrace_cluster, mirror) (rate(millrace_mirror_fetched_bytes_total[2m])) == 0
            )
          )
          and max by (namespace, millrace_cluster, mirror) (millrace_mirror_paused) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'The mirror {{ $labels.mirror }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} cannot copy, or cannot finish its promotion.'
          runbook_url: docs/runbook.md#millracemirrorstuck
  - name: millrace-object-storage
    rules:
      - alert: MillraceBackupLate
        expr: |-
          max by (namespace, millrace_cluster) (millrace_backup_age_seconds)
          > 3 * max by (namespace, millrace_cluster) (millrace_backup_interval_seconds) + 120
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.millrace_cluster }} has not completed a backup for {{ $value | humanizeDuration }}.'
          runbook_url: docs/runbook.md#millracebackuplate
      - alert: MillraceObjectStorageProblem
        expr: max by (namespace, millrace_cluster, reason) (millrace_object_storage_problems{reason!="Detaching"}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.namespace }}/{{ $labels.millrace_cluster }} has a problem with object storage: {{ $labels.reason }}.'
          runbook_url: docs/runbook.md#millraceobjectstorageproblem
      - alert: MillraceUploadsFallingBehind
        expr: |-
          millrace_object_storage_pending_bytes > 0.25 * millrace_broker_volume_size_bytes
          or (
            millrace_object_storage_pending_bytes
            and deriv(millrace_object_storage_pending_bytes[15m]) > 0
            and predict_linear(millrace_broker_volume_available_bytes[15m], 24 * 3600) < 0
            and on (namespace, millrace_cluster) millrace_object_storage_problems
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'Broker {{ $labels.broker }} of {{ $labels.namespace }}/{{ $labels.millrace_cluster }} has {{ $value | humanize1024 }}B to upload, and its volume may fill.'
          runbook_url: docs/runbook.md#millraceuploadsfallingbehind
  - name: millrace-operator
    rules:
      - alert: MillraceNoActiveOperator
        expr: absent(millrace_operator_active == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 'No Millrace operator is active.'
          runbook_url: docs/runbook.md#millracenoactiveoperator
      - alert: MillraceResourcesStalled
        expr: max by (namespace, kind) (millrace_operator_resources{status="stalled"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value }} resources of the kind {{ $labels.kind }} are Stalled, and need an administrator.'
          runbook_url: docs/runbook.md#millraceresourcesstalled
      - alert: MillraceOperatorFailing
        expr: sum by (namespace, kind) (rate(millrace_operator_reconcile_errors_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 'The operator keeps failing to reconcile a {{ $labels.kind }}.'
          runbook_url: docs/runbook.md#millraceoperatorfailing
