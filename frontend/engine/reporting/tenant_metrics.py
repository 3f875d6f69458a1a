"""Tokens by tenant, as Prometheus series with a bounded number of labels."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily

from camshaft.frontend.service.status import TenantStatus

MAX_TENANT_LABELS = 64


class TenantMetrics:
    """A Prometheus collector. It counts in plain integers, because it is called for every token."""

    def __init__(self, model_name: str) -> None:
        self._model = model_name
        self.by_label: dict[str, TenantStatus] = {}

    def count(self, tenant: str, prompt_tokens: int, output_tokens: int) -> None:
        if tenant not in self.by_label:
            tenant = tenant if len(self.by_label) < MAX_TENANT_LABELS else "other"
            self.by_label.setdefault(tenant, TenantStatus(tenant))
        totals = self.by_label[tenant]
        totals.prompt_tokens += prompt_tokens
        totals.generated_tokens += output_tokens

    def collect(self) -> Iterator[CounterMetricFamily]:
        for name, field, text in (
            ("prompt_tokens", "prompt_tokens", "Prompt tokens of admitted requests."),
            ("generation_tokens", "generated_tokens", "Tokens generated."),
        ):
            labels = ["model_name", "tenant"]
            family = CounterMetricFamily(f"camshaft:tenant_{name}", text, labels=labels)
            for label, totals in self.by_label.items():
                family.add_metric([self._model, label], getattr(totals, field))
            yield family
