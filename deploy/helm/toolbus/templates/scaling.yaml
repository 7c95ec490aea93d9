{{- if .Values.scaling.enabled }}
{{- $role := list $ "executor" }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "toolbus.metadata" $role | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "toolbus.name" $role }}
  # Executors report the lag themselves, so there is always one.
  minReplicaCount: {{ max 1 .Values.executor.replicas }}
  maxReplicaCount: {{ .Values.scaling.maxReplicas }}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "Set scaling.prometheus to its URL." .Values.scaling.prometheus | quote }}
        query: sum(toolbus_lag{job="{{ .Release.Namespace }}/{{ include "toolbus.name" $role }}"})
        threshold: {{ int .Values.scaling.lag | quote }}
{{- end }}
