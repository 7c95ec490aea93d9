{{- if .Values.podMonitor.enabled }}
{{- $role := list $ "executor" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "toolbus.metadata" $role | nindent 2 }}
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    # The executors and the forwarder.
    matchLabels:
      app.kubernetes.io/name: toolbus
      app.kubernetes.io/instance: {{ quote .Release.Name }}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- end }}
