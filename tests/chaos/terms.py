"""What the toolbox declares and the checker holds it to."""

IDEMPOTENT = "upsert"
APPROVED = "pay"
RATED = "notify"
RATE_CALLS, RATE_SECONDS = 2, 5
