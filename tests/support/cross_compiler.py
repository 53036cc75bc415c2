"""`CC` for Windows' Python under Wine: it hands its arguments to MinGW-w64's GCC on Linux."""

import ctypes
import shlex
import subprocess
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    command = shlex.join(["x86_64-w64-mingw32-gcc-posix", *sys.argv[1:]])
    script = f'cd "${{0%/*}}"; {command} >cc.log 2>&1; echo $? >cc.part; mv cc.part cc.status'
    Path("cc.sh").write_text(script, encoding="utf-8")
    on_linux = ctypes.CDLL("kernel32").wine_get_unix_file_name
    on_linux.restype = ctypes.c_char_p
    # Wine can start a program of Linux, but cannot wait for it.
    subprocess.run(["start.exe", "/unix", "/bin/sh", on_linux("cc.sh").decode()], check=True)
    deadline = time.monotonic() + 1500
    while not Path("cc.status").exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    sys.stdout.buffer.write(Path("cc.log").read_bytes())
    sys.exit(int(Path("cc.status").read_bytes()))
