{{/*
Objects have fixed names. One operator serves all namespaces, so a second release must collide
with the first instead of running beside it.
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
