"""Kafka's error codes. aiokafka's own table lacks the newer ones, and takes those for fatal."""

from aiokafka.errors import UnknownError, for_code

NONE = 0
OFFSET_OUT_OF_RANGE = 1
UNKNOWN_TOPIC = 3
MESSAGE_TOO_LARGE = 10
METADATA_TOO_LARGE = 12
INVALID_TOPIC = 17
RECORD_LIST_TOO_LARGE = 18
NOT_ENOUGH_REPLICAS = 19
ILLEGAL_GENERATION = 22
INCONSISTENT_GROUP_PROTOCOL = 23
UNKNOWN_MEMBER = 25
INVALID_SESSION_TIMEOUT = 26
REBALANCE_IN_PROGRESS = 27
TOPIC_FORBIDDEN = 29
GROUP_FORBIDDEN = 30
INVALID_TIMESTAMP = 32
TOPIC_EXISTS = 36
INVALID_REPLICATION = 38
POLICY_VIOLATION = 44
MEMBER_ID_REQUIRED = 79
INVALID_RECORD = 87


def name(code: int) -> str:
    error = for_code(code)
    return f"error {code}" if error is UnknownError else str(error.message)
