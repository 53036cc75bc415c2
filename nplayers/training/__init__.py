"""Training and evaluation: `fit`, checkpoints, whole runs, sweeps and data parallelism."""

from .checkpoint import Checkpoint, load_checkpoint, read_checkpoint, save_checkpoint
from .detector import fit_detector
from .evaluation import evaluate
from .fitting import fit
from .metrics.anomalies import AnomalyEvaluation
from .metrics.scores import (
    Evaluation,
    MultilabelEvaluation,
    RegressionEvaluation,
    SegmentationEvaluation,
)
from .parallel import Group, mpi_group
from .report import Epoch, History
from .run import run_experiment
from .settings import Settings
from .sweep import BestTrial, Search, run_sweep

__all__ = [
    "AnomalyEvaluation",
    "BestTrial",
    "Checkpoint",
    "Epoch",
    "Evaluation",
    "Group",
    "History",
    "MultilabelEvaluation",
    "RegressionEvaluation",
    "Search",
    "SegmentationEvaluation",
    "Settings",
    "evaluate",
    "fit",
    "fit_detector",
    "load_checkpoint",
    "mpi_group",
    "read_checkpoint",
    "run_experiment",
    "run_sweep",
    "save_checkpoint",
]
