"""Recording the kernel calls of a step once, and replaying them.

`placeholder.py` has the arrays without values on which a step is recorded, `recorder.py` lists
what is done with them, and `player.py` gives that list its memory and runs it on the CPU. The
files named `gpu_*` do the same for a GPU.
"""
