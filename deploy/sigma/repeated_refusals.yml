title: Refused Tool Call
id: e289b957-9e13-406b-9ce1-d88b54522e16
name: toolbus_refusal
status: test
logsource:
  product: toolbus
  service: audit
detection:
  selection:
    class_uid: 6003
    status_code:
      - FORBIDDEN
      - TOOL_NOT_ALLOWED
      - APPROVAL_DENIED
  condition: selection
---
title: Repeated Refusals for One User
id: 58eed25d-5ff6-4fc3-8da9-25477f7ab180
status: test
description: >-
  An agent keeps asking for what its user may not do, as one does after a prompt injection.
  Event ids are counted, so a redelivered call counts once.
correlation:
  type: value_count
  rules:
    - toolbus_refusal
  group-by:
    - metadata.log_name
    - metadata.tenant_uid
    - actor.user.uid
  timespan: 5m
  condition:
    field: metadata.uid
    gte: 10
falsepositives:
  - A role or a tool was taken away while runs were going on
level: medium
