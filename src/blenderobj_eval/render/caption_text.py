"""Generate a scene's description, which is its caption unless the user provides another."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

_NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()  # noqa: SIM905
_STOP_WORDS = {"untitled", "scene", "model", "mesh", "export", "final", "copy"}


def get_number_word(number: int) -> str:
    """Return the English word for `number`, from 0 to 12."""
    return _NUMBER_WORDS[number]


def extract_descriptive_words(file_name: str) -> str:
    """Return the alphabetic words of `file_name`, without checksums, numbers and `_STOP_WORDS`."""
    stem = PurePosixPath(file_name).stem
    stem = re.sub(r"(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "", stem)  # a UUID
    tokens = (re.sub(r"\d{1,3}$", "", part) for part in re.split(r"[\W_]+", stem))
    return " ".join(
        token
        for token in tokens
        if token.isalpha()
        and token.lower() not in _STOP_WORDS
        and not re.fullmatch("[a-zA-Z]", token)
    )


def _format_object_list(object_names: Sequence[str]) -> str:
    """Join `object_names` into an English list, such as "a ball and two copies of a cube"."""
    phrases = []
    for object_name in dict.fromkeys(object_names):
        singular_phrase = f"a {object_name}"
        name_count = object_names.count(object_name)
        phrases.append(
            singular_phrase
            if name_count == 1
            else f"{get_number_word(name_count)} copies of {singular_phrase}"
        )
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def format_description(motion_text: str, environment_text: str, object_names: Sequence[str]) -> str:
    """Return a scene's caption from `motion_text`, `environment_text` and `object_names`."""
    first_sentence = f"{motion_text[0].upper()}{motion_text[1:]}, {environment_text}."
    description = f"{first_sentence} They are {_format_object_list(object_names)}."
    return re.sub(r"\ba (?=[aeiouAEIOU])", "an ", description)
