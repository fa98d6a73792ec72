"""Test the `lpips` metric against the `lpips` package, and the download of AlexNet's weights."""

import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.errors import UnavailableError
from blenderobj_eval.networks import device, lpips
from blenderobj_eval.storage import atomic_io, hashing
from tests.prerequisites import skip_unless_ci
from tests.share.http_server import serve_directory

torch = pytest.importorskip("torch")
lpips_package = pytest.importorskip("lpips")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class RandomAlexNet(NamedTuple):
    reference_network: Any  # an `lpips.LPIPS` instance from the reference package
    weights_path: Path


@pytest.fixture(autouse=True)
def disable_weights_only_load(monkeypatch):
    """Make `torch.load` default to `weights_only=False`, which the `lpips` package requires."""
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")


def get_backbone_state_dict(reference_network):
    """Return the backbone state dict of `reference_network`, with torchvision's key names.

    The tensors share memory with the network.
    """
    return {
        "features." + key.split(".", 1)[1]: tensor
        for key, tensor in reference_network.net.state_dict().items()
    }


def compute_expected_lpips(reference_network, case, input_min=-1):
    """Return the mean LPIPS between the source and target frames of `case`.

    `reference_network` computes it on pixel values that are scaled to [`input_min`, 1].
    """
    target_tensor, source_tensor = (
        torch.from_numpy(clip.frames()).permute(0, 3, 1, 2) / 255 * (1 - input_min) + input_min
        for clip in (case.target, case.source)
    )
    with torch.no_grad():
        return reference_network(target_tensor, source_tensor).mean().item()


def read_source_frames(case):
    return case.source.frames()


@pytest.fixture
def cases(dataset_root):
    return bo.open_dataset(dataset_root)[:2]


@pytest.fixture
def alexnet(tmp_path):
    """The `lpips` package's network with a random AlexNet backbone, and the backbone's .pth file."""
    torch.manual_seed(0)
    reference_network = lpips_package.LPIPS(net="alex", pnet_rand=True, verbose=False)
    torch.save(get_backbone_state_dict(reference_network), tmp_path / "alex.pth")
    return RandomAlexNet(reference_network, tmp_path / "alex.pth")


@pytest.mark.slow
def test_alexnet_matches_lpips_package_under_autocast(cases, alexnet):
    reference_network, weights_path = alexnet
    with torch.autocast("cpu", torch.bfloat16):
        result = bo.evaluate(
            cases, read_source_frames, metrics=["lpips"], lpips_weights=weights_path
        )
    for case in cases:
        actual_lpips = result.by_case["model"][case.id]["lpips"]
        assert actual_lpips == pytest.approx(
            compute_expected_lpips(reference_network, case), abs=1e-6
        )
        assert actual_lpips != pytest.approx(
            compute_expected_lpips(reference_network, case, input_min=0), abs=1e-3
        )
    assert result.header.protocol.settings["lpips"]["backbone"] == "alex"


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["tf32", "bf16"])
def test_global_precision_setting_is_ignored_and_restored(cases, alexnet, precision):
    def compute_metric_means():
        predictions = {case.id: read_source_frames(case) for case in cases}
        result = bo.evaluate(
            cases, predictions, metrics="lpips", lpips_weights=alexnet.weights_path
        )
        return result.means()

    expected_metric_means = compute_metric_means()
    initial_precision = torch.backends.mkldnn.conv.fp32_precision
    with torch.backends.flags(fp32_precision=precision):
        assert compute_metric_means() == expected_metric_means
        assert torch.backends.mkldnn.conv.fp32_precision == precision
        with device.use_full_precision(torch.device("cuda")):  # Setting the flags needs no GPU.
            assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.mkldnn.conv.fp32_precision == initial_precision


@pytest.mark.network
def test_vgg_matches_lpips_package_with_real_weights(cases):
    from safetensors.torch import load_file

    try:
        state_dict = load_file(lpips.find_weights("vgg", None))
    except UnavailableError as error:
        skip_unless_ci(str(error))
    reference_network = lpips_package.LPIPS(net="vgg", pnet_rand=True, verbose=False)
    for key, tensor in get_backbone_state_dict(reference_network).items():
        tensor.copy_(state_dict[key])
    result = bo.evaluate(cases, read_source_frames, metrics=["lpips"], lpips="vgg")
    expected_lpips = np.mean([compute_expected_lpips(reference_network, case) for case in cases])
    assert result.means()["lpips"] == pytest.approx(expected_lpips, abs=1e-5)


@pytest.mark.slow
def test_lpips_vgg_rejects_alexnet_weights(cases, alexnet):
    with pytest.raises(UnavailableError, match="does not match torchvision's vgg"):
        bo.evaluate(
            cases,
            read_source_frames,
            metrics=["lpips"],
            lpips="vgg",
            lpips_weights=alexnet.weights_path,
        )


@pytest.fixture
def checkpoint_cache_directory(tmp_path, monkeypatch):
    """The directory of torch.hub's checkpoints, under a temporary $TORCH_HOME."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return tmp_path / "torch/hub/checkpoints"


@pytest.fixture
def alexnet_server(tmp_path, alexnet, monkeypatch):
    """A loopback HTTP server for the weights of `alexnet`, with `ALEXNET_URL` patched to its URL.

    The file name contains the SHA-256 prefix that torch.hub verifies.
    """
    file_name = f"alexnet-{hashing.hash_file(alexnet.weights_path)[:8]}.pth"
    atomic_io.write_bytes(tmp_path / "served" / file_name, alexnet.weights_path.read_bytes())
    with serve_directory(tmp_path / "served") as server:
        monkeypatch.setattr(lpips, "ALEXNET_URL", f"{server.url}/{file_name}")
        yield server


def test_alexnet_is_downloaded_once(alexnet, alexnet_server, checkpoint_cache_directory, capfd):
    (served_path,) = alexnet_server.directory.iterdir()
    cached_path = lpips.find_weights("alex", None)
    assert cached_path.read_bytes() == alexnet.weights_path.read_bytes()
    served_path.unlink()
    assert (
        lpips.find_weights("alex", None)
        == cached_path
        == checkpoint_cache_directory / served_path.name
    )
    assert str(checkpoint_cache_directory.parent) == torch.hub.get_dir()
    assert len(alexnet_server.request_headers) == 1
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("failure_mode", "expected_cause"),
    [("corrupt", "invalid hash value"), ("truncated", "invalid hash value"), ("missing", "404")],
)
def test_failed_alexnet_download_raises_and_leaves_cache_empty(
    alexnet_server, checkpoint_cache_directory, failure_mode, expected_cause
):
    (served_path,) = alexnet_server.directory.iterdir()
    if failure_mode == "corrupt":
        served_path.write_bytes(served_path.read_bytes()[::-1])
    elif failure_mode == "truncated":
        alexnet_server.byte_limit = 1000
    else:
        served_path.unlink()
    expected_message = f"^can't download .*{expected_cause}.*pass --lpips-weights FILE$"
    with pytest.raises(UnavailableError, match=expected_message):
        lpips.find_weights("alex", None)
    assert not list(checkpoint_cache_directory.iterdir())


def test_download_from_unresponsive_server_times_out(checkpoint_cache_directory, monkeypatch):
    monkeypatch.setattr(lpips, "_DOWNLOAD_TIMEOUT_S", 0.1)
    initial_timeout_s = socket.getdefaulttimeout()
    with socket.create_server(("127.0.0.1", 0)) as listener:  # `accept` is never called.
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/alexnet-00000000.pth"
        monkeypatch.setattr(lpips, "ALEXNET_URL", url)
        with pytest.raises(UnavailableError, match=r"timed out.*pass --lpips-weights FILE"):
            lpips.find_weights("alex", None)
    assert socket.getdefaulttimeout() == initial_timeout_s


def test_cached_alexnet_is_found_without_importing_torch(checkpoint_cache_directory, tmp_path):
    cached_path = checkpoint_cache_directory / "alexnet-owt-7be5be79.pth"
    atomic_io.write_bytes(cached_path, b"")
    script = (
        "import sys; from blenderobj_eval.networks import lpips; "
        f"lpips.ALEXNET_URL = {(tmp_path / cached_path.name).as_uri()!r}; "
        "print(lpips.find_weights('alex', None), 'torch' in sys.modules)"
    )
    stdout = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert stdout == f"{cached_path} False\n"
