"""Folders of files, be they images or recordings: their splits, and where their labels are.

A `folder` has its classes in its `layout`, or in a table of `labels`.
"""
