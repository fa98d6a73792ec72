import pytest

from blenderobj_eval import cli
from blenderobj_eval.storage import json_io
from tests import samples, synthetic

IMAGE_SIZE_PX = 160, 96
FRAME_COUNT = 17


def write_and_import_scene(directory, **scene_options):
    """Write three variants of a synthetic scene to `directory`, and return `directory`.

    The subdirectory ground_truth/ has rendered depth, external/ has a third-party format without
    depth, and raw/ is the import of external/ with estimated depth. `scene_options` are passed to
    `synthetic.write_scene`.
    """
    synthetic.write_scene(
        directory / "ground_truth",
        scene_index=0,
        size=IMAGE_SIZE_PX,
        frame_count=FRAME_COUNT,
        **scene_options,
    )
    samples.write_external_raw(directory / "ground_truth", directory / "external")
    json_io.write_json(directory / "keys.json", samples.KEY_MAP)
    import_arguments = (
        "import",
        "raw",
        directory / "external",
        "--output-root",
        directory / "raw",
        "--recover-depth",
    )
    assert cli.main([*map(str, import_arguments), "--keys", str(directory / "keys.json")]) == 0
    return directory


@pytest.fixture(scope="session")
def textured_scene_directory(tmp_path_factory):
    return write_and_import_scene(tmp_path_factory.mktemp("textured"))


@pytest.fixture(scope="session")
def textureless_floor_directory(tmp_path_factory):
    return write_and_import_scene(
        tmp_path_factory.mktemp("textureless_floor"), has_uniform_floor=True
    )
