"""Read the user's caption files, and compose a clip's caption from its parts."""

import hashlib
from collections import Counter
from pathlib import Path
from typing import Any

from ..errors import DataError
from ..storage import json_io
from .manifest import ContentCaption


def compute_caption_key(text: str) -> str:
    """Return the `caption_key` of the caption `text`: the SHA-256 of the stripped text."""
    return hashlib.sha256(text.strip().encode()).hexdigest()


def compose_clip_caption(
    content_sentence: str, trajectory_sentence: str, motion_sentence: str
) -> str:
    """Join the content, trajectory and motion sentences with spaces, omitting empty ones."""
    sentences = [
        sentence.strip() for sentence in (content_sentence, trajectory_sentence, motion_sentence)
    ]
    return " ".join(filter(None, sentences))


def _read_json_entries(path: Path, example_json: str) -> dict[str, Any]:
    """Read the JSON object at `path`, and strip the whitespace around its keys.

    If the file contains another JSON type, the DataError shows `example_json` as a valid example.
    """
    document = json_io.read_json(path)
    if not isinstance(document, dict):
        raise DataError(path, f"expected a JSON object such as {example_json}")
    entries_by_key = {key.strip(): entry for key, entry in document.items()}
    if len(entries_by_key) < len(document):
        duplicate_key = Counter(key.strip() for key in document).most_common(1)[0][0]
        raise DataError(
            path,
            f"two keys differ only in surrounding whitespace ({duplicate_key!r}); delete one entry",
        )
    return entries_by_key


def _normalize_sentence(path: Path, key: str, text: Any) -> str:
    """Return `text` with collapsed whitespace, or raise a DataError unless it is a non-empty string.

    `path` and `key` identify the file and the entry in the error message.
    """
    if not (isinstance(text, str) and text.strip()):
        raise DataError(path, f"the text for {key} must be a non-empty string, not {text!r:.60}")
    return " ".join(text.split())


def read_content_captions(path: Path) -> dict[str, ContentCaption]:
    """Read the caption file at `path`, and return its captions keyed by scene name.

    Each entry in the file is either a string or a JSON object with the fields of `ContentCaption`.
    """
    captions_by_scene = {}
    for scene, entry in _read_json_entries(path, '{"scene_000": "Five balls bounce."}').items():
        if isinstance(entry, dict):
            caption = json_io.validate_model(entry, ContentCaption, f"{path}, {scene}")
            text = _normalize_sentence(path, scene, caption.text)
            captions_by_scene[scene] = ContentCaption(text=text, model=caption.model)
        else:
            captions_by_scene[scene] = ContentCaption(text=_normalize_sentence(path, scene, entry))
    return captions_by_scene


def read_caption_state_digests(path: Path) -> dict[str, Any]:
    """Return the `written_for` value of each caption in the file at `path`, keyed by scene name.

    The value is the result of `RawScene.compute_initial_state_digest` for the captioned scene.
    """
    return {
        scene: entry.get("written_for")
        for scene, entry in _read_json_entries(path, "{}").items()
        if isinstance(entry, dict)
    }


def read_motion_sentences(path: Path) -> dict[str, str]:
    """Read the motion sentences in the JSON file at `path`, keyed by time pattern name."""
    sentences_by_pattern = _read_json_entries(path, '{"forward": "Time runs forward."}')
    return {
        pattern: _normalize_sentence(path, pattern, text)
        for pattern, text in sentences_by_pattern.items()
    }
