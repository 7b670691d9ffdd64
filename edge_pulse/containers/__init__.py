"""Splits files into their tensor data and the rest, and joins them again. See docs/guides/files.md.

Only a publisher parses containers. A device needs `layout` alone.
"""
