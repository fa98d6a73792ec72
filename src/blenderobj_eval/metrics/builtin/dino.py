"""Cosine similarity of the DINOv2 embeddings of the prediction and the ground truth."""

from ...networks import dino
from ..definition import Column, Metric, MetricOptions, MetricSetup


def _create_setup(options: MetricOptions) -> MetricSetup:
    weights, sha256 = dino.find_weights(options.dino_weights)
    return MetricSetup({"weights": sha256}, resources=(weights, sha256))


def _load_network(setup: MetricSetup, device: str) -> dino.Dino:
    weights, sha256 = setup.resources
    return dino.load_network(weights, sha256, device)


METRIC = Metric(
    name="dino",
    version=2,
    position=100,
    columns=[
        Column(
            "dino",
            "DINO",
            "The cosine similarity of the DINOv2 embeddings of the prediction and the ground truth.",
            better="higher",
            bounds=(-1, 1),
            table_name="leaderboard",
            ranking_priority=7,
        )
    ],
    load_network=_load_network,
    create_setup=_create_setup,
    describe_settings=lambda settings: "DINOv2 similarity",
    is_sampled=True,
    is_default=False,
)
