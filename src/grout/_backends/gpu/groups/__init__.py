"""Runs a loop with a group of threads for each sequence: part of a warp, a warp, or a block."""
