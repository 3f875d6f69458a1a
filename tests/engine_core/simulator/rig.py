"""The real scheduler joined to the fake worker, with a record of what each request received."""

from collections import defaultdict

from msgspec.structs import replace

from camshaft.config import EngineConfig
from camshaft.engine_core.scheduling.scheduler import Scheduler
from camshaft.protocol.cache_groups import CacheGroups
from camshaft.protocol.messages import (
    NO_LOGPROBS,
    AddRequest,
    DiskCache,
    Drafting,
    Pooling,
    Ready,
    Sampling,
    Tenant,
)
from camshaft.protocol.steps import AdapterLoaded, LoadAdapter
from tests.engine_core.simulator.fake_disk import FakeDisk
from tests.engine_core.simulator.fake_worker import VOCAB, FakeWorker, generate_alone, kv_of, pool


class Rig:
    def __init__(
        self,
        blocks=1000,
        max_model_len=None,
        drafting=None,
        host_blocks=0,
        is_interruptible=False,
        groups=None,
        depth=1,
        disk=None,
        **settings,
    ):
        self.config = EngineConfig(model="fake", **{"max_slowdown": None} | settings)
        self.max_model_len = max_model_len or blocks * self.config.block_size
        self.drafting = drafting or Drafting()
        self.ready = Ready(
            *(blocks, self.max_model_len, depth, self.drafting, host_blocks, is_interruptible),
            groups=groups or CacheGroups(),
            disk=disk or DiskCache(),
        )
        self.worker = FakeWorker(self.config.block_size, self.max_model_len, self.ready.groups)
        self.disk = FakeDisk(self.worker) if disk else None
        self.now, self.crashes = 0.0, 0
        self.adapter_room = 1 << 30
        self._start_scheduler()
        self.added, self.ids, self.aborted = {}, {}, set()
        self.priorities_used = set()
        self.outputs, self.endings = defaultdict(list), {}

    def _start_scheduler(self):
        self.scheduler = Scheduler(self.config, self.ready)
        self.in_flight = self.scheduler.in_flight
        if self.disk:
            self.scheduler.disk.commit(self.disk.restart(), self.now)

    def crash(self):
        """Lose the scheduler and all KV, and send each live request again as the journal does."""
        live = sorted(self.scheduler.requests.values(), key=lambda request: request.sort_key)
        self._start_scheduler()
        self.crashes += 1
        self.worker.memory.clear()
        self.worker.adapters.clear()
        self.worker.dropped_through = 0
        for request in live:
            outputs = self.outputs[request.id]
            message = replace(
                self.added[request.id],
                priority=request.given_priority,
                has_started=bool(outputs),
                generated=[token for output in outputs for token in output.token_ids],
                scored=1 + sum(len(output.prompt_scores or ()) for output in outputs),
                queue_timeout=None,
            )
            self.receive(self.scheduler.add(message, self.now))

    def rows_spent(self):
        """Rows that the worker computed or began to, without drafts."""
        return self.worker.rows_spent

    def rows_needed(self):
        """The rows that the answers so far take when each request runs alone, with no cache."""
        delivered = {n: sum(len(o.token_ids) for o in self.outputs[n]) for n in self.added}
        return sum(
            len(self.added[number].token_ids) + max(tokens - 1, 0)
            for number, tokens in delivered.items()
            if self.outputs[number] and (tokens or self.endings.get(number) in ("stop", "length"))
        )

    def rows_once(self):
        """The rows that it takes to compute each request once, whether it was answered or not."""
        return sum(
            len(self.added[n].token_ids) + len(self.tokens(name)) for name, n in self.ids.items()
        )

    def add(
        self,
        name,
        prompt,
        max_tokens=8,
        priority=0,
        queue_timeout=None,
        tenant=(),
        pools=False,
        streams=False,
        pictures=(),
        adapter=None,
        **sampling,
    ):
        """`prompt` is a list of tokens, or a length: then it shares no prefix with any other."""
        number = self.ids[name] = len(self.ids)
        if isinstance(prompt, int):
            prompt = [VOCAB + 1 + number] * prompt
        task = Pooling() if pools else Sampling(number, max_tokens, **sampling)
        message = AddRequest(number, prompt, task, priority, queue_timeout, Tenant(*tenant))
        message.is_streamed = streams
        message.pictures = list(pictures)
        message.adapter, message.adapter_room = adapter, self.adapter_room
        self.added[number] = message
        self.priorities_used.add(priority)
        self.receive(self.scheduler.add(message, self.now))

    def abort(self, name):
        self.scheduler.abort(self.ids[name])
        if self.ids[name] not in self.endings:
            self.aborted.add(self.ids[name])

    def set_priority(self, name, priority):
        self.priorities_used.add(priority)
        self.scheduler.set_priority(self.ids[name], priority)

    def request(self, name):
        return self.scheduler.requests[self.ids[name]]

    def dispatch(self):
        """Plan one step. Returns the tokens granted, by name and in order: 0 for the tower's."""
        plan = self.scheduler.plan(self.now)
        for order in self.scheduler.adapters.take_orders():
            while self.in_flight and self.in_flight[0] is not plan:  # workers go in order
                self.complete()
            if isinstance(order, LoadAdapter):
                self.worker.adapters[order.adapter.digest] = False
            else:
                del self.worker.adapters[order.digest]
        if plan is None:
            return {}
        self.receive(self.scheduler.expire(self.now))
        names = list(self.ids)
        return {names[lease.request.id]: plan.tokens.get(lease, 0) for lease in plan.leases()}

    def complete(self):
        result = self.worker.run(self.in_flight[0].step)
        self.now += result.seconds + self.worker.tower_seconds
        self.receive(self.scheduler.commit(result))
        return result

    def finish_loading(self, has_failed=False):
        """Returns whether any adapter was being loaded."""
        loading = [digest for digest, is_done in self.worker.adapters.items() if not is_done]
        for digest in loading:
            self.worker.adapters[digest] = True
            outputs, step_id = self.scheduler.on_adapter_loaded(AdapterLoaded(digest, has_failed))
            self.receive(outputs)
            self.worker.dropped_through = step_id or self.worker.dropped_through
        return bool(loading)

    def step(self):
        """Run the next step, if need be after waiting for the disk, which also works beside it."""
        while not (granted := self.dispatch()):
            if not self.disk or not self.wait_for_disk():
                return granted
        began = self.now
        result = self.complete()
        if self.disk:
            self.now = began
            while self.now < began + result.seconds and self.move_record():
                pass
            self.now = began + result.seconds
        return granted

    def move_record(self):
        """Let the disk move one record, as the core's loop would. Returns whether it had one."""
        scheduler, disk = self.scheduler, self.disk
        scheduler.disk.end_waits(self.now)
        if transfer := scheduler.plan_transfer(self.now):
            disk.begin(transfer)
        if not disk.transfer or disk.is_stuck:
            return False
        self.now += disk.record_seconds
        if answer := disk.move_one():
            scheduler.disk.commit(answer, self.now)
        return True

    def wait_for_disk(self):
        """Returns False if nothing would ever wake the core's loop."""
        waiting = len(self.scheduler.waiting)
        if self.move_record() or len(self.scheduler.waiting) > waiting:
            return True
        if (wake_at := self.scheduler.disk.wake_at) is not None:
            self.now = wake_at + 1e-6
        return wake_at is not None

    def receive(self, outputs):
        for output in outputs:
            assert output.id not in self.endings and output.id not in self.aborted
            self.outputs[output.id].append(output)
            if output.ending:
                self.endings[output.id] = output.ending

    def tokens(self, name):
        return [token for output in self.outputs[self.ids[name]] for token in output.token_ids]

    def ending(self, name):
        return self.endings.get(self.ids[name])

    def preemptions(self, name):
        return self.request(name).stats.preemptions

    def finish(self):
        """Run to the end. Every answer must be the one it would be alone, and all must be free."""
        while self.in_flight:
            self.complete()
        while self.step() or self.finish_loading():
            pass
        for name, number in self.ids.items():
            if isinstance(self.added[number].task, Pooling):
                self._check_vector(name, self.added[number])
            else:
                self._check_answer(name, self.added[number])
        scheduler = self.scheduler
        assert (
            not scheduler.requests
            and not scheduler.holdings.leases()
            and not len(scheduler.waiting)
        )
        assert not scheduler._shares.members and not scheduler.waiting.shedding._tenants
        for blocks in (scheduler.pool, scheduler.holdings.states.pool):
            assert blocks.num_free == blocks.num_blocks

    def _check_vector(self, name, request):
        vectors = [output.vector for output in self.outputs[request.id] if output.vector]
        assert not self.tokens(name)
        if request.id in self.aborted or self.endings[request.id] != "stop":
            assert not vectors and self.ending(name) != "length"
        else:
            assert vectors == [pool(kv_of(request.token_ids))]
            assert len(self.outputs[request.id]) == 1

    def _check_answer(self, name, request):
        expected, ending = generate_alone(request, self.max_model_len)
        tokens, outputs = self.tokens(name), self.outputs[request.id]
        if request.id in self.aborted or self.endings[request.id] not in ("stop", "length"):
            assert tokens == expected[: len(tokens)]
            return
        assert (tokens, self.endings[request.id]) == (expected, ending)
        if request.task.logprobs != NO_LOGPROBS:
            assert [score.rank for output in outputs for score in output.scores or ()] == tokens
        if request.task.prompt_logprobs != NO_LOGPROBS:
            scores = [score.rank for output in outputs for score in output.prompt_scores or ()]
            assert scores == kv_of(request.token_ids)[:-1]
