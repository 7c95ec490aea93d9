{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- $egress := dict "executor" (concat .kafka .redis .telemetry .tools) }}
{{- if $.Values.forwarder.sink }}
{{- $_ := set $egress "forwarder" (concat .kafka .sink) }}
{{- end }}
{{- range $name, $rules := $egress }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "toolbus.metadata" (list $ $name) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "toolbus.labels" (list $ $name) | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* An empty `from` would let everyone in. */}}
  {{- if $.Values.networkPolicy.scrapers }}
  ingress:
    - from: {{ toJson $.Values.networkPolicy.scrapers }}
      ports: [{port: http}]
  {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- range $rules }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
