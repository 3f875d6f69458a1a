import asyncio
import contextlib
import weakref

import pytest

from camshaft.frontend.library.loop_thread import LoopThread


def test_freeing_a_finished_task_runs_no_callback_that_could_swallow_ctrl_c():
    tasks = []

    async def fail():
        tasks.append(asyncio.current_task())
        raise ValueError

    async def work():
        tasks.append(asyncio.current_task())
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    with contextlib.closing(LoopThread()) as loop, pytest.raises(ExceptionGroup):
        loop.call(work)
    assert [weakref.getweakrefcount(task) for task in tasks] == [0, 0]


def test_neither_does_freeing_an_async_generator():
    async def count():
        yield 1

    async def work():
        generator = count()
        assert [each async for each in generator] == [1]
        return generator

    with contextlib.closing(LoopThread()) as loop:
        assert weakref.getweakrefcount(loop.call(work)) == 0
