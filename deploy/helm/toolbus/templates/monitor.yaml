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
    matchLabels: {{- include "toolbus.labels" $role | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics}
{{- end }}
