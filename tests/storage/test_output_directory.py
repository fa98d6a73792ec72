from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blenderobj_eval.errors import DataError
from blenderobj_eval.storage import atomic_io, bounded_io
from blenderobj_eval.storage.output_directory import OutputType, prepare_output_directory


def create_output_type(name):
    """Return an output type that is detected by a file `index` whose content is `name`."""
    return OutputType(name, lambda path: bounded_io.read_text(path / "index") == name, ["parts"])


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=6))
def test_concurrent_prepare_output_directory_calls_accept_one_output_type(
    tmp_path_factory, type_names
):
    directory = tmp_path_factory.mktemp("concurrent") / "out"

    def try_to_prepare_directory(type_name):
        try:
            prepare_output_directory(directory, create_output_type(type_name))
        except DataError:
            return None
        return type_name

    with ThreadPoolExecutor(len(type_names)) as pool:
        prepared_type_names = list(pool.map(try_to_prepare_directory, type_names))
    (accepted_name,) = set(prepared_type_names) - {None}
    assert prepared_type_names == [name if name == accepted_name else None for name in type_names]


def test_directory_without_a_marker_is_detected_by_its_content(tmp_path):
    atomic_io.write_bytes(tmp_path / "index", b"a")
    with pytest.raises(DataError, match="contains other files, not b"):
        prepare_output_directory(tmp_path, create_output_type("b"))
    assert [path.name for path in tmp_path.iterdir()] == ["index"]
    assert prepare_output_directory(tmp_path, create_output_type("a")).root == tmp_path


@pytest.mark.parametrize(
    "relative_path", [".blenderobj", ".blenderobj/receipts", "parts", "parts/one"]
)
def test_prepare_output_directory_rejects_symlinked_subdirectory(tmp_path, relative_path):
    atomic_io.write_bytes(tmp_path / "out/index", b"a")
    symlink, symlink_target = tmp_path / "out" / relative_path, tmp_path / "outside"
    symlink_target.mkdir()
    symlink.parent.mkdir(exist_ok=True)
    symlink.symlink_to(symlink_target)
    with pytest.raises(DataError, match="is a symlink"):
        prepare_output_directory(tmp_path / "out", create_output_type("a"))
    assert not list(symlink_target.iterdir())


def test_every_command_rejects_output_directory_with_unrelated_files(
    cli, raw_root, dataset_root, tmp_path
):
    user_directory, run_directory = tmp_path / "user", tmp_path / "run"
    atomic_io.write_bytes(user_directory / "thesis.tex", b"text")
    cli("baseline", dataset_root, "copy", "--subset", "view_only", "--out", run_directory)
    for arguments in (
        ("convert", raw_root, "--overwrite", "--output-root"),
        ("build", raw_root, "--output-root"),
        ("import", "dataset", dataset_root, "--output-root"),
        ("encode", dataset_root, "--latents"),
        ("poses", dataset_root, "--estimator", "truth", "--latents"),
        ("export", dataset_root, "--model", "neoverse", "--out"),
        ("baseline", dataset_root, "retime", "--out"),
        ("score", dataset_root, run_directory, "--out"),
        ("report", dataset_root, "--out"),
    ):
        for directory in (user_directory, run_directory):
            assert "will not be overwritten" in cli(*arguments, directory, status=1).err, arguments
    assert [path.name for path in user_directory.iterdir()] == ["thesis.tex"]
