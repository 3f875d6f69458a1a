"""One log line for each finished request. It holds no prompt and no answer."""

import json
import logging

from camshaft.frontend.outputs import RequestMetrics

logger = logging.getLogger("camshaft.requests")


def log_request(
    request_id: str,
    priority: int,
    outcome: str,
    *,
    prompt_tokens: int,
    cached_tokens: int,
    output_tokens: int,
    metrics: RequestMetrics,
) -> None:
    if not logger.isEnabledFor(logging.INFO):
        return
    logger.info(
        "request id=%s priority=%d outcome=%s prompt_tokens=%d cached_tokens=%d output_tokens=%d "
        "queue_seconds=%s first_token_seconds=%s total_seconds=%s preemptions=%d",
        json.dumps(request_id),  # clients choose it, so it must not be able to forge a line
        priority,
        outcome,
        prompt_tokens,
        cached_tokens,
        output_tokens,
        _seconds(metrics.queue_seconds),
        _seconds(metrics.first_token_seconds),
        _seconds(metrics.total_seconds),
        metrics.preemptions,
    )


def _seconds(value: float | None) -> str:
    return "-" if value is None else f"{value:.3f}"
