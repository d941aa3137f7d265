from tests.standins.machine import machine  # noqa: F401
