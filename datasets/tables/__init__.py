"""Sheets, signals and recordings: CSV, TSV, .xlsx, and the time-series archives' formats.

`reading` finds the `files` of each split and parses each as `labelled`: its `rows` make a `sheet`,
whose `columns` give `numerals` and `labels`, or they are `signals`. The `schema` records what was
chosen, so that `unlabelled` reads a new file in the same way.
"""
