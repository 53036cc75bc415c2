"""Sheets, signals and recordings: CSV, TSV, .xlsx, and the time-series archives' formats."""
