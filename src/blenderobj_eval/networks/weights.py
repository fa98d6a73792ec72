"""Locate, pin and load model weights, from the Hugging Face hub or a local directory."""

import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import UnavailableError
from ..execution.executor import ResourceRequirements
from ..formatting import format_list
from ..storage import bounded_io, directory_listing, hashing, value_hashing

_HUB_ID_PATTERN = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(@(?P<commit>[0-9a-f]{40}))?")
_LOCAL_MODEL_OPTION_USAGE = "--model DIR"
_MAX_CAUSE_CHARACTER_COUNT = 300  # a library's error message is truncated to this length
_model_cache: dict[tuple[Any, ...], Any] = {}  # has at most one entry


@dataclass(frozen=True)
class Weights:
    """A reference to a pretrained model. The constructor loads no files."""

    location: str  # a hub id, or an absolute path
    revision: str | None = None  # the commit of a model on the hub, once it is known

    @classmethod
    def from_location(cls, location: str | os.PathLike[str]) -> "Weights":
        """Parse a value of --model: a directory, or a hub id with an optional @COMMIT."""
        location_text = os.fspath(location).strip()
        if location_text and (directory := Path(location_text).expanduser()).is_dir():
            return cls(str(directory.resolve()))
        match = _HUB_ID_PATTERN.fullmatch(location_text)
        if not match or os.path.exists(location_text):
            raise UnavailableError(
                f"--model {location_text}: is neither a directory nor a hub id; pass a directory, "
                "owner/name, or owner/name@COMMIT with all 40 digits of the commit hash"
            )
        return cls(match["id"], match["commit"])

    @property
    def is_local(self) -> bool:
        return os.path.isabs(self.location)

    @property
    def is_pinned(self) -> bool:
        return self.is_local or self.revision is not None

    @property
    def name(self) -> str:
        """The model name that is stored in outputs: the hub id, or a local directory's base name."""
        return os.path.basename(self.location) if self.is_local else self.location

    def format_loading_message(self, network_name: str) -> str:
        message = f"loading {network_name} of {self.name}"
        return message if self.is_local else f"{message}, which is downloaded on first use"

    def pin_to_stored_revision(
        self, stored_models: Iterable[tuple[str | None, str | None]]
    ) -> "Weights":
        """Return these weights pinned to the revision that `stored_models` records for them.

        Return them unchanged if they are already pinned, or if no revision is recorded.

        Args:
            stored_models: The model name and the revision of each item in an existing output.
        """
        if self.is_pinned:
            return self
        revisions = (revision for name, revision in stored_models if name == self.name and revision)
        return replace(self, revision=next(revisions, None))

    def pin_to_cached_revision(self, file_name: str) -> "Weights":
        """Return these weights pinned to the revision of `file_name` in the hub's local cache.

        Return them unchanged if they are already pinned, or if `file_name` is not cached.
        """
        if self.is_pinned:
            return self
        cached_path = _find_cached_hub_file(self.location, file_name)
        return self if cached_path is None else self._pin_to_snapshot(cached_path, file_name)

    def pin_revision(self, file_name: str) -> "Weights":
        """Return these weights pinned to the revision of `file_name` in the hub's local cache.

        If `file_name` is not cached, its latest revision is downloaded. Weights that are already
        pinned are returned unchanged.
        """
        if self.is_pinned:
            return self
        return self._pin_to_snapshot(self.fetch_file(file_name), file_name)

    def _pin_to_snapshot(self, cached_path: Path, file_name: str) -> "Weights":
        """Return these weights pinned to the commit in `cached_path`.

        `cached_path` must end in snapshots/<commit>/<file_name>.
        """
        return replace(self, revision=cached_path.parents[file_name.count("/")].name)

    def fetch_file(self, file_name: str) -> Path:
        """Return the local path of the model's file `file_name`, downloading it if necessary."""
        if not self.is_local:
            return fetch_hub_file(
                self.location, file_name, _LOCAL_MODEL_OPTION_USAGE, self.revision
            )
        path = Path(self.location, file_name)
        if not path.is_file():
            cause = "is not a regular file" if path.exists() else "no such file"
            raise UnavailableError(
                f"{path}: {cause}; pass the directory of a complete download as --model"
            )
        return path

    def find_file(self, file_names: Sequence[str]) -> str:
        """Return the first of `file_names` that the model has. Cached files take precedence.

        Raises:
            UnavailableError: No file exists or can be downloaded. The error is the first file's.
        """
        if not self.is_local:
            for file_name in file_names:
                if _find_cached_hub_file(self.location, file_name, self.revision):
                    return file_name
        errors = []
        for file_name in file_names:
            try:
                self.fetch_file(file_name)
                return file_name
            except UnavailableError as error:
                errors.append(error)
        raise errors[0]

    def compute_identity(self, component_paths: Sequence[str] = ("",)) -> str:
        """Return the hub id with its revision, or for a local model a digest of its files.

        Args:
            component_paths: The files and directories to hash, relative to the model's root.
                Directories are not searched recursively.
        """
        if not self.is_local:
            return f"{self.location}@{self.revision}" if self.revision else self.location
        root = Path(self.location)
        sha256_by_path = {}
        for component_path in component_paths:
            absolute_component_path = root / component_path
            paths = (
                map(Path, directory_listing.list_entries(absolute_component_path))
                if absolute_component_path.is_dir()
                else [absolute_component_path]
            )
            for path in filter(Path.is_file, paths):
                sha256_by_path[path.relative_to(root).as_posix()] = hashing.hash_file(path)
        return value_hashing.compute_digest(sha256_by_path)

    @contextmanager
    def report_load_errors(self, network_name: str) -> Iterator[None]:
        """Convert a library's error about missing or invalid files to a one-line UnavailableError."""
        try:
            yield
        except (UnavailableError, MemoryError):
            raise
        except Exception as error:
            message = str(error).strip() or type(error).__name__
            cause = message.splitlines()[0][:_MAX_CAUSE_CHARACTER_COUNT]
            fix_suggestion = (
                "check the model files" if self.is_local else "check the hub id and the connection"
            )
            raise UnavailableError(
                f"{self.location}: can't load {network_name} ({cause}); {fix_suggestion}, "
                "or pass the directory of a complete download"
            ) from None

    def load_model(self, model_class: Any, network_name: str, **options: Any) -> Any:
        """Return `model_class.from_pretrained(**options)` for these weights, in eval mode.

        Raises:
            UnavailableError: Loading failed, or tensors are missing, which `from_pretrained` alone
                would initialize randomly.
        """
        with self.report_load_errors(network_name):
            model, loading_info = model_class.from_pretrained(
                self.location,
                revision=self.revision,
                use_safetensors=True,
                output_loading_info=True,
                **options,
            )
            if missing_keys := sorted(loading_info["missing_keys"]):
                raise ValueError(f"missing tensors: {format_list(missing_keys, 3)}")
        return model.eval()


@contextmanager
def report_download_errors(source: str, local_option: str) -> Iterator[None]:
    """Convert any error while downloading `source` to a one-line UnavailableError.

    Args:
        source: The URL or the repository, for the message.
        local_option: The option with which the user can pass a local copy instead.
    """
    try:
        yield
    except Exception as error:  # Each HTTP client has its own exception types.
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise UnavailableError(
            f"can't download {source} ({cause}); download the weights manually and pass {local_option}"
        ) from None


def _find_cached_hub_file(
    repository: str, file_name: str, revision: str | None = None
) -> Path | None:
    try:
        from huggingface_hub import try_to_load_from_cache
    except ImportError:  # Without the models extra, nothing has been downloaded.
        return None
    cached_path = try_to_load_from_cache(repository, file_name, revision=revision)
    return Path(cached_path) if isinstance(cached_path, str) else None


def fetch_hub_file(
    repository: str, file_name: str, local_option: str, revision: str | None = None
) -> Path:
    """Return the path of the file `file_name` of `repository` at `revision` in the hub's local cache.

    The file is downloaded only on a cache miss. If the download fails, the error message suggests
    `local_option`, the command-line option that accepts a local copy.
    """
    with report_download_errors(f"{repository} on huggingface.co", local_option):
        from huggingface_hub import hf_hub_download

        cached_path = _find_cached_hub_file(repository, file_name, revision)
        return cached_path or Path(hf_hub_download(repository, file_name, revision=revision))


def get_large_model_requirements(device: str) -> ResourceRequirements:
    """Return the resource requirements of tasks that run a large model on `device`.

    Each GPU has one worker process. Without a GPU, a single worker process uses all CPU cores.
    """
    return ResourceRequirements(device, cpu_worker_count=1, use_subprocess=True)


def get_cached_model[Model](load_model: Callable[..., Model], *arguments: Any) -> Model:
    """Return `load_model(*arguments)`, cached between the tasks of a worker.

    The previous model is evicted before a different one is loaded, so at most one is in memory.
    """
    cache_key = load_model, *arguments
    if cache_key not in _model_cache:
        _model_cache.clear()
        _model_cache[cache_key] = load_model(*arguments)
    return _model_cache[cache_key]  # type: ignore[no-any-return]


def read_tensors(path: Path, fix_suggestion: str) -> dict[str, Any]:
    """Return the state dict in a .safetensors or .pth file, without executing code from it.

    Raises:
        UnavailableError: `path` is corrupt or is not a state dict. The message ends with
            `fix_suggestion`.
    """
    import torch
    from safetensors.torch import load_file

    from . import old_pth

    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if zipfile.is_zipfile(path):
            # Memory mapping avoids a second copy of umT5's 11 GB.
            checkpoint = torch.load(path, "cpu", weights_only=True, mmap=True)
        else:
            with bounded_io.open_regular_file(path) as file:
                checkpoint = old_pth.read_checkpoint(file)
        if all(isinstance(tensor, torch.Tensor) for tensor in checkpoint.values()):
            return dict(checkpoint)
        cause = "a value of the state dict is not a tensor"
    except ValueError as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTER_COUNT]
    except Exception as error:  # A corrupt file can raise any exception type in these readers.
        # Omit the message, in which torch may recommend loading the file with `weights_only=False`.
        cause = type(error).__name__
    raise UnavailableError(
        f"{path}: is corrupt, or contains objects other than tensors ({cause}); {fix_suggestion}"
    )
