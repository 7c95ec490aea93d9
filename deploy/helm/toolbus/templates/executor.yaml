{{- $role := list $ "executor" }}
{{- with .Values.executor }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "toolbus.metadata" $role | nindent 2 }}
spec:
  {{- if not $.Values.scaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "toolbus.labels" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "toolbus.labels" $role | nindent 8 }}
      annotations: {{ toJson .podAnnotations }}
    spec:
      {{- include "toolbus.pod" $role | nindent 6 }}
      # After the drain, it still delivers answers and closes its connections.
      terminationGracePeriodSeconds: {{ add .drainSeconds 40 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "toolbus.labels" $role | nindent 14 }}
      containers:
        - {{- include "toolbus.container" $role | nindent 10 }}
            - {name: TOOLBUS_DRAIN_SECONDS, value: {{ int .drainSeconds | quote }}}
            - {name: TOOLBUS_HTTP_HOST, value: 0.0.0.0}
            - {name: TOOLBUS_HTTP_PORT, value: "9464"}
            {{- if .toolSecret }}
            - {name: TOOLBUS_TOOL_SECRETS_DIR, value: /secrets/tools}
            {{- end }}
          args:
            - run
            - {{ required "Set executor.toolbox to MODULE:TOOLBOX." .toolbox | quote }}
            - --processes={{ .processes }}
          ports:
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: {{ .startSeconds }}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /secrets/settings, readOnly: true}
            {{- if .toolSecret }}
            - {name: tools, mountPath: /secrets/tools, readOnly: true}
            {{- end }}
      volumes:
        {{- include "toolbus.volumes" $role | nindent 8 }}
        {{- with .toolSecret }}
        - name: tools
          secret: {secretName: {{ quote . }}, defaultMode: 288}
        {{- end }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "toolbus.metadata" $role | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "toolbus.labels" $role | nindent 6 }}
