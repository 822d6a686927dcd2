"""Hosts, the mesh of devices, and the rules that put named axes on it."""
