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
