"""The latency model against times that others measured on devices and published."""

from workbench.studies.validation import Report, Row, validate

__all__ = ["Report", "Row", "validate"]
