{{/*
Objects have fixed names, so that two releases for all namespaces, or two that list the same one,
collide instead of running side by side.
*/}}
{{- define "millrace.labels" -}}
app.kubernetes.io/name: millrace
app.kubernetes.io/component: operator
{{- end }}

{{/* A tag of digits in a values file is a float, which would print with an exponent. */}}
{{- define "millrace.image" -}}
{{- $tag := .Values.image.tag }}
{{- .Values.image.repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}
{{- end }}

{{- define "millrace.podSecurity" -}}
runAsNonRoot: true
runAsUser: 65532
runAsGroup: 65532
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{- define "millrace.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities:
  drop: [ALL]
{{- end }}
