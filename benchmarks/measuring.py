"""One timing of one contender, in a process of its own."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import numpy as np
import psutil

from benchmarks.cases import MAIN, WIDE
from benchmarks.commands import peak_gb
from benchmarks.comparisons import CASES as COMPARISONS

CASES = MAIN | WIDE | COMPARISONS


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_gb: float
    added_gb: float
    """The peak, less what the process held once the model was loaded."""
    answer: np.ndarray


def timed(case: str, contender: str) -> Timing:
    """The process is forked from a server that has imported the cases, and has run nothing."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(1, context) as process:
        return process.submit(_measure, case, contender).result()


def _measure(case: str, contender: str) -> Timing:
    work = CASES[case].prepare(CASES[case].model, contender)
    loaded, began = psutil.Process().memory_info().rss, time.perf_counter()
    answer = np.ravel(work())
    seconds, peak = time.perf_counter() - began, peak_gb(resource.getrusage(resource.RUSAGE_SELF))
    return Timing(seconds, peak, peak - loaded / 1e9, answer)
