"""Define example network metrics, which an inference server imports as `module:NAME`."""

import os
import signal

import torch

import blenderobj_eval as bo


def compute_mae(prediction, reference):
    return (prediction.double() - reference).abs().mean((1, 2, 3))


def get_process_id(prediction, reference):
    return torch.full([len(prediction)], os.getpid())


def is_full_precision(prediction, reference):
    """Return, for each frame, whether mkldnn's float32 convolution precision is "ieee"."""
    return torch.full([len(prediction)], torch.backends.mkldnn.conv.fp32_precision == "ieee")


def raise_key_error(prediction, reference):
    raise KeyError("no such layer")


def kill_process(prediction, reference):
    print("fatal driver error", flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


def create_metric(name, function, **options):
    return bo.Metric(name, function, higher_is_better=False, network=True, **options)


MAE_METRIC = create_metric("mae", compute_mae)
PROCESS_ID_METRIC = create_metric("process_id", get_process_id)
FULL_PRECISION_METRIC = create_metric("full_precision", is_full_precision)
RAISING_METRIC = create_metric("raising", raise_key_error)
CRASHING_METRIC = create_metric("crashing", kill_process)
