"""Learned perceptual image patch similarity."""

import math

from ...networks import lpips
from ...networks.inference import PairNetwork
from ...storage import hashing
from ..definition import Column, Metric, MetricOptions, MetricSetup
from ..values import MetricSettings


def _create_setup(options: MetricOptions) -> MetricSetup:
    weights_path = lpips.find_weights(options.lpips, options.lpips_weights)
    sha256 = hashing.hash_file(weights_path)
    settings: MetricSettings = {"backbone": options.lpips, "weights": sha256}
    return MetricSetup(settings, lpips.MIN_SIDE_PX, resources=(options.lpips, weights_path, sha256))


def _load_network(setup: MetricSetup, device: str) -> PairNetwork:
    backbone, weights_path, sha256 = setup.resources
    return lpips.load_network(backbone, weights_path, sha256, device)


def _format_backbone(settings: MetricSettings) -> str:
    return "VGG" if settings.get("backbone") == "vgg" else "AlexNet"


METRIC = Metric(
    name="lpips",
    version=1,
    position=30,
    columns=[
        Column(
            "lpips",
            "LPIPS",
            "The perceptual distance to the ground truth, from the features of a neural network.",
            better="lower",
            bounds=(0, math.inf),
            table_name="leaderboard",
            ranking_priority=3,
            format_variant=_format_backbone,
        )
    ],
    load_network=_load_network,
    create_setup=_create_setup,
)
