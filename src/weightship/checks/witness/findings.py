"""What a comparison with the witness finds."""

import json
import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Finding:
    """One comparison.

    Attributes:
        share: The difference as a share of its bound. Above 1 is a fault.
    """

    subject: str
    text: str
    share: float = math.inf

    @property
    def is_fault(self) -> bool:
        return not self.share <= 1

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}"


def described(trained: Any, released: Any) -> str:
    return f"was {json.dumps(trained)[:200]}, and is {json.dumps(released)[:200]}"
