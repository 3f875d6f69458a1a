"""What happens to requests, for whoever keeps count. This base class keeps none."""

from camshaft.protocol.messages import RequestStats


class Observer:
    def on_admitted(self, priority: int, prompt_tokens: int, stats: RequestStats) -> None:
        """Once for a request. The other events are for each of its choices."""

    def on_preempted(self, priority: int, times: int) -> None:
        pass

    def on_first_tokens(self, priority: int, count: int, seconds: float) -> None:
        pass

    def on_later_tokens(self, priority: int, count: int, seconds_since_last: float) -> None:
        pass

    def on_tenant_served(self, tenant: str, prompt_tokens: int, output_tokens: int) -> None:
        pass

    def on_drafts(self, verified: int, accepted: int) -> None:
        pass

    def on_ended(self, priority: int, outcome: str, seconds: float) -> None:
        """`outcome` is a finish reason, or the name of a failure."""
