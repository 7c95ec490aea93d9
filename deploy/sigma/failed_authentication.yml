title: Record That Failed Authentication
id: d65ec7c2-fd5a-4a01-ab79-99f1624122d5
name: toolbus_unauthenticated
status: test
logsource:
  product: toolbus
  service: audit
detection:
  selection:
    class_uid: 6003
    status_code: UNAUTHENTICATED
    metadata.tenant_uid: ''
  condition: selection
---
title: Repeated Failed Authentication
id: 3f362efc-9a02-4e47-b471-94ae88db1ec9
status: test
description: >-
  Records that are forged, altered or not toolbus's reach the calls topic. `toolbus dead list` shows them.
  A genuine session that has expired has a tenant, and does not count.
correlation:
  type: value_count
  rules:
    - toolbus_unauthenticated
  group-by:
    - metadata.log_name
  timespan: 5m
  condition:
    field: metadata.uid
    gte: 5
falsepositives:
  - A service that was deployed with the wrong keys or the wrong fleet
level: high
