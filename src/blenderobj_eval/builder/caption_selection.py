"""Select a dataset's caption texts: from files, from its manifest, or from scene descriptions."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..dataset import layout
from ..dataset.captions import (
    read_caption_state_digests,
    read_content_captions,
    read_motion_sentences,
)
from ..dataset.manifest import Captioning, ContentCaption
from ..dataset.patterns import FORWARD_PATTERN, get_motion_sentence, get_pattern_family
from ..dataset.raw import RawScene
from ..errors import DataError
from ..formatting import format_list


def _select_motion_sentences(
    patterns: Sequence[str], sentences_path: Path | None, stored_sentences: dict[str, str]
) -> dict[str, str]:
    """Return the motion sentence of each of `patterns`, by pattern.

    The file at `sentences_path` takes precedence over `stored_sentences`, which take precedence
    over the built-in sentences. Unused patterns in `stored_sentences` are retained, because a later
    conversion may use them again.
    """
    provided_sentences = read_motion_sentences(sentences_path) if sentences_path else {}
    required_patterns = [FORWARD_PATTERN, *patterns]
    sentences_by_pattern = {}
    for pattern in dict.fromkeys([*required_patterns, *stored_sentences]):
        sentence = provided_sentences.get(pattern) or provided_sentences.get(
            get_pattern_family(pattern)
        )
        if not sentence and sentences_path and pattern in required_patterns:
            raise DataError(
                sentences_path,
                f"has no sentence for the pattern {pattern} "
                f"(found: {format_list(provided_sentences)}); add a sentence with that key",
            )
        sentence = sentence or stored_sentences.get(pattern) or get_motion_sentence(pattern)
        if not sentence:
            raise DataError(
                None,
                f"the pattern {pattern} has no built-in motion sentence; "
                "pass --motion-sentences FILE",
            )
        sentences_by_pattern[pattern] = sentence
    return sentences_by_pattern


def select_captions(
    scenes_by_name: Mapping[str, RawScene | None],
    patterns: Sequence[str],
    captions_path: Path | None,
    motion_sentences_path: Path | None,
    stored_captioning: Captioning | None,
) -> Captioning:
    """Return the content captions of `scenes_by_name` and the motion sentences of `patterns`.

    Args:
        scenes_by_name: The raw scenes by name, with None for a scene without a raw directory.
        patterns: The time patterns of the targets.
        captions_path: The path given as --captions. It takes precedence over `stored_captioning`.
        motion_sentences_path: The path given as --motion-sentences. It takes precedence over
            `stored_captioning`.
        stored_captioning: The texts in the manifest of the existing dataset. A stored caption takes
            precedence over the scene's description, unless it was copied from a description.
    """
    stored_captioning = stored_captioning or Captioning()
    provided_digests_by_scene = read_caption_state_digests(captions_path) if captions_path else {}
    provided_captions = read_content_captions(captions_path) if captions_path else {}
    unknown_keys = provided_captions.keys() - {*scenes_by_name, *stored_captioning.content}
    omitted_scenes = [
        scene_name for scene_name in scenes_by_name if scene_name not in provided_captions
    ]
    # A key that matches no scene, together with a scene that has no key, indicates a typo.
    if captions_path and omitted_scenes and (unknown_keys or not provided_captions):
        raise DataError(
            captions_path,
            f"has no caption for {format_list(omitted_scenes)} "
            f"(keys that match no scene: {format_list(sorted(unknown_keys))}); "
            "use the scene names as keys",
        )

    content_captions = dict(stored_captioning.content)
    state_digests_by_scene = dict(stored_captioning.written_for)
    description_captioned_scenes = set(stored_captioning.from_description)
    for scene_name, scene in scenes_by_name.items():
        state_digest = (
            scene and scene.compute_initial_state_digest()
        ) or state_digests_by_scene.get(scene_name)
        prefers_description = (
            scene_name in description_captioned_scenes or scene_name not in content_captions
        )
        if scene_name in provided_captions:
            if state_digest and provided_digests_by_scene.get(scene_name) not in (
                None,
                state_digest,
            ):
                raise DataError(
                    captions_path,
                    f"the caption of {scene_name} was written for another scene with that name "
                    f"(written_for={provided_digests_by_scene[scene_name]}, expected {state_digest}); "
                    'run `caption` on this raw directory, or delete the entry\'s "written_for" key '
                    "to skip this check",
                )
            content_captions[scene_name] = provided_captions[scene_name]
            description_captioned_scenes.discard(scene_name)
        elif scene and prefers_description and (description := scene.read_description()):
            content_captions[scene_name] = ContentCaption(text=description)
            description_captioned_scenes.add(scene_name)
        elif scene and state_digests_by_scene.get(scene_name, state_digest) != state_digest:
            raise DataError(
                scene.directory,
                "differs from the scene that the stored caption was written for; "
                "pass new --captions, or rebuild the dataset with --overwrite",
            )
        if state_digest is not None:
            state_digests_by_scene[scene_name] = state_digest
    if uncaptioned_scenes := [
        scene_name for scene_name in scenes_by_name if scene_name not in content_captions
    ]:
        raise DataError(
            None,
            f"no content caption for {format_list(uncaptioned_scenes)}: run `caption` and pass "
            f"--captions FILE, or add a description to each scene's {layout.SCENE_METADATA_FILE}",
        )
    sentences_by_pattern = _select_motion_sentences(
        patterns, motion_sentences_path, stored_captioning.motion_sentences
    )
    return Captioning(
        motion_sentences=sentences_by_pattern,
        content=content_captions,
        from_description=sorted(description_captioned_scenes),
        written_for=state_digests_by_scene,
    )
