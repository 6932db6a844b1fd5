"""Small charts in SVG, which know nothing of records.

The same markup goes into the page, where the reader hides and shows methods, and into files.
Matplotlib would take a minute to lay out a report's hundred figures.
"""
