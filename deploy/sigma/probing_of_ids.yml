title: Tool Call That Found Nothing
id: 8d7089ff-bf1d-42fe-badb-7c985b7617e6
name: toolbus_miss
status: test
logsource:
  product: toolbus
  service: audit
detection:
  selection:
    class_uid: 6003
    status_code: NOT_FOUND
  condition: selection
---
title: Probing of Ids
id: 7d6d41a7-a366-4b71-b91b-85e99c3bf6fa
status: test
description: >-
  One user's calls find nothing under many different arguments. Another tenant's record reads as an
  absent one, so this is what guessing its id looks like.
correlation:
  type: value_count
  rules:
    - toolbus_miss
  group-by:
    - metadata.log_name
    - metadata.tenant_uid
    - actor.user.uid
  timespan: 5m
  condition:
    field: unmapped.args_hash
    gte: 10
falsepositives:
  - An agent that works through a stale list of ids
level: high
