import time


def wait_for(condition, what, seconds=90, ignoring=()):
    """Return the first true value of `condition()`. The errors in `ignoring` count as "not yet"."""
    deadline = time.monotonic() + seconds
    error = None
    while time.monotonic() < deadline:
        try:
            if value := condition():
                return value
        except ignoring as caught:
            error = caught
        time.sleep(0.05)
    raise TimeoutError(f"Waited {seconds} s for {what}") from error
