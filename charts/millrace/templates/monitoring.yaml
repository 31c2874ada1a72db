{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "millrace.labels" . | fromYaml) $monitoring.labels }}
{{- if $monitoring.podMonitor }}
{{- $_ := required "monitoring.podMonitor needs monitoring.prometheusNamespace: a cluster's NetworkPolicy admits only that namespace and its own to the metrics" $monitoring.prometheusNamespace }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: millrace
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- if .Values.namespaces }}
    matchNames: {{ append .Values.namespaces .Release.Namespace | uniq | toJson }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: millrace
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_millrace_dev_cluster]
          targetLabel: millrace_cluster
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: millrace_component
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: millrace
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | replace "docs/runbook.md" $monitoring.runbookUrl | trim | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: millrace-dashboard
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (dict) $labels (dict "grafana_dashboard" "1") | toYaml | nindent 4 }}
data:
  millrace.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
