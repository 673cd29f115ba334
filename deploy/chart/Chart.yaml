apiVersion: v2
name: beamwright
description: Replicas of a Hugging Face model on Triton Inference Server, with OpenAI routes
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.25.0-0"
