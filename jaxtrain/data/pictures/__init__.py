"""Finds, decodes and resizes the pictures that records hold."""
