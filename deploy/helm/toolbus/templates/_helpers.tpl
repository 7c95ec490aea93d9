{{/* Each takes (list $ ROLE), where ROLE is "executor" or "forwarder". */}}

{{- define "toolbus.name" -}}
{{ (first .).Release.Name | trunc 42 | trimSuffix "-" }}-{{ last . }}
{{- end }}

{{- define "toolbus.labels" -}}
app.kubernetes.io/name: toolbus
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "toolbus.metadata" -}}
name: {{ include "toolbus.name" . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels: {{- include "toolbus.labels" . | nindent 2 }}
{{- end }}

{{- define "toolbus.pod" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  fsGroup: 65532
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
serviceAccountName: {{ $own.serviceAccountName | default "default" | quote }}
nodeSelector: {{ toJson $own.nodeSelector }}
tolerations: {{ toJson $own.tolerations }}
{{- end }}

{{/* It ends inside `env`, so that a role can add its own. */}}
{{- define "toolbus.container" -}}
{{- $root := first . }}
{{- $own := get $root.Values (last .) -}}
name: {{ last . }}
image: {{ required "Set image to one that holds your tools." $root.Values.image | quote }}
command: [toolbus]
resources: {{ toJson $own.resources }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
env:
  {{- range $name, $value := mergeOverwrite (dict) $root.Values.env $own.env }}
  {{- /* Through JSON, or a large number would be written as 1e+06. */}}
  - {name: {{ quote $name }}, value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}}
  {{- end }}
  - {name: TOOLBUS_FLEET, value: {{ quote $root.Values.fleet }}}
  - {name: TOOLBUS_KAFKA, value: {{ required "Set kafka to the bootstrap servers." $root.Values.kafka | quote }}}
  - {name: TOOLBUS_SECRETS_DIR, value: /secrets/settings}
{{- end }}

{{/* Mounted whole, with no subPath, so that a rotated key file reaches a running pod. */}}
{{- define "toolbus.volumes" -}}
{{- $own := get (first .).Values (last .) -}}
- name: tmp
  emptyDir: {}
- name: settings
  secret:
    secretName: {{ required (printf "Set %s.secret to the Secret with its keys." (last .)) $own.secret | quote }}
    defaultMode: 288 # 0440
{{- end }}
