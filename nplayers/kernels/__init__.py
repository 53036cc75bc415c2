"""Arrays in, arrays out: the tiled, threaded kernels under the layers and the runtime."""

from .buffers import release_buffers
from .threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "release_buffers", "set_num_threads"]
