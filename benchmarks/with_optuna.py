"""A grid search in Optuna over eager PyTorch, with its successive halving, on every core."""

import copy
import math
import multiprocessing
import tempfile
import time
from pathlib import Path

import joblib
import numpy as np
import optuna
import torch
from optuna.storages.journal import JournalFileBackend, JournalStorage
from torch import nn

from benchmarks.studies import Data, Labelled, Pick, Study
from benchmarks.with_torch import Network

_FIRST_RUNG = 27  # as kdjax has it for 81 settings


def search(study: Study, data: Data) -> Pick:
    """A process of one thread on each core, which is how Optuna advises to fill a machine."""
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # It imports much on first use.
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        search, fork = _open(study, Path(folder)), multiprocessing.get_context("fork")
        workers = [
            fork.Process(target=_work, args=(study, data, Path(folder)))
            for _ in range(joblib.cpu_count())
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        seconds, best = time.perf_counter() - start, search.best_trial
        steps = sum(trial.last_step or 0 for trial in search.trials)
        network = _network(study, best.params)
        network.load_state_dict(torch.load(Path(folder, f"{best.number}.pt"), weights_only=True))
    return Pick(seconds, steps, best.values[0], _accuracy(network, _tensors(data.test)))


def _open(study: Study, folder: Path) -> optuna.Study:
    least = max(1, study.steps // _FIRST_RUNG)
    return optuna.create_study(
        study_name="grid",
        storage=JournalStorage(JournalFileBackend(str(folder / "journal"))),
        sampler=optuna.samplers.GridSampler(study.grid, seed=0),
        pruner=optuna.pruners.SuccessiveHalvingPruner(least, reduction_factor=3),
        direction="maximize",
        load_if_exists=True,
    )


def _work(study: Study, data: Data, folder: Path) -> None:
    (x, y), held = _tensors(data.train), _tensors(data.validation)
    probs, size = torch.tensor(data.probs), study.work.batch_size
    rungs = {max(1, study.steps // _FIRST_RUNG) * 3**power for power in range(3)}

    def objective(trial: optuna.Trial) -> float:
        chosen = {name: trial.suggest_categorical(name, one) for name, one in study.grid.items()}
        setting = {"temperature": 4.0, "weight": 1.0, "weight_decay": 0.0} | chosen
        torch.manual_seed(0)
        network, temperature = _network(study, setting), setting["temperature"]
        optimizer = torch.optim.AdamW(
            network.parameters(),
            setting["learning_rate"],
            weight_decay=setting["weight_decay"],
            fused=True,
        )
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, study.steps)
        soft = nn.functional.normalize(probs ** (1 / temperature), p=1)
        epoch = math.ceil(len(y) / size)
        interval = epoch * math.ceil(study.steps / epoch / 100)
        epochs = (torch.randperm(len(y)).split(size) for _ in range(study.steps))
        batches, best = (rows for batches in epochs for rows in batches), -np.inf
        for step, rows in zip(range(1, study.steps + 1), batches, strict=False):
            logits = network(x[rows])
            distilled = nn.functional.cross_entropy(logits / temperature, soft[rows])
            loss = nn.functional.cross_entropy(logits, y[rows])
            optimizer.zero_grad()
            (loss + setting["weight"] * temperature**2 * distilled).backward()
            nn.utils.clip_grad_norm_(network.parameters(), 5, foreach=True)
            optimizer.step()
            schedule.step()
            if step % interval == 0 or step in (*rungs, study.steps):
                if (accuracy := _accuracy(network, held)) >= best:
                    best, weights = accuracy, copy.deepcopy(network.state_dict())
                if step in (*rungs, study.steps):
                    trial.report(best, step)
                if step in rungs and trial.should_prune():
                    raise optuna.TrialPruned
        torch.save(weights, folder / f"{trial.number}.pt")
        return best

    _open(study, folder).optimize(objective)


def _network(study: Study, setting: dict[str, float]) -> Network:
    return Network(study.work._replace(hidden=int(setting.get("hidden", study.work.hidden))))


def _tensors(part: Labelled) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(part[0]), torch.tensor(part[1])


def _accuracy(network: Network, rows: tuple[torch.Tensor, torch.Tensor]) -> float:
    with torch.no_grad():
        return (network(rows[0]).argmax(1) == rows[1]).float().mean().item()
