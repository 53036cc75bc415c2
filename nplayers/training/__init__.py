"""Training and evaluation: `fit`, checkpoints, whole runs, sweeps and data parallelism."""

from nplayers.training.checkpoints import Checkpoint, load_checkpoint, read_checkpoint
from nplayers.training.evaluation import Evaluation, evaluate
from nplayers.training.experiment import run_experiment
from nplayers.training.fitting import fit
from nplayers.training.history import Epoch, History
from nplayers.training.parallel import Group, mpi_group
from nplayers.training.settings import Settings
from nplayers.training.sweep import BestTrial, Search, run_sweep

__all__ = [
    "BestTrial",
    "Checkpoint",
    "Epoch",
    "Evaluation",
    "Group",
    "History",
    "Search",
    "Settings",
    "evaluate",
    "fit",
    "load_checkpoint",
    "mpi_group",
    "read_checkpoint",
    "run_experiment",
    "run_sweep",
]
