apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
data: {{- merge (dict "gateway.yaml" (include "gateway.config" .)) .Values.files | toYaml | nindent 2 }}
