"""Reading a printed command as this system does."""

import json
import subprocess
import sys


def words_of(line):
    """The arguments that a program gets when `line` is typed: into cmd.exe, or into sh."""
    echo = f'"{sys.executable}" -S -c "import json, sys; print(json.dumps(sys.argv[1:]))" {line}'
    return json.loads(subprocess.run(echo, shell=True, capture_output=True, check=True).stdout)
