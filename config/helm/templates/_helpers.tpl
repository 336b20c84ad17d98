{{- define "gateway.name" -}}
{{ ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) (contains .Chart.Name .Release.Name) | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gateway.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gateway.labels" -}}
{{ include "gateway.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The operator's text comes first and unchanged, so that its order and its line numbers are kept. */}}
{{- define "gateway.config" -}}
{{- $text := .Values.config | trimPrefix "\ufeff" | replace "\r\n" "\n" }}
{{- $given := fromYaml $text }}
{{- if hasKey $given "Error" }}
{{- fail (printf "config is not YAML: %s" $given.Error) }}
{{- end }}
{{- range list "server" "store" "secret" }}
{{- if hasKey $given . }}
{{- fail (printf "remove `%s` from config: the chart takes `server` from its values, and `store` and `secret` from the Secret" .) }}
{{- end }}
{{- end }}
{{- range list "host" "port" "public_url" "drain" "tls" }}
{{- if hasKey $.Values.server . }}
{{- fail (printf "remove server.%s: the chart decides it, by publicUrl, shutdown and ingress" .) }}
{{- end }}
{{- end }}
{{- if hasKey (default dict .Values.files) "gateway.yaml" }}
{{- fail "give gateway.yaml as `config`, and not among `files`" }}
{{- end }}
{{- if not (regexMatch "^$|^https?://[^/]+/?$" (default "" .Values.publicUrl)) }}
{{- fail "publicUrl must be a whole host with no path, such as https://mcp.example.com" }}
{{- end }}
{{- $server := dict "host" "0.0.0.0" "port" 3000 "drain" (printf "%ds" (int .Values.shutdown.drainSeconds)) }}
{{- $_ := set $server "public_url" (required "set publicUrl, such as https://mcp.example.com" .Values.publicUrl) }}
{{- $text }}
server: {{ merge $server .Values.server | toJson }}
store: ${file:/etc/gateway-secrets/store}
secret: ${file:/etc/gateway-secrets/secret}
{{- end }}

{{/* A checksum of the sections that need a restart. Pods are replaced only when it changes. */}}
{{- define "gateway.restartChecksum" -}}
{{- $config := include "gateway.config" . | fromYaml }}
{{- if not (hasKey $config "server") }}
{{- fail "config must be one YAML document, with its top-level keys at the start of their lines" }}
{{- end }}
{{- $_ := set $config "webhooks" (omit (default dict $config.webhooks) "handlers") }}
{{- omit $config "upstreams" "toolsets" "policy" "auth" "instructions" | toJson | sha256sum }}
{{- end }}
