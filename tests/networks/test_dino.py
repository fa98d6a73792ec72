"""Test the `dino` metric against transformers' own preprocessing and model."""

import numpy as np
import pytest

import blenderobj_eval as bo
from blenderobj_eval.networks import dino

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def cases(dataset_root):
    return bo.open_dataset(dataset_root)[:1]


@pytest.mark.network
def test_similarity_matches_transformers_with_real_weights(cases):
    weights, _ = dino.find_weights(None)
    processor = transformers.AutoImageProcessor.from_pretrained(dino.HUB_ID)
    model = transformers.AutoModel.from_pretrained(weights.location).eval()
    resize_options = {"do_center_crop": False, "size": {"height": 224, "width": 294}}

    @torch.no_grad()
    def compute_embeddings(clip):
        inputs = processor(list(clip.frames()), return_tensors="pt", **resize_options)
        return model(**inputs).pooler_output

    expected_similarities = torch.cosine_similarity(
        compute_embeddings(cases[0].source), compute_embeddings(cases[0].target)
    )
    result = bo.evaluate(cases, lambda case: case.source.frames(), metrics="dino")
    assert result.means() == pytest.approx({"dino": float(expected_similarities.mean())}, abs=2e-3)
    assert len(result.header.protocol.settings["dino"]["weights"]) == 64
    ground_truth_result = bo.evaluate(
        cases, lambda case: case.target.frames(), metrics="dino", dino_weights=weights.location
    )
    assert np.isclose(ground_truth_result.means()["dino"], 1)


def test_evaluate_raises_if_dino_weights_directory_lacks_config_json(cases, tmp_path):
    with pytest.raises(bo.BlenderObjError, match=r"has no config\.json"):
        bo.evaluate(cases, lambda case: case.source.frames(), metrics="dino", dino_weights=tmp_path)
