"""The model, seed and training step that identify the checkpoint of a run."""

import re
import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from ..dataset.schemas import Schema, omit_if_default

CHECKPOINT_KEYS = "model", "seed", "step"

_INTEGER_PATTERN = re.compile(r"[+-]?[0-9]+")


def _normalize_model_name(name: str) -> str:
    """Convert `name` to NFC and collapse its whitespace, so that equivalent spellings are equal."""
    tokens = unicodedata.normalize("NFC", name).split()
    if not tokens:
        raise ValueError("the model name is empty; provide the model's name, or omit the key")
    return " ".join(tokens)


def _reject_ambiguous_integer(value: Any) -> Any:
    """Return `value`, or raise a ValueError if it is a bool or a non-integer string.

    Pydantic would coerce true to 1, and "30.000", which may mean 30000, to 30.
    """
    is_malformed_string = isinstance(value, str) and not _INTEGER_PATTERN.fullmatch(value.strip())
    if isinstance(value, bool) or is_malformed_string:
        raise ValueError(f"expected an integer without separators, such as 30000, found {value!r}")
    return value


_Integer = Annotated[int, BeforeValidator(_reject_ambiguous_integer)]
ModelName = Annotated[str, AfterValidator(_normalize_model_name)]


class CheckpointInfo(Schema):
    """The model name, seed and training step that identify a checkpoint.

    A report averages the runs of one model over their seeds, and plots scores against the step.
    """

    model: ModelName | None = omit_if_default(None)
    seed: Annotated[_Integer, Field(gt=-(2**256), lt=2**256)] | None = omit_if_default(None)
    step: Annotated[_Integer, Field(ge=0, lt=10**15)] | None = omit_if_default(None)

    @property
    def checkpoint_fields(self) -> dict[str, Any]:
        """A dict of the fields `model`, `seed` and `step`, without those that are None."""
        fields = {key: getattr(self, key) for key in CHECKPOINT_KEYS}
        return {key: value for key, value in fields.items() if value is not None}
