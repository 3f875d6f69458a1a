"""The worker's main loop: load the model, then answer steps until the engine core exits."""

import gc
import logging
import sys
import threading
from collections import deque

import msgspec

from camshaft.errors import ConfigError
from camshaft.protocol.links import WorkerLinks
from camshaft.protocol.messages import CompileGrammar, SetEos, Start
from camshaft.protocol.ring import RingReader, RingWriter
from camshaft.protocol.signals import map_signals
from camshaft.protocol.steps import DropAdapter, FromWorker, LoadAdapter, Step
from camshaft.workers.ranks.communicator import Communicator
from camshaft.workers.running.generation import GenerationRunner
from camshaft.workers.running.pooling import EncoderRunner, PoolingRunner
from camshaft.workers.running.runner import Runner, RunningStep


def serve(argument: str) -> None:
    links = msgspec.json.decode(argument, type=WorkerLinks)
    reader = RingReader(links.steps)
    lock = threading.Lock()
    decode = msgspec.msgpack.Decoder(
        Step | SetEos | CompileGrammar | LoadAdapter | DropAdapter
    ).decode
    writer = links.results and RingWriter(links.results)
    encode = msgspec.msgpack.Encoder().encode

    def answer(message: FromWorker) -> None:
        if writer:  # every rank computes the same result, so only rank 0 sends it
            with lock:  # other threads compile grammars and load adapters
                writer.send_and_wait(encode(message))

    [first_message] = reader.wait_and_receive()
    start = msgspec.msgpack.decode(first_message, type=Start)
    if links.rank:
        logging.disable(logging.WARNING)  # rank 0 logs the same warnings
    try:
        runner = create_runner(
            start, map_signals(links.signals), _create_communicator(start, links)
        )
    except MemoryError as error:
        raise ConfigError(
            f"Memory ran out while the model was loaded: {str(error) or 'none is left'}. Lower "
            "max_model_len, max_num_seqs, max_num_batched_tokens or kv_cache_memory_bytes, or "
            "raise the process's limit (ulimit -v)."
        ) from None
    if runner.disk:
        runner.disk.start(links)
        runner.backend.communicator.minimum(0)  # a barrier: the first requests need all ranks' keys
    gc.freeze()  # a full collection of all imported objects would stall the streams
    sys.setswitchinterval(0.0005)  # a step must not wait long for a thread that reads a grammar
    answer(runner.ready)

    inbox: deque[Step | LoadAdapter | DropAdapter] = deque()
    running: deque[RunningStep] = deque()

    def answer_finished_steps() -> None:
        while running and running[0].launched.is_done():
            answer(runner.collect(running.popleft()))

    runner.backend.while_waiting = answer_finished_steps
    while True:
        # A GPU computes asynchronously, so its next step is launched before the last is collected.
        if running and (not runner.can_run_ahead_of(running[-1]) or running[0].launched.is_done()):
            answer(runner.collect(running.popleft()))
        elif inbox:
            if isinstance(order := inbox.popleft(), Step):
                running.append(runner.launch(order))
            else:
                runner.adapters.obey(order, answer)
        else:
            for message in map(decode, reader.receive() if running else reader.wait_and_receive()):
                if isinstance(message, CompileGrammar):
                    runner.grammars.compile_in_background(message, answer)
                elif isinstance(message, SetEos):
                    start.eos_token_ids = message.token_ids
                else:
                    inbox.append(message)


def create_runner(start: Start, signals: memoryview, communicator: Communicator) -> Runner:
    if start.model.shape.is_encoder:
        return EncoderRunner(start, signals, communicator)
    if start.model.shape.pooler:
        return PoolingRunner(start, signals, communicator)
    return GenerationRunner(start, signals, communicator)


def _create_communicator(start: Start, links: WorkerLinks) -> Communicator:
    if start.config.tensor_parallel_size == 1:
        return Communicator()
    from camshaft.workers.ranks.distributed import DistributedCommunicator

    return DistributedCommunicator(links, start.config)
