"""The former place of EVENT_PERIOD."""

from gpuwarden.driver.worker.collector import EVENT_PERIOD

__all__ = ["EVENT_PERIOD"]
