"""The model, written once against `backends.interface.Ops`. `camshaft.families` shapes it."""
