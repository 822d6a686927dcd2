"""Saves and restores a run's state.

Each array is cut into *pieces*, as its sharding cuts it, and each piece is owned by one process.
A process's pieces make a *part*, and all the parts of a step make a checkpoint. A part is the same
on every *level* (memory, disk, shared), so a checkpoint can be put together from any mix of them.
"""
