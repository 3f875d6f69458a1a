from camshaft.system.children import run_as_child


def main(argument: str) -> None:
    # Nothing is imported before the lifeline is watched, and the workers start before the rest.
    from camshaft.engine_core.executor import Executor

    size, endpoint = argument.split(maxsplit=1)
    executor = Executor(int(size))
    from camshaft.engine_core.loop import serve

    serve(endpoint, executor)


if __name__ == "__main__":
    run_as_child("engine core", main)
