"""Turns the arguments of a call into a cached program, and binds and runs that.

Preparing a call sends nothing, so a call that is refused leaves all ranks in step.
"""
