"""A worker that checks all that it reads through the block table, and each recurrent state.

A wrong, stale or unwritten block or state changes its output or trips an assertion.
"""

import random
from operator import add

import msgspec

from camshaft.engine_core.scheduling.policies.step_cost import Work
from camshaft.protocol.cache_groups import NO_BLOCK
from camshaft.protocol.messages import NO_LOGPROBS, Pooling, TokenScore
from camshaft.protocol.steps import Step, StepResult

VOCAB = 23
TOWER_SECONDS = 0.004  # for each token of a picture


def kv_value(previous, token):
    """It depends on all tokens so far. So it also serves as the recurrent state after them."""
    return hash((previous, token)) % 2**31


def sample(value, seed):
    return hash((value, seed)) % VOCAB


def kv_of(tokens):
    kv = []
    for token in tokens:
        kv.append(kv_value(kv[-1] if kv else 0, token))
    return kv


def pool(kv):
    """A prompt's vector, which depends on all of its tokens."""
    return kv[-1].to_bytes(4)


def as_seen(request):
    """A prompt's tokens, with those of each picture replaced by what the tower makes of it."""
    tokens = list(request.token_ids)
    for picture in request.pictures:
        tokens[picture.start : picture.end] = [picture.digest[0]] * (picture.end - picture.start)
    adapter = getattr(request.adapter, "digest", request.adapter)
    if adapter:  # it changes all KV, from the first token on
        tokens[0] += 1000 * adapter[0]
    return tokens


def generate_alone(request, max_model_len):
    """The oracle: (tokens, ending), with no scheduler and no pages."""
    kv, tokens = kv_of(as_seen(request)), []
    while len(tokens) < request.task.max_tokens and len(kv) < max_model_len:
        tokens.append(sample(kv[-1], request.task.seed))
        if tokens[-1] in request.task.stop_token_ids:
            return tokens, "stop"
        kv.append(kv_value(kv[-1], tokens[-1]))
    return tokens, "length"


def step_seconds(work):
    """Like a small model on a CPU: six rows cost no more than one."""
    return 0.010 + 0.001 * max(work.rows - 6, 0) + 2e-6 * work.context


class FakeWorker:
    def __init__(self, block_size, max_model_len, groups, acceptance=0.6):
        self.block_size, self.max_model_len, self.acceptance = block_size, max_model_len, acceptance
        self.groups = groups
        self.memory = {}  # reading a place that was never written is a KeyError
        self.slots, self.tables = {}, {}
        self.encodings, self.encoded = {}, {}  # by slot: [digest, pixels, seconds], and a digest
        self.tower_seconds = 0.0  # in the last step
        self.adapters = {}  # by digest, whether it has finished loading
        self.rows_computed = self.rows_spent = self.blocks_loaded = 0
        self.dropped_through = self.cancelled_transfer = 0
        self.patchy = False  # like prompt lookup, make fewer drafts than were granted
        self.draft_turn_seconds = 0.0
        self.clock = step_seconds
        self.offers = [0, 2, 64]  # what it may say that it could draft next
        self.random = random.Random(0)

    def run(self, step):
        """Both ways through the real codec."""
        step = msgspec.msgpack.decode(msgspec.msgpack.encode(step), type=Step)
        self.cancelled_transfer = step.cancelled_transfer or self.cancelled_transfer
        if retired := set(step.retired_blocks):
            self.memory = {at: kv for at, kv in self.memory.items() if at[0] not in retired}
            return StepResult(step.id, [], interrupted=True)
        for admission in step.admissions:
            self.slots[admission.slot], self.tables[admission.slot] = admission, {}
            admission.token_ids = as_seen(admission)
            self.encodings[admission.slot] = self.encoded[admission.slot] = None
        for slot, index, block in zip(
            step.block_slots, step.block_indexes, step.block_ids, strict=True
        ):
            self.tables[slot][index] = block
        for copy in step.copies:
            self._copy(copy)
        self.rows_spent += sum(step.num_tokens)
        has_encoded_picture = self._run_tower(step)
        if step.id <= self.dropped_through:
            self._leave_junk(step)
            return StepResult(step.id, [], interrupted=True)
        computed = [self.slots[slot].computed for slot in step.slots]
        made = [self.random.randint(0, most) if self.patchy else most for most in step.num_drafts]
        work = Work.of(computed, list(map(add, step.num_tokens, made)), sum(made))
        seconds = self.clock(work) if step.slots else 0.0
        result = StepResult(step.id, [], num_drafts=made, seconds=seconds)
        result.draft_seconds = self.draft_turn_seconds * max(max(made, default=0) - 1, 0)
        result.has_encoded_picture = has_encoded_picture
        for row, drafts in enumerate(made):
            result.token_ids.append(self._run_row(step, row, drafts, result))
            if result.token_ids[-1]:
                result.offered_drafts[row] = self.offers[(step.id + row) % len(self.offers)]
        return msgspec.msgpack.decode(msgspec.msgpack.encode(result), type=StepResult)

    def _run_tower(self, step):
        """A picture's pixels are its digest, repeated for each token."""
        self.tower_seconds = 0.0
        if not (work := step.tower_work) or self.encoded[work.slot] == work.digest:
            return bool(work)
        if not self.encodings[work.slot] or self.encodings[work.slot][0] != work.digest:
            self.encodings[work.slot] = [work.digest, b"", 0.0]
        encoding = self.encodings[work.slot]
        encoding[1] += work.pixels
        picture = next(p for p in self.slots[work.slot].pictures if p.digest == work.digest)
        tokens = picture.end - picture.start
        assert (work.digest * tokens).startswith(encoding[1])
        if step.id <= self.dropped_through or encoding[1] != work.digest * tokens:
            return False
        self.tower_seconds = min(work.seconds, TOWER_SECONDS * tokens - encoding[2])
        encoding[2] += work.seconds
        if encoding[2] >= TOWER_SECONDS * tokens:
            self.encoded[work.slot], self.encodings[work.slot] = work.digest, None
        return self.encoded[work.slot] == work.digest

    def _copy(self, copy):
        source, target = copy.block, ("host", copy.host_block)
        if not copy.to_host:
            source, target, self.blocks_loaded = target, source, self.blocks_loaded + 1
        for offset in range(self.block_size):
            self.memory[target, offset] = self.memory[source, offset]

    def _leave_junk(self, step):
        """A step that stops half way has written some layers and not others."""
        for slot, tokens in zip(step.slots, step.num_tokens, strict=True):
            for position in range(self.slots[slot].computed, self.slots[slot].computed + tokens):
                for group in range(self.groups.count):
                    self.memory[self._place(slot, position, group)] = -1
        for state in step.target_states + [snapshot.state for snapshot in step.snapshots]:
            self.memory["state", state] = -1

    def _place(self, slot, position, group):
        assert position < self.max_model_len
        logical, offset = divmod(position, self.block_size)
        block = self.tables[slot][logical * self.groups.count + group]
        assert block != NO_BLOCK
        return block, offset

    def _read_context(self, step, row):
        """The KV of the tokens computed so far, after checking that every cache agrees with it."""
        slot, groups = step.slots[row], self.groups
        computed = self.slots[slot].computed
        kv = kv_of(self.slots[slot].token_ids[:computed])
        for group in range(groups.count):
            first = computed - groups.window_blocks * self.block_size if group >= groups.full else 0
            for position in range(max(first, 0), computed):
                assert self.memory[self._place(slot, position, group)] == (group, kv[position])
        if groups.num_states and computed:
            position, value, drafts = self.memory["state", step.source_states[row]]
            assert 0 <= computed - position <= len(drafts)
            for token in drafts[: computed - position]:  # those that were accepted
                value = kv_value(value, token)
            assert value == kv[-1]
        return kv

    def _run_row(self, step, row, drafts, result):
        slot, tokens, kv = step.slots[row], step.num_tokens[row], self._read_context(step, row)
        state, drafted = self.slots[slot], []
        snapshots = {each.tokens: each.state for each in step.snapshots if each.request == row}
        for place in snapshots.values():
            self.memory["state", place] = -1

        def write(token):
            value = kv_value(kv[-1] if kv else 0, token)
            for group in range(self.groups.count):
                self.memory[self._place(slot, len(kv), group)] = group, value
            kv.append(value)
            if len(kv) in snapshots:
                self.memory["state", snapshots[len(kv)]] = len(kv), value, []
            self.rows_computed += 1

        assert state.computed + tokens <= len(state.token_ids)
        assert not state.adapter or self.adapters[state.adapter]
        for picture in state.pictures:
            if picture.start < state.computed + tokens and state.computed < picture.end:
                assert self.encoded[slot] == picture.digest and picture.start <= state.computed
                assert not picture.is_indivisible or state.computed + tokens >= picture.end
        for token in state.token_ids[state.computed : state.computed + tokens]:
            write(token)
            if state.scored <= len(kv) < state.prompt_length:
                result.prompt_scores.setdefault(row, []).append(TokenScore(0.0, kv[-1], [], []))
        state.computed += tokens
        if self.groups.num_states:
            self.memory["state", step.target_states[row]] = len(kv), kv[-1], drafted
        if state.computed < len(state.token_ids):
            assert not drafts
            return []
        if isinstance(state.task, Pooling):
            assert not drafts
            result.vectors[row] = pool(kv)
            return []

        sampled, all_accepted = [sample(kv[-1], state.task.seed)], True
        for _ in range(drafts):
            all_accepted &= self.random.random() < self.acceptance
            drafted.append(sampled[-1] if all_accepted else VOCAB)
            write(drafted[-1])  # a rejected draft leaves junk behind
            if all_accepted:
                sampled.append(sample(kv[-1], state.task.seed))
        state.token_ids += sampled
        state.computed += len(sampled) - 1
        if state.task.logprobs != NO_LOGPROBS:
            result.scores[row] = [TokenScore(0.0, token, [], []) for token in sampled]
        return sampled
