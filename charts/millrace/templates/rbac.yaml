apiVersion: v1
kind: ServiceAccount
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
{{- $home := .Release.Namespace }}
{{- include "millrace.grant" (dict "name" "millrace-operator-lease" "namespace" $home "rules" "millrace.leaseRules" "home" $home) }}
{{- range .Values.namespaces | default (list "") }}
{{- include "millrace.grant" (dict "name" "millrace-operator" "namespace" . "rules" "millrace.rules" "home" $home) }}
{{- end }}
{{- if .Values.readNodes }}
{{- include "millrace.grant" (dict "name" (print "millrace-operator-nodes-" $home) "rules" "millrace.nodeRules" "home" $home) }}
{{- end }}
{{- if and .Values.retainVolumes (not .Values.namespaces) }}
{{- include "millrace.grant" (dict "name" "millrace-operator-volumes" "rules" "millrace.volumeRules" "home" $home) }}
{{- end }}
