"""Turns the arguments of a dispatch or a combine into checked launches.

Preparing a call sends nothing, so a call that is refused leaves all ranks in step.
"""
