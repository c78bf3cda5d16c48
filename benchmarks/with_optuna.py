"""A search in Optuna over eager PyTorch, on every core: of a grid, or by TPE."""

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

from benchmarks.studies import Data, Labelled, Pick, Range, Study
from benchmarks.with_torch import Network

_UNSET = {"temperature": 4.0, "weight": 1.0, "weight_decay": 0.0, "b2": 0.999}


def search(study: Study, data: Data) -> Pick:
    """A process of one thread on each core, which is how Optuna advises to fill a machine."""
    torch.set_num_threads(1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)])  # It imports much on first use.
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        search, fork = _open(study, Path(folder)), multiprocessing.get_context("fork")
        workers = [
            fork.Process(target=_work, args=(study, data, Path(folder), number))
            for number in range(joblib.cpu_count())
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        if any(worker.exitcode for worker in workers):
            raise RuntimeError("One of Optuna's workers failed.")
        seconds, best = time.perf_counter() - start, search.best_trial
        steps = sum(trial.last_step or 0 for trial in search.trials)
        network = _network(study, best.params)
        network.load_state_dict(torch.load(Path(folder, f"{best.number}.pt"), weights_only=True))
    return Pick(seconds, steps, best.values[0], _accuracy(network, _tensors(data.test)))


def _rungs(study: Study) -> list[int]:
    """As kdjax has them, for 64 samples or for a grid of 81."""
    count = 2 if study.samples else 3
    return [max(1, study.steps // 3**count) * 3**power for power in range(count)]


def _open(study: Study, folder: Path, worker: int = 0) -> optuna.Study:
    sampler: optuna.samplers.BaseSampler
    if study.samples:  # Workers with one seed would begin with the same points.
        sampler = optuna.samplers.TPESampler(seed=1000 * study.seed + worker)
    else:
        sampler = optuna.samplers.GridSampler(study.grid, seed=0)
    return optuna.create_study(
        study_name="search",
        storage=JournalStorage(JournalFileBackend(str(folder / "journal"))),
        sampler=sampler,
        pruner=optuna.pruners.SuccessiveHalvingPruner(_rungs(study)[0], reduction_factor=3),
        direction="maximize",
        load_if_exists=True,
    )


def _work(study: Study, data: Data, folder: Path, worker: int) -> None:
    (x, y), held = _tensors(data.train), _tensors(data.validation)
    probs, size = torch.tensor(data.probs), study.work.batch_size
    rungs = _rungs(study)

    def objective(trial: optuna.Trial) -> float:
        setting = _UNSET | {name: _suggest(trial, name, one) for name, one in study.grid.items()}
        torch.manual_seed(study.seed)
        network, temperature = _network(study, setting), setting["temperature"]
        optimizer = torch.optim.AdamW(
            network.parameters(),
            setting["learning_rate"],
            betas=(0.9, setting["b2"]),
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

    search = _open(study, folder, worker)
    # A grid stops by itself. Running trials count, so that no more than the samples begin.
    enough = [optuna.study.MaxTrialsCallback(study.samples, None)] if study.samples else []
    search.optimize(objective, callbacks=enough)


def _suggest(trial: optuna.Trial, name: str, values: Range | list[float]) -> float:
    if isinstance(values, Range):
        return trial.suggest_float(name, values.low, values.high, log=values.log)
    return trial.suggest_categorical(name, values)


def _network(study: Study, setting: dict[str, float]) -> Network:
    work = study.work._replace(hidden=int(setting.get("hidden", study.work.hidden)))
    return Network(work, setting.get("dropout", 0.0))


def _tensors(part: Labelled) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(part[0]), torch.tensor(part[1])


def _accuracy(network: Network, rows: tuple[torch.Tensor, torch.Tensor]) -> float:
    with torch.no_grad():
        picks = network.eval()(rows[0]).argmax(1)
    network.train()
    return (picks == rows[1]).float().mean().item()
