"""Test that the fingerprint of a user metric changes if and only if its definition changes."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest

from blenderobj_eval.metrics.code_fingerprint import compute_fingerprint

METRIC_SOURCE_TEMPLATES = [
    "metric = lambda a, b: (a - b).mean() * {}",
    "def metric(a, b, power={}): return (a - b) ** power",
    "SCALE = {}\ndef metric(a, b): return SCALE * a",
    "CONFIG = {{'scale': [{}]}}\nmetric = lambda a, b: CONFIG['scale'][0]",
    "def helper(a): return a + {}\ndef metric(a, b): return sum(helper(each) for each in a)",
    "def make(scale): return lambda a, b: scale\nmetric = make({})",
    "import functools\nmetric = functools.partial(lambda a, b, k: k, k={})",
    "import numpy\nWEIGHTS = numpy.full(3, {})\nmetric = lambda a, b: a @ WEIGHTS",
    "import numpy\nreduce = [None, numpy.min, numpy.max][{}]\nmetric = lambda a, b: reduce(a)",
    "class Metric:\n def __call__(self, a, b): return {}\nmetric = Metric()",
    "class Metric:\n def run(self, a, b): return self.k\nm = Metric(); m.k = {}\nmetric = m.run",
    "import functools\n@functools.cache\ndef helper(): return {}\nmetric = lambda a, b: helper()",
    "def metric(a, b): return metric(a, 0) if b in {{'x', 'y', 'z'}} else {}",
    "metric = lambda a, b: a.mean(axis=[0, None, 1][0], keepdims=None if {} == 1 else 2)",
    "class M:\n def __init__(self, k): self._k = k\n def __call__(self, a, b): return self._k\nmetric = M({})",
    "class M:\n __slots__ = 'k',\nm = M(); m.k = {}\nmetric = lambda a, b: m.k",
    "class M:\n @property\n def k(self): return {}\nm = M()\nmetric = lambda a, b: m.k",
    "import numpy\ndtype = numpy.dtype('i{}')\nmetric = lambda a, b: a.astype(dtype)",
    "import argparse\nargs = argparse.Namespace(k={})\nmetric = lambda a, b: args.k",
]


def execute_metric_source(source):
    """Execute `source` as a notebook cell, and return its global `metric`."""
    namespace = {"__name__": "__main__"}
    exec(compile(source, "<notebook cell>", "exec"), namespace)
    return namespace["metric"]


@pytest.mark.parametrize("source_template", METRIC_SOURCE_TEMPLATES)
def test_fingerprint_is_deterministic_and_changes_when_source_is_edited(source_template):
    original_fingerprint, repeated_fingerprint, edited_fingerprint = (
        compute_fingerprint(execute_metric_source(source_template.format(value)))
        for value in (1, 1, 2)
    )
    assert original_fingerprint == repeated_fingerprint != edited_fingerprint


@pytest.mark.parametrize(
    "source",
    [
        "net = None\ndef metric(a, b):\n global net\n net = net or 5\n return net",
        "nets = {}\nmetric = lambda a, b: nets.setdefault('net', object()) and 1",
        "nets = {}\ndef metric(a, b):\n nets['net'] = 5\n return nets['net']",
        "net = None\ndef load():\n global net\n net = 5\ndef metric(a, b):\n load()\n return net",
        "class M:\n net = None\n def __call__(self, a, b):\n  self.net = 5\n  return self.net\nmetric = M()",
        "calls = []\nmetric = lambda a, b: calls.append(1) or len(calls)",
    ],
)
def test_fingerprint_is_unchanged_after_metric_mutates_its_state(source):
    metric = execute_metric_source(source)
    original_fingerprint = compute_fingerprint(metric)
    assert metric(np.zeros(1), np.zeros(1))
    assert compute_fingerprint(metric) == original_fingerprint


@pytest.mark.parametrize(
    "source_template",
    [
        "import argparse\nargs = argparse.Namespace(k=1, seed={})\nmetric = lambda a, b: args.k",
        "device = 'cuda:{}'\nmetric = lambda a, b: a.to(device)",
    ],
)
def test_fingerprint_ignores_unused_attributes_and_device_names(source_template):
    assert (
        len(
            {
                compute_fingerprint(execute_metric_source(source_template.format(value)))
                for value in (1, 2)
            }
        )
        == 1
    )


@pytest.mark.parametrize(
    "source_template",
    [
        "loss = [None, torch.nn.L1Loss, torch.nn.MSELoss][{}]()\nmetric = lambda a, b: loss(a, b)",
        "weights = torch.tensor([{}, 0, 0])\nmetric = lambda a, b: a @ weights",
        "class Net(torch.nn.Module):\n def __init__(self, k):\n  super().__init__()\n"
        "  self.pool = torch.nn.AvgPool2d(k)\n def forward(self, a, b): return self.pool(a)\nmetric = Net({})",
        "@torch.no_grad()\ndef metric(a, b): return {}",
    ],
)
def test_fingerprint_changes_when_torch_module_or_tensor_is_edited(source_template):
    pytest.importorskip("torch")
    sources = ("import torch\n" + source_template.format(value) for value in (1, 1, 2))
    original_fingerprint, repeated_fingerprint, edited_fingerprint = (
        compute_fingerprint(execute_metric_source(source)) for source in sources
    )
    assert original_fingerprint == repeated_fingerprint != edited_fingerprint


def test_fingerprint_changes_when_statement_nesting_changes(tmp_path):
    fingerprints = set()
    for indentation in ("    ", "        "):
        path = tmp_path / f"metric{len(indentation)}.py"
        path.write_text(
            f"def metric(a, b):\n    for x in a:\n        b += x\n{indentation}return b\n"
        )
        fingerprints.add(compute_fingerprint(runpy.run_path(str(path))["metric"]))
    assert len(fingerprints) == 2


@pytest.mark.slow
def test_fingerprint_is_independent_of_pythonhashseed():
    script = (
        "from tests.metrics.test_code_fingerprint import *;"
        "print([compute_fingerprint(execute_metric_source(source.format(1))) "
        "for source in METRIC_SOURCE_TEMPLATES])"
    )
    distinct_outputs = {
        subprocess.check_output(
            [sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(distinct_outputs) == 1
