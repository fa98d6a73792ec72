"""Decide in which process the metrics' networks run, and start the inference servers."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle

from ..execution import devices
from ..execution.executor import ExecutionConfig
from ..metrics.batching import SessionFactory
from ..metrics.definition import MetricSetup
from ..networks.device import is_cuda_initialized
from ..networks.inference import PairNetwork, open_local_session
from ..networks.server import start_server
from .metric_selection import MetricSpec, load_metric
from .plan import ScoringPlan


@dataclass(frozen=True)
class NetworkPlacement:
    """The inference sessions through which scoring tasks call the metrics' networks."""

    session_factories: Iterator[SessionFactory]  # an infinite cycle, with one item for each task
    is_in_workers: bool  # True if the workers run the networks without an inference server


def _load_network(spec: MetricSpec, setup: MetricSetup, device: str) -> PairNetwork:
    load_network = load_metric(spec).load_network
    assert load_network
    return load_network(setup, device)


@contextmanager
def start_networks(
    plan: ScoringPlan, device: str, execution_config: ExecutionConfig, uses_threads: bool
) -> Iterator[NetworkPlacement]:
    """Start the servers that `plan` needs, and stop them on exit.

    Worker processes share one server for each GPU; on the CPU and on Ray, each worker loads the
    networks. Threads of the caller's process share one server, unless that process already uses a
    GPU. No server is started for one worker, for an unpicklable network loader, or without Unix
    sockets.

    Args:
        plan: The metrics to score.
        device: The value of --device.
        execution_config: The number of workers, and the address of the Ray cluster.
        uses_threads: Whether the tasks run in threads of this process, concurrently with the user's model.
    """
    network_loader_by_metric = {}
    are_loaders_picklable = True
    for spec, metric in zip(plan.metric_specs, plan.metrics, strict=True):
        if metric.uses_network:
            network_loader_by_metric[metric.name] = partial(
                _load_network, spec, plan.setups[metric.name]
            )
            are_loaders_picklable &= isinstance(spec, str)

    gpu_ids = devices.list_worker_gpus(device) if network_loader_by_metric else []
    server_environments: list[dict[str, str]] = []
    # A training job may hold all of the GPU's memory, or hold the GPU in exclusive mode.
    is_gpu_in_use = uses_threads and device != "cpu" and is_cuda_initialized()
    can_use_server = are_loaders_picklable and os.name == "posix" and not is_gpu_in_use
    if network_loader_by_metric and can_use_server and execution_config.worker_count != 1:
        if uses_threads:
            thread_count = 1 if gpu_ids else devices.get_core_count()
            server_environments = [devices.build_thread_and_malloc_environment(thread_count)]
        elif gpu_ids and execution_config.ray_address is None:
            server_count = min(len(gpu_ids), execution_config.worker_count or len(gpu_ids))
            server_environments = [
                gpu_environment | devices.build_thread_and_malloc_environment(thread_count=1)
                for gpu_environment in devices.build_worker_environments(server_count, gpu_ids)
            ]

    with ExitStack() as stack:
        session_factories = [
            stack.enter_context(start_server(network_loader_by_metric, device, environment))
            for environment in server_environments
        ]
        if session_factories:
            yield NetworkPlacement(cycle(session_factories), is_in_workers=False)
        else:
            open_session = partial(open_local_session, network_loader_by_metric, device)
            yield NetworkPlacement(
                cycle([open_session]), is_in_workers=bool(network_loader_by_metric)
            )
