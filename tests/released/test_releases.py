"""What a release offered still works, and what it wrote still opens. surface.py records one."""

import json
import pickle
import shutil
from pathlib import Path

import pytest

from camshaft import connect
from tests.released import surface
from tests.support.processes import CAMSHAFT, run

RELEASES = [path.parent for path in sorted(Path(__file__).parent.glob("*/surface.txt"))]
assert RELEASES
pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)

# They differ from one run to the next.
_VARYING = {"id", "request_id", "created", "queue_seconds", "first_token_seconds", "total_seconds"}


@pytest.fixture(scope="module")
def todays_surface(scripted_server, agent_server, embedder, reranker):
    return surface.describe(scripted_server, agent_server, embedder, reranker)


def test_no_name_parameter_flag_route_field_or_metric_is_lost(release, todays_surface):
    released = (release / "surface.txt").read_text().splitlines()
    assert sorted(set(released) - todays_surface) == []


def test_pickled_parameters_and_results_load_and_equal_new_ones(release, scripted_server):
    released = pickle.loads((release / "objects.pickle").read_bytes())
    with connect(scripted_server.name) as llm:
        assert released == surface.make_objects(llm)[: len(released)]


def test_batch_output_resumes_and_is_written_alike(release, scripted_server, tmp_path):
    recorded = (release / "batch_output.jsonl").read_text()
    command = [CAMSHAFT, "run-batch", "--name", scripted_server.name]
    command += ["-i", release / "batch_input.jsonl", "-o"]
    whole = shutil.copy(release / "batch_output.jsonl", tmp_path)
    assert "done earlier: 4" in run(*command, whole).stderr and Path(whole).read_text() == recorded
    pairs = zip(recorded.splitlines(), run(*command, "-").stdout.splitlines(), strict=True)
    for old, new in pairs:
        assert_still_holds(json.loads(old), json.loads(new))


def assert_still_holds(old, new):
    """`new` may have more fields."""
    if isinstance(old, dict):
        assert old.keys() <= new.keys()
        for name in old.keys() - _VARYING:
            assert_still_holds(old[name], new[name])
    elif isinstance(old, list):
        for pair in zip(old, new, strict=True):
            assert_still_holds(*pair)
    else:
        assert old == new
