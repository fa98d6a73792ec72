"""Replace the VAE and umT5 with fakes that need no torch, to test the pipeline around them.

Real worker processes import `FakeNetwork` by name.
"""

import os
import sys
import time
import zlib
from pathlib import Path

import numpy as np

from blenderobj_eval import cli
from blenderobj_eval.encode import tensors
from blenderobj_eval.networks import weights

HUB_COMMIT_HASH = "a" * 40
# This command runs the CLI in a new process, with the fakes installed.
CLI_COMMAND = [sys.executable, "-c", "from tests.encode.fake_networks import main; main()"]


class FakeNetwork:
    """A fake video encoder (`kind` "vae") or text encoder (`kind` "text").

    Each call sleeps for $NETWORK_DELAY_S seconds and appends `kind` to the file at $CALLS.
    """

    def __init__(self, kind, weights, options, precision):
        self.kind = kind

    def __call__(self, encoder_input):
        time.sleep(float(os.environ.get("NETWORK_DELAY_S", 0)))
        with open(os.environ["CALLS"], "a") as call_log:
            print(self.kind, file=call_log)
        if self.kind == "text":
            return compute_embedding(encoder_input)
        channels = [encoder_input[::4, ::8, ::8, channel_index % 3] for channel_index in range(16)]
        return np.stack(channels).astype(np.float32)


def compute_embedding(caption):
    """Return a random array of shape (512, 4) that is seeded by `caption`."""
    return np.random.default_rng(zlib.crc32(caption.encode())).random((512, 4), np.float32)


def get_fake_hub_path(repository, file_name, option_name, revision=None):
    """Return the snapshot path that `weights.fetch_hub_file` would return, without a download."""
    return Path("snapshots", revision or HUB_COMMIT_HASH, file_name)


def install_fakes(set_attribute=setattr):
    """Replace the hub download, the network loader and the check for extras with fakes.

    `set_attribute` applies each patch. Pass `monkeypatch.setattr` to restore the originals after a
    test.
    """
    set_attribute(weights, "fetch_hub_file", get_fake_hub_path)
    set_attribute(tensors, "_load_encoder_network", FakeNetwork)
    set_attribute(tensors, "require_extra", lambda *module_names: None)


def main():
    install_fakes()
    sys.exit(cli.main())
