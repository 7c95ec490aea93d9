{{- $role := list $ "forwarder" }}
{{- with .Values.forwarder }}
{{- if .sink }}
{{- if and .secret (has .secret (list $.Values.executor.secret $.Values.executor.toolSecret)) }}
{{- fail "forwarder.secret must be a Secret of its own: the forwarder is not to hold the executors' keys." }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "toolbus.metadata" $role | nindent 2 }}
spec:
  replicas: 1
  serviceName: {{ include "toolbus.name" $role }}
  selector:
    matchLabels: {{- include "toolbus.labels" $role | nindent 6 }}
  template:
    metadata:
      labels: {{- include "toolbus.labels" $role | nindent 8 }}
      annotations: {{ toJson .podAnnotations }}
    spec:
      {{- include "toolbus.pod" $role | nindent 6 }}
      containers:
        - {{- include "toolbus.container" $role | nindent 10 }}
            - {name: TOOLBUS_SINK_PARKED_FOLDER, value: /data/parked}
            - {name: TOOLBUS_HTTP_HOST, value: 0.0.0.0}
            - {name: TOOLBUS_HTTP_PORT, value: "9464"}
          args: [audit, forward, {{ .sink }}]
          ports:
            - {name: http, containerPort: 9464}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http}
            initialDelaySeconds: 30
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: settings, mountPath: /secrets/settings, readOnly: true}
            - {name: data, mountPath: /data}
      volumes:
        {{- include "toolbus.volumes" $role | nindent 8 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: {{ .storage }}}
{{- end }}
{{- end }}
