"""PyTorch at its best: fused AdamW, in a single-thread process a core, or on the GPU."""

import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from ncps.torch import CfCCell, LTCCell
from ncps.wirings import FullyConnected

from speed.workloads import FEATURES, Data, Workload, fresh_processes, peak_megabytes

_OWN = {"gru": torch.nn.GRU, "lstm": torch.nn.LSTM}
_worker: dict[str, Any] = {}


class Network(torch.nn.Module):
    """ncps's CfC or LTC, or PyTorch's own GRU or LSTM, with a readout."""

    def __init__(self, particle: dict[str, Any]) -> None:
        super().__init__()
        width, cell = particle["hidden_size"], particle.get("cell")
        if cell in _OWN:
            self.cell = _OWN[cell](FEATURES, width, batch_first=True)
        elif cell == "ltc":  # As `ncps.torch.LTC` builds it.
            self.cell = LTCCell(FullyConnected(width), FEATURES, implicit_param_constraints=True)
        else:
            self.cell = CfCCell(
                FEATURES,
                width,
                backbone_units=width,
                backbone_layers=particle["backbone_depth"],
                backbone_dropout=particle["dropout"],
            )
        self.readout = torch.nn.Linear(width, 1)

    def states(self, data: Data) -> torch.Tensor:
        if isinstance(self.cell, torch.nn.RNNBase):
            return self.cell(data.x)[0]
        # ncps's own layers mishandle a batch of time gaps, so this steps their cells itself.
        h, states = data.x.new_zeros(len(data.x), self.readout.in_features), []
        for x, dt in zip(data.x.unbind(1), data.dt[..., None].unbind(1), strict=True):
            output, h = self.cell(x, h, dt)
            states.append(output)
        return torch.stack(states, 1)

    def forward(self, data: Data) -> torch.Tensor:
        """The mean squared error."""
        errors = (self.readout(self.states(data)) - data.y)[..., 0] ** 2
        return (
            errors.mean()
            if data.weight is None
            else (errors * data.weight).sum() / data.weight.sum()
        )


def prepare(train: Data, validation: Data, accelerator: bool) -> None:
    """Sets a worker process up."""
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("high" if accelerator else "highest")  # As JAX's default.
    device = _worker["device"] = "cuda" if accelerator else "cpu"
    for name, data in {"train": train, "validation": validation}.items():
        _worker[name] = Data(*(a if a is None else torch.tensor(a, device=device) for a in data))


def epochs(particle: dict[str, Any], count: int) -> Iterator[float]:
    """Trains one network, giving its validation loss after each epoch."""
    torch.manual_seed(0)
    train, network = _worker["train"], Network(particle).to(_worker["device"])
    optimizer = torch.optim.AdamW(
        network.parameters(), particle["learning_rate"], weight_decay=1e-4, fused=True
    )
    for _ in range(count):
        network.train()
        order = torch.randperm(len(train.x), device=_worker["device"])
        for batch in order.split(particle["batch_size"]):
            optimizer.zero_grad()
            network(Data(*(a if a is None else a[batch] for a in train))).backward()
            torch.nn.utils.clip_grad_norm_(
                network.parameters(), particle["gradient_clip"], foreach=True
            )
            optimizer.step()
        with torch.no_grad():
            loss = network.eval()(_worker["validation"]).item()
        yield loss


def _wait(_: int) -> int:
    """Gives the other workers time to take a task, after loading what PyTorch loads lazily."""
    torch.optim.AdamW([torch.zeros(1, device=_worker["device"], requires_grad=True)])
    time.sleep(0.2)
    return os.getpid()


def _train_one(particle: dict[str, Any], count: int) -> tuple[float, int, float]:
    *_, loss = epochs(particle, count)
    on_gpu = _worker["device"] == "cuda"
    return (
        loss,
        os.getpid(),
        torch.cuda.max_memory_allocated() / 1e6 if on_gpu else peak_megabytes(),
    )


def ncps(workload: Workload, machine: dict[str, Any]) -> dict[str, Any]:
    # The slowest first, so that no core is left with a long one at the end.
    particles = sorted(workload.particles(), key=_rough_cost, reverse=True)
    workers = 1 if machine["accelerator"] else machine["cores"]
    arguments = (*workload.data(), machine["accelerator"])
    peaks = {}
    with fresh_processes(workers, initializer=prepare, initargs=arguments) as pool:
        while len(set(pool.map(_wait, range(workers)))) < workers:
            pass  # Starting the processes and importing PyTorch are not part of the time.

        def train_all() -> list[float]:
            results = list(pool.map(_train_one, particles, [workload.epochs] * len(particles)))
            peaks.update({process: peak for _, process, peak in results})
            return [loss for loss, _, _ in results]

        figures = workload.time(train_all, compiles=False)
    return figures | {"programs": 0, "padding": 1.0, "megabytes": sum(peaks.values())}


def _rough_cost(particle: dict[str, Any]) -> float:
    layers = particle.get("backbone_depth", 0) + 4
    return layers * (particle["hidden_size"] ** 2 + 5e5 / particle["batch_size"])
