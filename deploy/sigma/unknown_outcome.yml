title: Write With an Unknown Outcome
id: eebe52ea-82fb-4bc6-bfd6-bf3e25d9d600
status: test
description: >-
  A write may or may not have happened. `toolbus unknown list` shows those that wait to be settled.
logsource:
  product: toolbus
  service: audit
detection:
  selection:
    class_uid: 6003
    unmapped.effect: unknown
  condition: selection
falsepositives:
  - None; each one needs checking against the backend
level: high
