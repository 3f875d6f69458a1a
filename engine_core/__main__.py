from camshaft.children import run_as_child


def main(endpoint: str) -> None:
    from camshaft.engine_core.loop import serve  # not before the lifeline is watched

    serve(endpoint)


if __name__ == "__main__":
    run_as_child("engine core", main)
