"""Observing hosts, and judging how they have drifted."""
