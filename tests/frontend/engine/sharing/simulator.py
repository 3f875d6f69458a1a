"""Several real schedulers on one simulated device, under the real `Arbiter` and `Residency`."""

from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.frontend.engine.sharing.arbiter import LEAD_SECONDS, Arbiter, Contender
from camshaft.frontend.engine.sharing.residency import Residency, Resident
from tests.engine_core.simulator.fake_worker import step_seconds
from tests.engine_core.simulator.rig import Rig

TICK, STALLED_SECONDS, LOAD_SECONDS = 0.002, 0.5, 1.0
WEIGHTS, BLOCKS, LONGEST = 1000, 400, 1024  # a block takes one byte
LEAST = WEIGHTS + LONGEST // 16


class Model:
    def __init__(self, share=1.0, aging=None, keep_alive=float("inf"), **settings):
        settings = {"max_slowdown": 1.1, "max_num_seqs": 8, **settings}
        self.rig = Rig(BLOCKS, LONGEST, is_interruptible=True, **settings)
        self.contender = Contender(share, 10, aging)
        self.resident = Resident(LEAST, WEIGHTS + BLOCKS, 10, aging, keep_alive, keep_alive)
        self.held, self.times = [], {}  # times: by request, of its arrival and then of each token
        self.up_at, self.loads, self.is_frozen = None, 0, False
        self.computed = self.busy = self.silence = 0.0

    @property
    def demand(self):
        live = self.rig.scheduler.requests.values()
        priority = min((each.given_priority for each in live), default=None)
        return priority, frozenset(e.tenant.name for e in live if e.given_priority == priority)

    def first_token(self, name):
        return self.times[name][1] - self.times[name][0]

    def per_token(self, name):
        _, first, *rest = self.times[name]
        return (rest[-1] - first) / len(rest)


class Device:
    def __init__(self, *models, budget=10**6, max_loaded=None):
        self.models, self.now, self._planned_at = models, 0.0, -1.0
        self.arbiter, self.residency = Arbiter(), Residency(budget, max_loaded)
        self.arbiter.members = [model.contender for model in models]
        self.residency.members = [model.resident for model in models]
        self.overlap = 0.0  # the time for which more than the whole device was in use

    def add(self, model, name, prompt, tokens, priority=0, **more):
        model.times[name] = [self.now]
        model.held.append((name, prompt, tokens, priority, more))

    def warm_up(self):
        for model in self.models:
            self.add(model, "warm-up", 300, 4)
        self.run_until_idle()
        for model in self.models:
            model.busy = 0.0

    def run(self, seconds):
        end = self.now + seconds
        self.run_until(lambda: self.now >= end, seconds + 1)

    def run_until(self, condition, seconds=600):
        deadline = self.now + seconds
        while not condition():
            assert self.now < deadline, "It never happened."
            self._tick()

    def run_until_idle(self):
        self.run_until(lambda: not any(m.held or m.rig.scheduler.requests for m in self.models))

    def finish(self):
        """Every answer must be the one that it would be alone."""
        self.run_until_idle()
        for model in self.models:
            model.rig.scheduler.resume(self.now)
            model.rig.finish()

    def _is_up(self, model):
        return model.up_at is not None and model.up_at <= self.now

    def _tick(self):
        is_due = self.now - self._planned_at >= LEAD_SECONDS
        for model in self.models:
            model.rig.now = self.now
            is_due |= self._report(model)
        if is_due:
            self._planned_at = self.now
            self._apply_residency()
            self.arbiter.plan(self.now)
        running = [model for model in self.models if self._is_up(model) and self._dispatch(model)]
        load = sum(model.contender.share for model in running)
        self.overlap += TICK * (load > 1)
        self.now += TICK
        for model in running:
            self._compute(model, TICK / max(load, 1))

    def _report(self, model):
        """Returns whether anything has changed."""
        closed_from, contender = model.resident.closed_from, model.contender
        for request in [r for r in model.held if closed_from is None or r[3] < closed_from]:
            model.held.remove(request)
            model.rig.add(*request[:4], **request[4])
        priority, tenants = model.demand
        has_changed = priority != model.resident.priority
        model.resident.note_demand(priority, self.now)
        if self._is_up(model):
            model.resident.note_ready(self.now)
        else:
            priority, tenants = None, frozenset()
        if (priority, tenants) != (contender.priority, contender.tenants):
            self.arbiter.set_demand(contender, priority, tenants, self.now)
            has_changed = True
        model.silence = model.silence + TICK if model.is_frozen and contender.is_contested else 0
        if contender.is_contested and contender.is_stalled != model.is_frozen:
            if model.silence >= STALLED_SECONDS or not model.is_frozen:
                self.arbiter.note_progress(contender, model.is_frozen, self.now)
        elif contender.turn == "ending" and not model.rig.in_flight and not model.is_frozen:
            self.arbiter.note_paused(contender, self.now)
            has_changed = True
        return has_changed

    def _apply_residency(self):
        for model in self.models:
            pool = model.rig.scheduler.pool
            model.resident.used_bytes = WEIGHTS + pool.num_blocks - pool.num_free
        before = [(model.resident.is_loaded, model.resident.priority) for model in self.models]
        self.residency.plan(self.now)
        loaded_for = [
            priority
            for model, (was_loaded, priority) in zip(self.models, before, strict=True)
            if model.resident.is_loaded and not was_loaded
        ]
        for model in self.models:
            resident = model.resident
            if model.up_at is not None and not resident.is_loaded:
                assert resident.priority is None or min(loaded_for) < resident.priority
                model.up_at, model.computed = None, 0.0
                model.rig.crash()
            elif model.up_at is None and resident.is_loaded:
                model.up_at = self.now + LOAD_SECONDS
                model.loads += 1
            if resident.is_loaded:
                model.rig.scheduler.resize_cache(resident.allowed_bytes - WEIGHTS, self.now)
        loaded = [model for model in self.models if model.resident.is_loaded]
        used = sum(WEIGHTS + model.rig.scheduler.pool.num_blocks for model in loaded)
        assert used <= self.residency.budget and len(loaded) <= self.residency.max_loaded

    def _dispatch(self, model):
        """Does what the core's loop does. Returns whether its worker is computing."""
        rig = model.rig
        if model.is_frozen:
            return False
        if model.contender.pause:
            rig.scheduler.pause = model.contender.pause
        else:
            rig.scheduler.resume(self.now)
        if step_id := rig.scheduler.interrupt():
            rig.worker.dropped_through = step_id
        if not rig.in_flight:
            rig.dispatch()
        return bool(rig.in_flight)

    def _compute(self, model, seconds):
        rig, plan = model.rig, model.rig.in_flight[0]
        model.computed += seconds
        model.busy += seconds
        needed = step_seconds(Work.of(plan.computed, plan.rows, 0)) if plan.tokens else 0
        if model.computed >= needed or rig.worker.dropped_through >= plan.step.id:
            model.computed = 0.0
            rig.complete()
            for name, times in model.times.items():
                if name in rig.ids and rig.ids[name] in {each.request.id for each in plan.tokens}:
                    times += [self.now] * (len(rig.tokens(name)) + 1 - len(times))
