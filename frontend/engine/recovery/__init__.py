"""Replaces processes that die or hang, and carries their requests on."""
