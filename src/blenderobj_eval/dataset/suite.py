"""The benchmark suite that a dataset belongs to, as recorded in its manifest and its results."""

from collections.abc import Iterable, Mapping

from ..storage import value_hashing
from .schemas import Schema, omit_if_default

CUSTOM_SUITE_NAME = "custom"
_FINGERPRINT_LENGTH = 8


class SuiteInfo(Schema):
    """The name and the render settings of a benchmark suite.

    The settings are None if an external renderer wrote the scenes.
    """

    name: str = CUSTOM_SUITE_NAME
    seed: int | None = omit_if_default(None)
    training: bool = omit_if_default(False)  # if True, no benchmark suite has these scenes
    size: str | None = omit_if_default(None)
    frames: int | None = omit_if_default(None)
    quality: str | None = omit_if_default(None)
    blender: str | None = omit_if_default(None)
    frame_step: int = omit_if_default(1)  # the --frame-step at which the cases were scored
    cases: int | None = omit_if_default(None)  # the case count of the complete suite
    fingerprint: str | None = omit_if_default(None)

    @property
    def key(self) -> tuple[object, ...] | None:
        """The machine-independent fields that identify the suite, or None for a custom suite."""
        if self.name == CUSTOM_SUITE_NAME:
            return None
        return self.name, self.size, self.frames, self.frame_step, self.quality

    def as_custom(self) -> "SuiteInfo":
        """Return a copy that is marked as a custom suite and keeps the render settings."""
        return self.replace(name=CUSTOM_SUITE_NAME, cases=None, fingerprint=None)

    def with_fingerprint(self, identities: Mapping[str, str]) -> "SuiteInfo":
        """Return a copy whose `fingerprint` is a hash of the cases in `identities`.

        `identities` maps case ids to content digests. A named suite hashes only the case ids. A
        custom suite hashes (case id, content digest) pairs, and skips the cases whose digest is
        empty.
        """
        case_keys = sorted(identities if self.key else filter(all, identities.items()))
        if not case_keys:
            return self.replace(fingerprint=None)
        digest = value_hashing.compute_digest(self.key, case_keys)
        return self.replace(fingerprint=digest[:_FINGERPRINT_LENGTH])

    def format_title(self, case_count: int) -> str:
        """Return a title such as "orbit-v1", "part of orbit-v1" or "a custom dataset".

        The prefix "part of" is added if `case_count` differs from the case count of the named
        suite.
        """
        if self.key:
            return self.name if case_count == self.cases else f"part of {self.name}"
        title = "a custom training set" if self.training else "a custom dataset"
        return title if self.seed is None else f"{title} with seed {self.seed}"

    def format_description(self, case_count: int) -> str:
        """Return `format_title(case_count)`, followed by the known settings in parentheses."""
        details = []
        if self.size:
            details.append(f"{self.frames} frames at {self.size.replace('x', '×')}")
        if self.quality:
            details.append(f"{self.quality} quality")
        if self.frame_step > 1:
            details.append(f"frame step {self.frame_step}")
        if self.fingerprint:
            details.append(f"fingerprint {self.fingerprint}")
        title = self.format_title(case_count)
        return f"{title} ({', '.join(details)})" if details else title


def intersect_suites(suites: Iterable[SuiteInfo]) -> SuiteInfo:
    """Return a `SuiteInfo` with only the field values that all `suites` share.

    The result is a custom suite unless all `suites` have the same `key`.
    """
    first_suite, *other_suites = suites
    common_fields = {
        name: value
        for name, value in first_suite
        if all(getattr(other_suite, name, None) == value for other_suite in other_suites)
    }
    common_suite = SuiteInfo(**common_fields)
    return (
        common_suite
        if all(other_suite.key == first_suite.key for other_suite in other_suites)
        else common_suite.as_custom()
    )
