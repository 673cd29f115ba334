{{/* Valid for a Service, and short enough for the suffix "-dashboard". */}}
{{- define "beamwright.name" -}}
{{- $name := printf "%s-%s" .Chart.Name .Release.Name -}}
{{- ternary .Release.Name $name (hasPrefix .Chart.Name .Release.Name) | replace "." "-" | trunc 53 | trimAll "-" -}}
{{- end -}}

{{/* Takes the root and a component. */}}
{{- define "beamwright.selector" -}}
app.kubernetes.io/name: {{ (first .).Chart.Name | quote }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{/* Takes the root and a component. The server's objects have no suffix. */}}
{{- define "beamwright.metadata" -}}
{{- $root := first . -}}
name: {{ printf "%s-%s" (include "beamwright.name" $root) (last .) | trimSuffix "-server" | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "beamwright.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service | quote }}
{{- end -}}

{{/* Takes the root and an image's name. */}}
{{- define "beamwright.image" -}}
{{- $root := first . -}}
image: {{ printf "%s:%s" (last .) ($root.Values.imageTag | default $root.Chart.AppVersion) | quote }}
imagePullPolicy: {{ $root.Values.imagePullPolicy | quote }}
{{- end -}}

{{/* Kubernetes would put a variable, such as a key, in place of $(NAME). It reads $$ as $. */}}
{{- define "beamwright.argument" -}}
{{ replace "$" "$$" . | quote }}
{{- end -}}

{{- define "beamwright.podSecurity" -}}
# Their variables would start with BEAMWRIGHT_, as those of flags do.
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end -}}

{{- define "beamwright.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end -}}

{{/* Refuses values that the probes, the Service or the GPU count would not agree with. */}}
{{- define "beamwright.check" -}}
{{- $instead := dict
  "--model" "set model"
  "--tensor-parallel-size" "set tensorParallelSize"
  "--host" "set host"
  "--drain-seconds" "set drainSeconds"
  "--shutdown-delay-seconds" "set shutdownDelaySeconds"
  "--api-key" "put it in keySecret"
  "--triton-api-key" "put it in keySecret"
  "--ssl-certfile" "set tlsSecret"
  "--ssl-keyfile" "set tlsSecret"
  "--restart" "Kubernetes restarts the container"
  "--no-openai" "readiness is probed on the OpenAI port"
-}}
{{- range list "http" "grpc" "metrics" "openai" -}}
{{- $_ := set $instead (printf "--%s-port" .) "a pod's ports are fixed" -}}
{{- end -}}
{{- range .Values.extraArgs -}}
{{- $flag := splitList "=" . | first -}}
{{- with get $instead $flag -}}
{{- fail (printf "extraArgs cannot have %s: %s." $flag .) -}}
{{- end -}}
{{- end -}}
{{- range pick .Values.resources "requests" "limits" -}}
{{- if hasKey . $.Values.gpuResource -}}
{{- fail (printf "resources cannot have %s: set tensorParallelSize." $.Values.gpuResource) -}}
{{- end -}}
{{- end -}}
{{- if not .Values.keySecret -}}
{{- fail "Set keySecret to the name of a Secret with the keys api-key and triton-api-key." -}}
{{- end -}}
{{- if and .Values.router.enabled .Values.tlsSecret -}}
{{- fail "tlsSecret cannot go with router.enabled: the router calls pods by plain HTTP." -}}
{{- end -}}
{{- end -}}
