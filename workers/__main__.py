import gc

from camshaft.system.children import run_as_child


def main(rings: str) -> None:
    gc.set_threshold(50_000)  # importing makes many objects and little garbage
    from camshaft.workers.loop import serve  # a slow import: watch the lifeline first

    serve(rings)


if __name__ == "__main__":
    run_as_child("worker", main)
