"""Tables and signals: CSV, TSV, .xlsx, ARFF, data frames and time-series archives.

`reading` finds the files of each split. A file's `rows` under their `headers` make a `sheet`, whose
`columns` get their roles, and whose `cells` give inputs and `labels`; or they are `signals`. The
`schema` records what was chosen, so that a new file, or one of the `frames`, is read alike.
"""
