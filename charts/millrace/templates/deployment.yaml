apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace-operator
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "millrace.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "millrace.labels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "millrace.labels" . | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      serviceAccountName: millrace-operator
      enableServiceLinks: false
      securityContext:
        {{- include "millrace.podSecurity" . | nindent 8 }}
      containers:
        - name: operator
          image: {{ include "millrace.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - operator
            - --image=$(IMAGE)
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - --log-format={{ .Values.logFormat }}
            - --metrics-listen=$(POD_IP):9095
            {{- with .Values.deletionGracePeriod }}
            - --deletion-grace-period={{ . }}
            {{- end }}
            {{- with .Values.monitoring.prometheusNamespace }}
            - --prometheus-namespace={{ . }}
            {{- end }}
            {{- range .Values.namespaces }}
            - --namespace={{ . }}
            {{- end }}
          env:
            - name: IMAGE
              value: {{ include "millrace.image" . | quote }}
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          ports:
            - name: metrics
              containerPort: 9095
          readinessProbe:
            httpGet:
              path: /readyz
              port: metrics
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet:
              path: /livez
              port: metrics
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "millrace.containerSecurity" . | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
      {{- range $key := list "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
