"""The policies that the planner consults, one in each file."""
