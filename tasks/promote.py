"""The tasks that move `latest`: by the recipe's rules, or by a person's choice."""

from weightship.release.promotion import by_hand
from weightship.release.promotion import promote as by_rules
from weightship.tasks._step import step

promote_latest = step("promote-latest")(by_rules.promote_latest)
promote_by_hand = step("promote-by-hand")(by_hand.promote_by_hand)
roll_back = step("roll-back")(by_hand.roll_back)
