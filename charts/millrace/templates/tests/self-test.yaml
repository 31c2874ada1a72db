apiVersion: v1
kind: Pod
metadata:
  name: millrace-self-test
  namespace: {{ .Release.Namespace | quote }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  restartPolicy: Never
  serviceAccountName: millrace-operator
  securityContext:
    {{- include "millrace.podSecurity" . | nindent 4 }}
  containers:
    - name: test
      image: {{ include "millrace.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - operator
        - --self-test
        {{- range .Values.namespaces }}
        - --namespace={{ . }}
        {{- end }}
      resources:
        {{- toYaml .Values.resources | nindent 8 }}
      securityContext:
        {{- include "millrace.containerSecurity" . | nindent 8 }}
  {{- range $key := list "imagePullSecrets" "nodeSelector" "tolerations" }}
  {{- with get $.Values $key }}
  {{- dict $key . | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
