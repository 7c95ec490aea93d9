apiVersion: v2
name: toolbus
description: The executors of one toolbus fleet, and its audit forwarder. Kafka and Redis are yours.
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
