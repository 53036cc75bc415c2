"""Recording a training step once, and replaying it.

The `replayer` decides when. It keeps a `recorded` step for each form of batch, for as long as the
step's `signature` stays the same. `kernels.replay` records and plays the calls themselves.
"""
