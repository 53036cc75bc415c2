"""A pytest plugin that runs the training engine's kernels on 64-bit Arm, under QEMU.

    python -m pytest -p tests.support.neon tests/native/test_kernels.py -k "not lanes"

Python stays on this machine. Each call sends its arguments, with the arrays that they point into,
to a process under QEMU, and copies back what that has changed. A step cannot be replayed this way.
"""

import ctypes
import functools
import subprocess
import weakref

import numpy as np
import pytest
from numpy.lib.array_utils import byte_bounds

from nplayers.kernels import engine
from nplayers.kernels.compiled import calling
from nplayers.native import building
from tests.support.c_programs import STRICT, shell

_ARGUMENTS, _ALIGNMENT = 16, 64
# It follows the engine's source. An image starts with the arguments, and `places` are its pointers.
_SERVER = r"""
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#ifndef __ARM_NEON
#error "this would test no NEON"
#endif

int main(void)
{
    struct { char name[64]; isize threads, bytes, places; } asked;
    while (fread(&asked, sizeof asked, 1, stdin)) {
        isize *image = aligned_alloc(64, asked.bytes), place;
        if (!fread(image, asked.bytes, 1, stdin)) return 1;
        for (isize i = 0; i < asked.places && fread(&place, sizeof place, 1, stdin); i++)
            image[place] += (isize)image;
        recorded_call one = {(any_kernel *)dlsym(dlopen(NULL, RTLD_NOW), asked.name), {0}};
        memcpy(one.a, image, sizeof one.a);
        resources call = {.threads = asked.threads};
        while (!replay(&call, &one, 0, 1)) {
            call.memory = aligned_alloc(64, 4 * (call.size = call.needed));
            memset(call.memory, 0xff, 4 * call.size); /* NaN */
        }
        fwrite(image, asked.bytes, 1, stdout);
        fflush(stdout);
        free(call.memory);
        free(image);
    }
}
"""


class EmulatedLibrary:
    """Stands for the library that `engine` loads."""

    def __init__(self, server):
        self._server, self._arrays = server, weakref.WeakValueDictionary()

    def vector_lanes(self):
        return 4

    def noting(self, pointer_to, array):
        """Keep track of the memory that a kernel may be given."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        self._arrays[id(owner)] = owner
        return pointer_to(array)

    def __getattr__(self, name):
        return functools.partial(self._call, name)

    def _call(self, name, resources, *arguments):
        image, places, sent = bytearray(8 * _ARGUMENTS), [], {}
        bounds = [byte_bounds(array) for array in self._arrays.values()]

        def append(address, size):
            """The offset of a copy, which is aligned as the original is."""
            image.extend(bytes((address - len(image)) % _ALIGNMENT))
            image.extend(ctypes.string_at(address, size))
            return len(image) - size

        def put(at, word, is_offset=False):
            """A word that lies within one of the arrays is a pointer."""
            if within := [(low, high) for low, high in bounds if low <= word < high]:
                low, high = region = max(within, key=lambda each: each[1] - each[0])
                sent[region] = sent.get(region) or append(low, high - low)
                word, is_offset = sent[region] + word - low, True
            places.extend([at // 8] * is_offset)
            image[at : at + 8] = word.to_bytes(8, "little", signed=True)

        for number, given in enumerate(arguments):
            given = getattr(given, "_obj", given)  # What `byref` refers to.
            if isinstance(given, ctypes.Structure | ctypes.Array):
                start = append(ctypes.addressof(given), size := ctypes.sizeof(given))
                put(8 * number, start, is_offset=True)
                for at in range(start, start + size - 7, 8):
                    put(at, int.from_bytes(image[at : at + 8], "little", signed=True))
            else:
                put(8 * number, getattr(given, "value", given) or 0)
        image.extend(bytes(-len(image) % _ALIGNMENT))
        sizes = np.int64([resources._obj.threads, len(image), len(places)]).tobytes()
        head = name.encode().ljust(64, b"\0") + sizes
        self._server.stdin.write(head + image + np.int64(places).tobytes())
        self._server.stdin.flush()
        found = self._server.stdout.read(len(image))
        if len(found) < len(image):
            pytest.exit(f"{name} has crashed under QEMU", 1)
        for (low, high), start in sent.items():
            if (after := found[start : start + high - low]) != image[start : start + high - low]:
                ctypes.memmove(low, after, len(after))


@pytest.fixture(scope="session", autouse=True)
def emulated_engine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("neon")
    (folder / "server.c").write_text(building.training_source() + _SERVER, "utf-8")
    flags = [*(flag for flag in building._FLAGS if flag != "-shared"), *STRICT, "-rdynamic"]
    shell(folder, "aarch64-linux-gnu-gcc", *flags, "server.c", "-o", "server", "-lm")
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", folder / "server"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        library = EmulatedLibrary(server)
        patch.setattr(engine, "_load", lambda quiet=False: library)
        patch.setattr(calling, "pointer_to", functools.partial(library.noting, calling.pointer_to))
        yield
