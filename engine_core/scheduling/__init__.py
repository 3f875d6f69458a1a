"""Decides which requests run in each step. It does no I/O and reads no clock."""
