apiVersion: v2
name: toolfleet
description: Workers that execute LLM tool calls, scaled on the calls that can run.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
