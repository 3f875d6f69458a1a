"""Drafters guess the next tokens, so that the model can check several in one step."""

from camshaft.protocol.messages import Start
from camshaft.workers.drafters.draft_model import DraftModel
from camshaft.workers.drafters.interface import Drafter
from camshaft.workers.drafters.ngram import NgramDrafter
from camshaft.workers.loading import load_backend
from camshaft.workers.ranks.communicator import Communicator


def create_drafter(start: Start, communicator: Communicator) -> Drafter:
    if start.draft_model:
        return DraftModel(load_backend(start, start.draft_model, communicator))
    settings = start.config.speculative_config
    return NgramDrafter(settings) if settings and start.config.max_drafts else Drafter()
