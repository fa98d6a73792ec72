"""Recover an external dataset's caption components and its selection of camera pairs."""

from collections.abc import Mapping
from pathlib import Path

from ...dataset import layout
from ...dataset.manifest import Captioning, ContentCaption
from ...dataset.patterns import get_pattern_family
from ...dataset.selection import create_selection_document, format_pair, read_selection
from ...errors import DataError
from ...storage import bounded_io, json_io
from .source_dataset import ExternalDataset

_PairsByScene = Mapping[str, set[tuple[str, str]]]  # (source trajectory, target trajectory)


def _split_caption(
    caption: str, trajectory_caption: str, motion_sentence: str | None
) -> tuple[str, str] | None:
    """Return the content caption and the motion sentence of `caption`.

    `caption` should consist of a content caption, `trajectory_caption` and a motion sentence, in
    that order. `motion_sentence` is the expected last part, or None to infer it. Return None if
    `caption` does not have these parts.
    """
    if motion_sentence is not None:
        content_caption = caption
        for suffix in (motion_sentence.strip(), trajectory_caption):
            if not content_caption.endswith(suffix):
                return None
            content_caption = content_caption.removesuffix(suffix).strip()
    elif trajectory_caption:
        content_caption, _, motion_sentence = caption.rpartition(trajectory_caption)
    else:
        return None
    content_caption, motion_sentence = content_caption.strip(), motion_sentence.strip()
    return (content_caption, motion_sentence) if content_caption and motion_sentence else None


def infer_captioning(external_dataset: ExternalDataset) -> Captioning:
    """Return the content caption of each scene and the motion sentence of each pattern.

    A scene or pattern is omitted if its value can't be extracted from the captions of its cases, or
    differs between them.
    """
    declared_sentence_by_pattern = external_dataset.manifest.motion_sentences
    content_caption_by_scene = {}
    sentences_by_pattern: dict[str, set[str]] = {}
    for scene in external_dataset.scenes:
        content_captions = set()
        for clip_directory in {case.target for case in scene.cases}:
            clip = scene.clips[clip_directory]
            pattern = layout.parse_clip_directory(clip_directory)[2]
            motion_sentence = declared_sentence_by_pattern.get(
                pattern
            ) or declared_sentence_by_pattern.get(get_pattern_family(pattern))
            caption_parts = _split_caption(clip.caption, clip.trajectory_caption, motion_sentence)
            content_captions.add(caption_parts[0] if caption_parts else None)
            if caption_parts and motion_sentence is None:
                sentences_by_pattern.setdefault(pattern, set()).add(caption_parts[1])
        if len(content_captions) == 1 and (content_caption := content_captions.pop()):
            content_caption_by_scene[scene.name] = ContentCaption(text=content_caption)
    inferred_sentence_by_pattern = {
        pattern: min(sentences)
        for pattern, sentences in sorted(sentences_by_pattern.items())
        if len(sentences) == 1
    }
    return Captioning(
        motion_sentences=declared_sentence_by_pattern | inferred_sentence_by_pattern,
        content=content_caption_by_scene,
    )


def _collect_trajectory_pairs(external_dataset: ExternalDataset) -> _PairsByScene:
    """Return the (source trajectory, target trajectory) pairs of `external_dataset`, by scene."""
    pairs_by_scene: dict[str, set[tuple[str, str]]] = {}
    for scene in external_dataset.scenes:
        for case in scene.cases:
            pair = (
                layout.parse_clip_directory(case.source)[1],
                layout.parse_clip_directory(case.target)[1],
            )
            pairs_by_scene.setdefault(scene.name, set()).add(pair)
    return pairs_by_scene


def _is_matching_selection(path: Path, pairs_by_scene: _PairsByScene) -> bool:
    """Return whether `path` is a valid pair selection that selects exactly `pairs_by_scene`."""
    try:
        selection = read_selection(path)
    except DataError:
        return False
    return all(set(selection.get(scene, ())) == pairs for scene, pairs in pairs_by_scene.items())


def find_selection_file(external_dataset: ExternalDataset) -> Path | None:
    """Return the manifest's pair selection file, if it exists and the symlink policy allows it."""
    relative_path = external_dataset.manifest.pair_selection
    if relative_path is None:
        return None
    try:
        path = external_dataset.symlink_policy.check_path(
            external_dataset.root / relative_path.replace("\0", "")
        )
        return path if bounded_io.stat_regular_file(path) else None
    except DataError:
        return None


def serialize_selection(external_dataset: ExternalDataset) -> bytes | None:
    """Return the trajectory pairs of `external_dataset` as JSON for `convert --pair-selection`.

    The dataset's selection file is returned unchanged if it has the same pairs. Return None if a
    case has the same source and target trajectory, which a pair selection can't express.
    """
    pairs_by_scene = _collect_trajectory_pairs(external_dataset)
    selection_path = find_selection_file(external_dataset)
    for pairs in pairs_by_scene.values():
        if any(
            source_trajectory == target_trajectory for source_trajectory, target_trajectory in pairs
        ):
            return None
    if selection_path and _is_matching_selection(selection_path, pairs_by_scene):
        return bounded_io.read_bytes(selection_path, json_io.MAX_JSON_BYTES)
    pair_names_by_scene = {
        scene: sorted(map(format_pair, pairs)) for scene, pairs in pairs_by_scene.items()
    }
    return json_io.encode_json(create_selection_document(pair_names_by_scene), indent=1)
