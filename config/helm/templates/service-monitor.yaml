{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
    {{- with .Values.serviceMonitor.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  # So that `job` is mcp-gateway whatever the release is called, as the alert rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "gateway.selector" . | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .Values.serviceMonitor.interval }}
      {{- if ne (default "" .Values.server.metrics) "public" }}
      authorization:
        credentials:
          name: {{ .Values.secretName | quote }}
          key: {{ .Values.serviceMonitor.tokenKey | quote }}
      {{- end }}
{{- end }}
