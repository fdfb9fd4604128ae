apiVersion: v2
name: rouse
description: Serverless inference for tool-calling models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [inference, llm, gpu, serverless]
