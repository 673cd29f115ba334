{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "beamwright.metadata" (list . "server") | nindent 2 }}
    {{- range $name, $value := .Values.podMonitor.labels }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "beamwright.selector" (list . "server") | nindent 6 }}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "beamwright.metadata" (list . "dashboard") | nindent 2 }}
    {{- range $name, $value := .Values.dashboard.labels }}
    {{ quote $name }}: {{ quote $value }}
    {{- end }}
data:
  beamwright.json: {{ .Files.Get "dashboard.json" | quote }}
{{- end }}
