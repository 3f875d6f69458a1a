import mmap

import numpy as np

from camshaft.workers.memory import give_back, lazy_zeros


def test_only_pages_that_lie_wholly_in_retired_blocks_are_given_back():
    page = mmap.PAGESIZE
    array = lazy_zeros((8, 3 * page // 2), np.uint8, huge_pages=True)
    array[:] = 1
    give_back(array, [6, 2, 1], 3 * page // 2)
    assert np.flatnonzero(array.reshape(-1, page).max(axis=1) == 0).tolist() == [2, 3, 9]
