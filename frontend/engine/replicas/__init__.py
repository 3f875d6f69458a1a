"""Several engines for one model, behind one frontend: `--data-parallel-size`."""
