"""Arrays in, arrays out: the tiled, threaded kernels under the layers and the runtime."""

from . import compiled as compiled
from . import cuda as cuda
from .buffers import release_buffers
from .engine import get_engine, set_engine
from .threads import get_num_threads, set_num_threads

__all__ = ["get_engine", "get_num_threads", "release_buffers", "set_engine", "set_num_threads"]
