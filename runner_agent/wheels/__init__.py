"""Building, repackaging and smoke-testing wheels."""
