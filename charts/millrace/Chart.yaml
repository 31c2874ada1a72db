apiVersion: v2
name: millrace
description: The Millrace operator, for event-streaming clusters that speak the Kafka protocol
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
keywords: [kafka, streaming, operator]
