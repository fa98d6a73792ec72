"""Merge a pack's captions with those that the user changed after the previous `fetch`."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ..dataset import layout
from ..dataset.captions import compute_caption_key
from ..dataset.clip import Clip
from ..dataset.manifest import Captioning, Manifest
from ..dataset.staging import StagingDirectory
from ..dataset.symlink_policy import SymlinkPolicy
from ..errors import DataError
from ..storage import json_io, output_directory
from . import pack_index

# This file has the pack's captions at the last fetch, which are the base of the three-way merge.
_RELATIVE_BASE_PATH = f"{output_directory.WORK_DIRECTORY_NAME}/fetched_captions.json"


def write_base_captioning(root: Path, pack_captioning: Captioning) -> None:
    """Record `pack_captioning` as the captions that were last fetched into `root`."""
    json_io.write_json(root / _RELATIVE_BASE_PATH, pack_captioning)


def _select_edited_values[Value](
    local_values: Mapping[str, Value], base_values: Mapping[str, Value]
) -> dict[str, Value]:
    return {key: value for key, value in local_values.items() if value != base_values.get(key)}


def merge_captioning(staging: StagingDirectory, pack_captioning: Captioning) -> Captioning:
    """Return `pack_captioning`, with the texts that `convert --captions-only` has replaced.

    If `staging.root` has no record of the last fetch, every text that differs from the pack's
    counts as replaced.
    """
    if staging.previous_manifest is None:
        return pack_captioning
    local_captioning = staging.previous_manifest.captioning
    base_captioning = pack_captioning
    with suppress(DataError):
        base_captioning = json_io.read_model(staging.root / _RELATIVE_BASE_PATH, Captioning)
    edited_content = _select_edited_values(local_captioning.content, base_captioning.content)
    edited_sentences = _select_edited_values(
        local_captioning.motion_sentences, base_captioning.motion_sentences
    )
    return pack_captioning.replace(
        content=pack_captioning.content | edited_content,
        motion_sentences=pack_captioning.motion_sentences | edited_sentences,
        from_description=[
            scene for scene in pack_captioning.from_description if scene not in edited_content
        ],
    )


def find_edited_caption_paths(
    relative_paths: Collection[str], pack_captioning: Captioning, merged_captioning: Captioning
) -> set[str]:
    """Return the caption files among `relative_paths` that must differ from the pack's.

    Their content caption or motion sentence differs between the two captionings.
    """
    edited_paths = set()
    for relative_path in relative_paths:
        if not relative_path.endswith(f"/{layout.CAPTION_FILE}"):
            continue
        scene, _, pattern = layout.parse_clip_directory(
            pack_index.get_owner_directory(relative_path)
        )
        merged_caption_parts, pack_caption_parts = (
            (captioning.content.get(scene), captioning.motion_sentences.get(pattern))
            for captioning in (merged_captioning, pack_captioning)
        )
        if all(merged_caption_parts) and merged_caption_parts != pack_caption_parts:
            edited_paths.add(relative_path)
    return edited_paths


def stage_captions(
    staging: StagingDirectory, caption_paths: Collection[str], manifest: Manifest
) -> Manifest:
    """Compose the caption file at each of `caption_paths` from `manifest.captioning`, and stage it.

    Return `manifest` with the keys of the new captions.
    """
    symlink_policy = SymlinkPolicy.from_root(staging.path)
    caption_key_by_directory = {}
    for directory in map(pack_index.get_owner_directory, caption_paths):
        clip = Clip(symlink_policy.root / directory, symlink_policy)
        caption_key_by_directory[directory] = compute_caption_key(
            staging.put_caption(directory, clip, manifest.captioning)
        )
    cases = [
        case.replace(caption_key=caption_key_by_directory.get(case.target, case.caption_key))
        for case in manifest.cases
    ]
    return manifest.replace(cases=cases)
