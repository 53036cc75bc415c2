"""Recordings: sensor logs in CSV files, and sound in WAV files.

`files` finds them and their labels. The reader in `sensors` parses each as one of the `logs`, and
that in `audio` as a `wav` file. Both cut them into `windows`, which are then split without a leak.
`unlabeled` reads a table for a trained model, with windows where it is longer than a sample.
"""
