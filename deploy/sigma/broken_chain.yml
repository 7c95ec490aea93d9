title: Audit Log Is Damaged
id: 657a5cb9-0b16-4211-bd04-28be8b3d318a
status: test
description: >-
  The forwarder met an event that was altered, forged, removed or reordered.
  `toolbus audit verify` names all the damage.
logsource:
  product: toolbus
  service: audit
detection:
  selection:
    class_uid: 2004
    metadata.product.name: toolbus
  filter_refused_by_the_sink:
    status_code: parked
  condition: selection and not filter_refused_by_the_sink
falsepositives:
  - An audit key was promoted before the forwarder's key file had it (status_code unknown_key)
level: critical
