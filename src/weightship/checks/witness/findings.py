"""The result of one comparison with the witness, which all parts of the witness check share."""

import json
import math
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WitnessFinding:
    """The result of comparing one tensor, output or setting with the witness.

    Attributes:
        subject: What was compared.
        text: How it differs or agrees, as words that follow the subject.
        share: The difference as a share of its bound. The default is for a difference that has no
            measure, and is always a fault.
    """

    subject: str
    text: str
    share: float = math.inf

    @property
    def is_fault(self) -> bool:
        """Tells whether this comparison with the witness failed.

        It failed if the difference is above its bound, is NaN, or has no measure, as for a changed
        setting or a missing tensor.
        """
        return not self.share <= 1

    def __str__(self) -> str:
        return f"{self.subject}: {self.text}"


def describe_change(trained: Any, released: Any) -> str:
    """Returns "was X, and is Y" for a setting's two values, each as JSON cut to 200 characters."""
    return f"was {json.dumps(trained)[:200]}, and is {json.dumps(released)[:200]}"
