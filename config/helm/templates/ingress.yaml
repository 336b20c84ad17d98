{{- if .Values.ingress.enabled }}
{{- if eq (default "" .Values.server.metrics) "public" }}
{{- fail "with server.metrics: public, the ingress would publish /metrics; give Prometheus a token instead" }}
{{- end }}
{{- $host := (urlParse .Values.publicUrl).hostname }}
{{- /* Without non_idempotent, a POST that was sent is never sent again. */}}
{{- $own := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-buffer-size" "16k"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" "600"
  "nginx.ingress.kubernetes.io/proxy-body-size" "16m"
  "nginx.ingress.kubernetes.io/proxy-next-upstream" "error timeout" }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "gateway.name" . }}
  labels: {{- include "gateway.labels" . | nindent 4 }}
  annotations: {{- mergeOverwrite $own .Values.ingress.annotations | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - hosts: [{{ quote $host }}]
      secretName: {{ quote . }}
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "gateway.name" . }}
                port: {name: http}
{{- end }}
