"""The `schedule` of a recipe."""

import datetime
import zoneinfo
from typing import Any

from cronsim import CronSim, CronSimError
from pydantic import field_validator, model_validator

from weightship.recipe.fields import Settings

_NICKNAMES = ("@hourly", "@daily", "@weekly", "@monthly", "@yearly")


class Schedule(Settings):
    cron: str
    """Minute, hour, day, month and weekday, as in "0 3 * * *"; or a name such as @daily."""
    timezone: str | None = None
    """Such as Europe/Berlin. Default: UTC."""

    @model_validator(mode="before")
    @classmethod
    def _text_is_the_cron(cls, data: Any) -> Any:
        return {"cron": data} if isinstance(data, str) else data

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: Any) -> dict[str, Any]:
        schema = handler.resolve_ref_schema(handler(core_schema))
        schema["type"] = ["string", "object"]
        return schema

    @field_validator("cron")
    @classmethod
    def _valid_cron(cls, cron: str) -> str:
        fields = cron.split()
        if cron in _NICKNAMES:
            return cron
        # Libraries disagree on where a sixth field, for seconds, stands.
        if len(fields) != 5:
            raise ValueError('should have five fields (minute hour day month weekday): "0 3 * * *"')
        try:
            CronSim(cron, datetime.datetime.now(datetime.UTC))
        except CronSimError as error:
            raise ValueError(f"{cron!r} is not a cron expression: {str(error).lower()}") from None
        return " ".join(fields)

    @field_validator("timezone")
    @classmethod
    def _known_timezone(cls, timezone: str | None) -> str | None:
        if timezone is not None and timezone not in zoneinfo.available_timezones():
            raise ValueError(f"{timezone!r} is not a time zone such as UTC or Europe/Berlin")
        return timezone
