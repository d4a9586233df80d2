"""The one shape in which every check reports."""

from dataclasses import dataclass
from typing import Literal

FindingStatus = Literal["pass", "warn", "fail", "unknown"]


@dataclass(frozen=True)
class Finding:
    check: str
    status: FindingStatus
    expected: str
    actual: str
    remedy: str = ""

    def __str__(self) -> str:
        return f"{self.actual} ({self.remedy})" if self.remedy else self.actual
