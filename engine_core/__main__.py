from camshaft.system.children import run_as_child


def main(argument: str) -> None:
    # Nothing is imported before the lifeline is watched, and the workers start before the rest.
    from camshaft.engine_core.worker_group import WorkerGroup

    size, endpoint = argument.split(maxsplit=1)
    workers = WorkerGroup(int(size))
    from camshaft.engine_core.loop import serve

    serve(endpoint, workers)


if __name__ == "__main__":
    run_as_child("engine core", main)
